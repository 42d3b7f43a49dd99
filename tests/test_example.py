"""The user's own batch as evidence: what fails on it is an error, where the failure starts."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from fxlint.cli.main import main
from tests.checking import is_silent, line_of


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def errors(report):
    return [each for each in report.shown if each.severity == "error"]


def with_one(value, *shape):
    x = torch.randn(shape)
    x.view(-1)[-2] = value
    return x


def test_the_op_where_a_nan_starts_is_an_error_and_comes_first():
    def loss(x, y):
        spread = x.abs().sum().log()
        roots = y.sqrt()
        return (roots * 2).sum() + spread

    report = fxlint.check(loss, (torch.randn(4), torch.tensor([1.0, -1.0])))
    first, second = report.shown
    assert (first.severity, first.line, first.trigger) == ("error", line_of(loss, "y.sqrt()"), "example")
    assert first.failure == "fails on the example input: the output holds NaN"
    assert (second.severity, second.trigger) == ("warning", "input")


def test_a_nan_that_is_dropped_is_not_blamed():
    def loss(x, y):
        dropped = x.detach().log().nan_to_num(0, 0, 0)
        return dropped + y.acos()

    (error,) = errors(fxlint.check(loss, (-torch.rand(2), torch.tensor([0.5, 2.0]))))
    assert error.line == line_of(loss, "acos")


def test_a_gradient_that_fails_on_the_example():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    (error,) = errors(fxlint.check(lambda x: x.sqrt().sum(), (x,)))
    assert (error.phase, error.trigger) == ("backward", "example")
    assert "the gradient of `x` holds inf" in error.failure


def test_a_gradient_that_nobody_asked_for_is_no_evidence():
    assert not errors(fxlint.check(lambda x: x.sqrt().sum(), (torch.tensor([0.0, 1.0]),)))


@pytest.mark.parametrize(
    "leave", [lambda y: y.sum().item(), lambda y: y.tolist(), lambda y: {"y": y.numpy()}]
)
def test_a_nan_that_is_returned_as_a_python_number(leave):
    (error,) = errors(fxlint.check(lambda x: leave(x.detach().log()), (-torch.rand(4),)))
    assert (error.rule, error.trigger) == ("domain", "example")


def test_a_program_that_calls_backward_itself():
    layer = nn.Linear(4, 4)

    def step(x, share):
        loss = (layer(x).abs() * share).sqrt().sum()
        loss.backward()
        return loss

    assert not errors(fxlint.check(step, (torch.randn(4), torch.ones(4))))
    (error,) = errors(fxlint.check(step, (torch.randn(4), torch.zeros(4))))
    assert "the gradient of `layer.weight` holds NaN" in error.failure


def test_a_buffer_that_the_example_spoils():
    class Tracks(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(()))

        def forward(self, x):
            self.level.add_(x.detach().mean().log())
            return x

    model = Tracks()
    (error,) = errors(fxlint.check(model, (-torch.rand(4),)))
    assert "`level` holds NaN" in error.failure
    assert model.level == 0


class Dense(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full((768, 768), value))

    def forward(self, x):
        return x @ self.weight


def test_an_overflow_in_the_dtype_asked_for_names_its_layer():
    layers = nn.Embedding(10, 768), nn.LayerNorm(768), nn.ReLU(), Dense(10.0), Dense(200.0), nn.LayerNorm(768)
    model, ids = nn.Sequential(*layers).eval().requires_grad_(False), torch.arange(4)
    assert not errors(fxlint.check(model, (ids,)))
    assert [each.module for each in errors(fxlint.check(model, (ids,), dtype=torch.float16))] == ["4"]
    assert [each.module for each in errors(fxlint.check(model, (ids,), autocast=torch.float16))] == ["4"]
    assert not model.half()(ids).isfinite().all()


@pytest.mark.parametrize("confirm", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_spoilt_batch_is_not_blamed_on_the_model(confirm, value):
    layer = nn.Linear(4, 4)
    report = fxlint.check(
        lambda x: (layer(x) - x).pow(2).sum(-1).sqrt().mean(), (with_one(value, 3, 4),), confirm=confirm
    )
    first, *rest = report.shown
    assert (first.rule, first.severity) == ("non-finite-input", "error")
    assert "`x[2, 2]` is not finite" in first.notes
    assert not any("on the example" in (each.failure or "") for each in rest)


@pytest.mark.parametrize("confirm", [False, True])
def test_a_spoilt_weight_is_named(confirm):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2), nn.LogSoftmax(-1))
    model[2].weight.data[1, 3] = math.nan
    (error,) = fxlint.check(model, (torch.randn(3, 4),), confirm=confirm).shown
    assert error.rule == "non-finite-weight"
    assert error.message.startswith("`2.weight` holds NaN")


def test_spoilt_running_statistics_are_named():
    model = nn.BatchNorm1d(4).eval()
    model.running_var[0] = math.nan
    (error,) = fxlint.check(model, (torch.randn(3, 4),)).shown
    assert (error.rule, "running_var" in error.message) == ("non-finite-weight", True)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.nan_to_num(0, 0, 0).tanh(), lambda x: torch.where(x.isfinite(), x, 0).tanh()],
)
def test_a_nan_that_the_program_tests_for_is_expected(function):
    assert not fxlint.check(function, (with_one(math.nan, 4),)).shown


def test_an_additive_mask_is_no_spoilt_input():
    mask = torch.full((4, 4), -math.inf).triu(1)
    report = fxlint.check(lambda x, mask: (x + mask).softmax(-1), (torch.randn(4, 4), mask))
    assert not errors(report)


def test_a_mask_that_is_returned_on_purpose_is_silent():
    banned = torch.tensor([False, True, False])
    assert is_silent(fxlint.check(lambda x: x.tanh().masked_fill(banned, -math.inf), (torch.randn(2, 3),)))
    assert is_silent(fxlint.check(lambda x: torch.full((3, 3), -math.inf).triu(1), (torch.randn(3),)))


BANNED = torch.tensor([False, False, False, True])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.cross_entropy(x, torch.arange(3), label_smoothing=0.1),
        lambda x: -x.log_softmax(1).mean(),
        lambda x: x.sum(),
        lambda x: x @ torch.ones(4),
    ],
)
def test_a_masks_infinity_is_a_fault_once_it_is_summed(loss):
    def masked(x):
        return loss(x.masked_fill(BANNED, -math.inf))

    x = torch.randn(3, 4, requires_grad=True)
    assert masked(x).isinf().all()
    assert errors(fxlint.check(masked, (x,)))


def test_a_fault_is_found_past_an_infinity_that_was_only_picked():
    def shifted(x):
        masked = x.masked_fill(BANNED, -math.inf)
        least = masked.amin(1, keepdim=True)
        return masked - least

    (error,) = errors(fxlint.check(shifted, (torch.randn(3, 4),)))
    assert (error.line, error.trigger) == (line_of(shifted, "- least"), "example")


@pytest.mark.parametrize("confirm", [False, True])
def test_a_backward_pass_that_raises_fails_the_check_at_its_line(confirm):
    def gated(x):
        gate = x.sigmoid()
        gate += 1
        return gate / x.abs().sum()

    report = fxlint.check(gated, (torch.randn(4, requires_grad=True),), confirm=confirm)
    (error,) = (each for each in report.shown if each.rule == "backward-error")
    assert (error.severity, error.line) == ("error", line_of(gated, "sigmoid"))
    assert [step.location.line for step in error.steps] == [line_of(gated, "+= 1")]
    assert not any("raises" in (each.failure or "") for each in report.shown if each is not error)


def test_a_model_for_inference_need_not_have_a_backward_pass():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.5, inplace=True))
    assert not fxlint.check(model, (torch.randn(4, 8),)).passed
    assert fxlint.check(model.requires_grad_(False), (torch.randn(4, 8),)).passed


def test_made_up_inputs_are_no_evidence(tmp_path, capfd):
    (tmp_path / "roots.py").write_text("def roots(x):\n    return x.sqrt()\n")
    main(["check", f"{tmp_path}/roots.py:roots", "--input", "x=float32[64]", "--format", "json", "--strict"])
    (target,) = json.loads(capfd.readouterr().out)["targets"]
    assert target["findings"]
    assert all(each["severity"] != "error" and each["trigger"] != "example" for each in target["findings"])


ILLEGAL = torch.tensor([False, False, False, True])
MISUSED_MASKS = {
    "one log-probability": lambda x: (
        -x[0].masked_fill(ILLEGAL, -math.inf).log_softmax(-1)[x[0].argmax() * 0 + 3]
    ),
    "the chosen action": lambda x: 1 - x.masked_fill(x < 99, -math.inf).gather(1, x.argmax(1, keepdim=True)),
    "no legal action": lambda x: 1 + 0.99 * x.masked_fill(x < 99, -math.inf).max(1).values,
    "a squared error": lambda x: (x.masked_fill(ILLEGAL, -math.inf) - 1).square(),
}


@pytest.mark.parametrize("name", MISUSED_MASKS)
def test_a_masks_infinity_is_a_fault_once_it_is_picked_or_turned_round(name):
    x = torch.randn(3, 4)
    assert MISUSED_MASKS[name](x).isinf().any()
    assert errors(fxlint.check(MISUSED_MASKS[name], (x,)))


def test_a_masks_infinity_among_the_nearest_neighbours_is_not_silent():
    def nearest(x, padding):
        return torch.cdist(x, x).masked_fill(padding, math.inf).topk(2, largest=False).values

    x = torch.randn(3, 2)
    assert nearest(x, torch.tensor([False, True, True])).isinf().any()
    assert not is_silent(fxlint.check(nearest, (x, torch.tensor([False, False, True]))))


def test_a_negative_determinant_is_blamed_on_logdet():
    def loss(z, matrix):
        volume = torch.logdet(matrix)
        return z.square().sum() - volume

    (error,) = errors(fxlint.check(loss, (torch.randn(4), torch.eye(2).flip(0))))
    assert (error.line, "logdet" in error.message) == (line_of(loss, "logdet"), True)


class Labelled(torch.Tensor):
    pass


CARRIERS = {
    "array": (torch.from_numpy, lambda x: x.numpy()),
    "list": (torch.tensor, lambda x: x.tolist()),
    "number": (lambda number: torch.ones(3, 4) * number, lambda x: x.sum().item()),
    "sparse": (lambda x: x @ torch.ones(4, 4), lambda x: x.to_sparse()),
    "subclass": (lambda x: x, lambda x: x.as_subclass(Labelled)),
    "jagged": (lambda x: x, lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)),
}


@pytest.mark.parametrize("name", CARRIERS)
def test_a_nan_in_any_kind_of_argument_came_in_with_the_batch(name):
    (unpack, pack), layer = CARRIERS[name], nn.Linear(4, 4)
    report = fxlint.check(lambda batch: layer(unpack(batch)), (pack(with_one(math.nan, 3, 4)),))
    assert [(each.rule, "`batch` holds NaN" in each.message) for each in errors(report)] == [
        ("non-finite-input", True)
    ]


def test_a_nan_from_numpy_inside_the_model_is_not_blamed_on_the_batch():
    layer = nn.Linear(4, 4)
    (error,) = errors(fxlint.check(lambda x: layer(torch.from_numpy(x.numpy() ** 0.5)), (-torch.ones(3, 4),)))
    assert error.message.endswith("as it comes from NumPy or Python")


def test_features_of_zero_and_minus_inf_are_no_mask():
    (error,) = errors(fxlint.check(nn.Linear(4, 4), (torch.eye(4).log(),)))
    assert (error.rule, "holds -inf" in error.message) == ("non-finite-input", True)


def test_a_nan_that_is_tested_for_and_let_through_is_named_as_the_cause():
    layer = nn.Linear(4, 4)
    (error,) = errors(fxlint.check(lambda x: (x.isnan().any(), layer(x)), (with_one(math.nan, 3, 4),)))
    assert error.steps[0].message == "`x` holds NaN in the example"


@pytest.mark.parametrize(
    "use",
    [
        lambda z: torch.distributions.Normal(z, 1.0, validate_args=True).entropy(),
        lambda z: F.binary_cross_entropy(z.sigmoid(), torch.ones(3, 4)),
        lambda z: torch.multinomial(z.softmax(-1), 1),
    ],
    ids=["distribution", "loss", "draw"],
)
def test_a_nan_at_which_the_example_raises_is_traced_to_its_start(use):
    def model(x):
        scores = x / x.norm(dim=0)
        return use(scores + 1)

    with pytest.raises((ValueError, RuntimeError)):
        model(torch.zeros(3, 4))
    report = fxlint.check(model, (torch.zeros(3, 4),))
    (error,) = errors(report)
    assert (report.status, error.rule, error.line) == ("partial", "div-by-zero", line_of(model, "norm"))
    assert "the NaN makes the program raise" in error.failure


def test_an_op_without_a_derivative_fails_the_check():
    (error,) = errors(fxlint.check(lambda x: x // 2, (torch.randn(4, requires_grad=True),)))
    assert error.rule == "backward-error"


def test_a_module_may_have_a_parameters_method_of_its_own():
    class Policy(torch.nn.Linear):
        def parameters(self):
            return [self.weight]

    assert fxlint.check(Policy(3, 3), torch.randn(2, 3)).status == "complete"
