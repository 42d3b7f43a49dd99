"""`fxlint.check(..., capture="dynamo")`."""

import copy

import pytest
import torch
from torch import nn

import fxlint
from tests.compiling import counts, slots


def check(*args, **options):
    return fxlint.check(*args, capture="dynamo", **options)


def rules(report):
    return [each.rule for each in report.shown]


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("steps", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x.add_(torch.rand_like(x))
        mean = self.norm(x) / self.steps if self.training else x
        print("step")
        self.steps += 1
        return mean


def test_the_model_its_inputs_and_the_generator_are_left_as_they_were():
    model, x = Tracker(), torch.ones(3, 4)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    (finding,) = check(model, (x,)).shown
    assert "`steps` is 0 on the first step" in [step.message for step in finding.steps]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.calls, x.sum()) == (0, 12)
    assert torch.equal(torch.get_rng_state(), generator)


def test_eval_is_honoured_and_undone():
    model = Tracker()
    assert not check(model, (torch.ones(3, 4),), eval=True).shown
    assert model.training


def test_the_users_own_compiled_code_is_left_as_it_was():
    def double(x):
        return x * 2

    shapes = []

    def backend(module, inputs):
        shapes.append([each.shape for each in inputs])
        return module.forward

    settings = torch._dynamo.config.get_config_copy()
    check(double, (torch.ones(5),))
    own = torch.compile(double, backend=backend)
    own(torch.ones(2))
    for size in range(3, 5 + torch._dynamo.config.recompile_limit):
        assert check(double, (torch.ones(size),)).status == "complete"
    own(torch.ones(2))
    assert shapes == [[(2,)]]
    own(torch.ones(2, dtype=torch.int64))
    assert len(shapes) == 2
    assert torch._dynamo.config.get_config_copy() == settings


def test_dtype_and_autocast_are_honoured():
    class Energy(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y * y

    example = (torch.randn(2, 4),)
    assert not check(Energy(4, 4), example).shown
    assert rules(check(Energy(4, 4), example, dtype="float16")) == ["half-overflow"]
    assert rules(check(Energy(4, 4), example, autocast="float16")) == ["half-overflow"]


def test_declared_ranges_are_honoured_and_named_sizes_are_listed():
    def inverse(x):
        return 1 / x

    assert rules(check(inverse, inputs="x=float32[4]")) == ["div-by-zero"]
    report = check(inverse, inputs="x=float32[N] in 1..2", dims={"N": (1, 99)})
    assert not report.findings
    assert [gap.detail for gap in report.unchecked] == ["the size N is fixed to the example's"]


def test_the_side_not_taken_is_unchecked_and_nothing_is_proven_of_the_result():
    def either(x):
        if x.sum() > 0:
            return x.sigmoid()
        return x

    report = check(either, (torch.ones(2),))
    (gap,) = report.unchecked
    assert (gap.kind, gap.line) == ("branch", either.__code__.co_firstlineno + 1)
    assert report.outputs[0].max is None


def test_a_custom_function_outside_any_graph_is_unchecked():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            print("forward")
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    report = check(lambda x: Noisy.apply(x).sum(), (torch.randn(2, requires_grad=True),))
    assert not report.shown
    assert ["autograd.Function" in gap.detail for gap in report.unchecked] == [True]


def test_a_finding_names_its_module_and_its_callers_across_a_break():
    class Mean(nn.Module):
        def forward(self, total, slot):
            print("pooling")
            return total / counts(slot)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = Mean()

        def forward(self, total, slot):
            return self.pool(total + 1, slot)

    (finding,) = check(Net(), (torch.ones(4), slots())).shown
    assert finding.module == "pool"
    assert [each.line for each in finding.stack] == [Net.forward.__code__.co_firstlineno + 1]


def test_a_model_that_raises_is_a_clear_error():
    with pytest.raises(fxlint.FxlintError, match=r"raised .* on its example inputs under dynamo"):
        check(nn.Linear(3, 3), (torch.ones(2, 4),))
