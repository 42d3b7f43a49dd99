"""Programs that fail on real torch, in ways that a clean report could overlook."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from tests.checking import gradients_fail, is_silent, line_of, penalty


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


DERIVATIVES = {
    "penalty through mish": (penalty(F.mish), [torch.full((4,), 90.0)]),
    "penalty through a norm": (penalty(lambda x: x.norm(dim=1)), [torch.zeros(2, 3)]),
    "learned BCE target": (
        lambda a, b: F.binary_cross_entropy(a.sigmoid(), b.sigmoid()),
        [torch.full((4,), 20.0), torch.zeros(4)],
    ),
    "power of a spectrum": (lambda x: torch.fft.rfft(x).pow(0.3).abs(), [torch.zeros(8)]),
    "qr": (lambda x: torch.linalg.qr(x)[0], [torch.zeros(3, 3)]),
    "float16 quotient": (
        lambda a, b: a.tanh() / (b.abs() + 1e-3),
        [torch.ones(4).half(), torch.full((4,), 1e-3).half()],
    ),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_torchs_own_derivatives(name):
    function, failing = DERIVATIVES[name]
    assert gradients_fail(function, *failing)
    assert fxlint.check(function, [torch.randn_like(x).requires_grad_() for x in failing]).findings


def test_a_layers_input_may_need_gradient():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(8))

        def forward(self, x):
            centred = x - x.mean(-1, keepdim=True)
            return self.gain * centred / (centred.square().mean(-1, keepdim=True).sqrt() + 1e-5)

    assert gradients_fail(Norm(), torch.ones(4, 8))
    (note,) = fxlint.check(Norm(), (torch.randn(4, 8),)).findings
    assert (note.rule, note.severity) == ("singular-gradient", "note")
    assert any("only if an input needs gradient" in each for each in note.notes)
    assert fxlint.check(Norm(), (torch.randn(4, 8, requires_grad=True),)).shown


def test_a_tensor_hook_is_analysed_at_its_own_line():
    def hooked(x):
        def normalised(gradient):
            return gradient / gradient.norm()

        y = x * 2
        y.register_hook(normalised)
        return y.relu()

    assert gradients_fail(hooked, -torch.ones(4))
    (finding,) = fxlint.check(hooked, (torch.randn(4, requires_grad=True),)).findings
    assert (finding.rule, finding.line) == ("div-by-zero", line_of(hooked, "gradient.norm()"))


def test_a_parameters_hook_is_analysed():
    layer = nn.Linear(4, 4)
    assert is_silent(fxlint.check(layer, (torch.randn(2, 4),)))
    layer.weight.register_hook(lambda gradient: gradient / gradient.abs().max())
    assert [each.rule for each in fxlint.check(layer, (torch.randn(2, 4),)).findings] == ["div-by-zero"]


def test_an_inputs_hook_is_analysed():
    x = torch.randn(4, requires_grad=True)
    x.register_hook(lambda gradient: gradient / gradient.abs().max())
    assert [each.rule for each in fxlint.check(torch.tanh, (x,)).findings] == ["div-by-zero"]


def test_a_hook_that_runs_after_accumulation_is_listed():
    layer = nn.Linear(4, 4)
    layer.weight.register_post_accumulate_grad_hook(lambda weight: None)
    assert fxlint.check(layer, (torch.randn(2, 4),)).status == "partial"


def in_place(x):
    x.log_()


@pytest.mark.parametrize("function", [in_place, lambda x: x.log().sum().item()])
def test_a_result_need_not_be_a_returned_tensor(function):
    assert [each.rule for each in fxlint.check(function, (torch.rand(4),)).findings] == ["domain"]


def test_numpy_in_a_custom_backward_is_listed():
    class Through(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.tanh())
        backward = staticmethod(lambda _, g: torch.from_numpy(g.numpy() * 2))

    assert [gap.kind for gap in fxlint.check(Through.apply, (torch.randn(4),)).unchecked] == ["scalar"]


def test_a_distributions_argument_check_proves_nothing():
    class Likelihood(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def forward(self, x):
            a, b, c = self.layer(x).unbind(-1)
            z = torch.where(x[:, 0].abs() < 30, x[:, 0], (b * b - 4 * a * c).sqrt())
            return torch.distributions.Normal(0.0, 1.0).log_prob(z).sum()

    assert gradients_fail(Likelihood(), torch.randn(64, 4))
    findings = fxlint.check(Likelihood(), (torch.randn(8, 4),)).findings
    assert line_of(Likelihood, "sqrt") in {each.line for each in findings}


def test_nan_takes_every_else():
    def branching(x):
        out = scores = x / x.norm(dim=1, keepdim=True)
        for row in range(4):
            if scores[row, 0].item() > -0.8:
                out = out + scores[row, 0]
        return out

    assert branching(torch.zeros(4, 8)).isnan().any()
    assert [each.rule for each in fxlint.check(branching, (torch.rand(4, 8),)).shown] == ["div-by-zero"]


def test_combinations_of_branches_that_were_not_analysed_are_not_passed_in_silence():
    def tally(x):
        divisor = 5
        for value in x:
            if value > 0:
                divisor -= 1
        return x.tanh() / divisor

    assert not tally(torch.ones(5)).isfinite().all()
    assert not is_silent(fxlint.check(tally, (-torch.ones(5),)))


def test_an_output_that_may_be_non_finite_has_a_note_where_that_starts():
    def wave(x):
        z = torch.complex(x, x)
        grown = z.sin()
        return grown.real.flip(0)

    assert not wave(torch.full((4,), 100.0)).isfinite().all()
    (finding,) = fxlint.check(wave, (torch.randn(4),)).findings
    assert finding.line == line_of(wave, "z.sin()")


def test_arguments_that_were_left_out_are_named():
    class Model(nn.Module):
        def forward(self, x, targets=None, scale=2.0):
            return x * scale if targets is None else F.mse_loss(x, targets)

    x = torch.randn(4)
    left_out = "`targets` is not passed, so code that needs it is not analysed"
    assert left_out in fxlint.check(Model(), (x,)).assumptions
    assert left_out not in fxlint.check(Model(), (x, x)).assumptions
