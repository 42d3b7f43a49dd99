"""Points at which torch's own derivatives fail. Each test first shows what real torch does there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from tests.checking import gradients_fail, is_silent, line_of, only_warning, penalty, warnings_in

ZEROS, SENDERS, RECEIVERS = torch.zeros(4, 3), torch.tensor([0, 1, 2]), torch.tensor([1, 2, 3])


def ordinary(*shape):
    return torch.randn(shape or ZEROS.shape, requires_grad=True)


def expanded_cdist(x):
    return torch.cdist(x[:2], x[2:], compute_mode="use_mm_for_euclid_dist")


KINKS = {
    "norm": lambda x: x.norm(dim=1),
    "normalize": lambda x: F.normalize(x) * x.sum(),
    "cosine similarity": lambda x: F.cosine_similarity(x[:2], x[2:]),
    "dist": lambda x: torch.dist(x[:2], x[2:]),
    "edge lengths": lambda x: (x[SENDERS] - x[RECEIVERS]).norm(dim=1),
    # These two fail only in the gradient of what multiplies them.
    "std": lambda x: x.std(1) * x.sum(),
    "cdist": lambda x: expanded_cdist(x) * x.sum(),
    "power": lambda x: x.abs().clamp(max=9) ** 1.5,
}


@pytest.mark.parametrize("name", KINKS)
def test_a_singular_second_derivative_is_a_warning(name):
    function = KINKS[name]
    assert not gradients_fail(function, ZEROS)
    assert warnings_in(function, ordinary()) == []
    assert gradients_fail(penalty(function), ZEROS)
    finding = only_warning(penalty(function), ordinary())
    assert finding.rule == "singular-gradient"
    assert "second derivative" in finding.message
    assert any(step.role == "cause" for step in finding.steps)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.square().sum(1) + 1e-8).sqrt() * x.sum(),
        lambda x: (x.var(1) + 1e-8).sqrt() * x.sum(),
        lambda x: (x.abs() + 1).norm(dim=1),
        lambda x: x.norm(p=1, dim=1).square(),
        lambda x: x.amax(1).square(),
    ],
)
def test_a_second_derivative_that_is_safe_is_silent(function):
    assert not gradients_fail(penalty(function), ZEROS)
    assert is_silent(fxlint.check(penalty(function), (ordinary(),)))


def test_a_force_field_is_confirmed_to_fail_where_two_atoms_meet():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = nn.Linear(1, 1)

        def forward(self, positions):
            lengths = (positions[SENDERS] - positions[RECEIVERS]).norm(dim=1, keepdim=True)
            return -torch.autograd.grad(self.energy(lengths).sum(), positions, create_graph=True)[0]

    finding = only_warning(Forces(), ordinary(), confirm=True)
    assert (finding.rule, finding.line) == ("singular-gradient", line_of(Forces, ".norm("))
    assert finding.confirmed


def test_the_norm_in_a_gradient_penalty_is_differentiated_only_once():
    def loss(x):
        (slope,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    assert not gradients_fail(loss, torch.full((4, 3), 90.0))
    assert is_silent(fxlint.check(loss, (ordinary(),)))


def test_a_learned_target_of_binary_cross_entropy():
    def loss(scores, target):
        return F.binary_cross_entropy(scores.sigmoid(), target.sigmoid())

    def with_logits(scores, target):
        return F.binary_cross_entropy_with_logits(scores, target.sigmoid())

    assert gradients_fail(loss, ZEROS + 20, ZEROS)
    assert only_warning(loss, ordinary(), ordinary()).rule == "singular-gradient"
    assert is_silent(fxlint.check(loss, (ordinary(), torch.eye(4, 3))))
    assert warnings_in(loss, ordinary().detach(), ordinary().detach()) == []
    assert is_silent(fxlint.check(with_logits, (ordinary(), ordinary())))


NOTES = {
    "std of a subnormal spread": (lambda x: x.std(), torch.eye(4, 3) * 1e-40, "gradient of this std"),
    "mish": (penalty(F.mish), ZEROS + 90, "this mish"),
    "logaddexp": (penalty(lambda x: x[0].logaddexp(x[1])), torch.eye(4, 3) * 90, "this logaddexp"),
    "float16 normalize": (lambda x: F.normalize(x.half().tanh(), eps=1e-6), ZEROS, "this quotient"),
}


@pytest.mark.parametrize("name", NOTES)
def test_a_derivative_that_overflows_is_a_note(name):
    function, failing, text = NOTES[name]
    assert gradients_fail(function, failing)
    (finding,) = fxlint.check(function, (ordinary(),)).findings
    assert (finding.rule, finding.severity) == ("non-finite-result", "note")
    assert text in finding.message


UNEQUAL = torch.linspace(1, -0.5, 12).view(4, 3)
INSIDE_A_KERNEL = {
    "the cube of a scale": (lambda x: F.layer_norm(x, (3,), eps=1e-30) * UNEQUAL, ZEROS + 90),
    "the cube of a group's scale": (lambda x: F.group_norm(x, 1, eps=1e-30) * UNEQUAL, ZEROS + 90),
    "a scale in float16": (
        lambda x: F.batch_norm(x.tanh().half(), None, None, training=True, eps=1e-12),
        ZEROS,
    ),
    "a high power": (lambda x: torch.cdist(x[:2], x[2:], p=30), torch.eye(4, 3) * 90),
    "a steep celu": (penalty(lambda x: F.celu(x, 1e-30)), ZEROS),
    "a clamp that rounds to 1": (lambda x: x.logit(1e-12), ZEROS + 1),
}


@pytest.mark.parametrize("name", INSIDE_A_KERNEL)
def test_an_overflow_inside_a_kernel_is_not_assumed_away(name):
    function, failing = INSIDE_A_KERNEL[name]
    leaf = failing.clone().requires_grad_()
    assert not torch.autograd.grad(function(leaf).sum(), leaf)[0].isfinite().all()
    report = fxlint.check(function, (ordinary(),))
    assert (report.status, bool(report.findings)) == ("complete", True)


@pytest.mark.parametrize("function", [torch.det, torch.linalg.pinv, lambda x: torch.linalg.lu(x).L])
def test_a_subnormal_matrix_is_not_proven_harmless(function):
    def without_gradient(x):
        return function(x.detach())

    assert not is_silent(fxlint.check(without_gradient, (torch.randn(5, 5),)))
