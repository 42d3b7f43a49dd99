"""Equal computations get equal verdicts, however they are written."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from fxlint.analysis.engine.paths import explore
from fxlint.analysis.relations import registry
from fxlint.capture.core.program import Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.ops.table import has_model
from tests.checking import proven, warnings_in


@pytest.fixture
def x():
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def peak(x):
    return x.amax(-1, keepdim=True)


EQUAL = {
    "difference": lambda a, b: (a - b, a + (-b), -b + a, torch.add(a, b, alpha=-1), a + b * -1),
    "sum": lambda a, b: (a + b, b + a, a - (-b)),
    "square": lambda a, b: (a * a, a**2, a.square()),
    "mask": lambda a, b: (torch.where(a > 0, a, b), torch.where(~(a > 0), b, a)),
    "conjunction": lambda a, b: ((a > 0) & (b > 0), (b > 0).logical_and(a > 0), (a > 0) * (b > 0)),
}


@pytest.mark.parametrize("name", EQUAL)
def test_exact_spellings_are_one_value(name, x):
    first, *others = EQUAL[name](x, x.flip(0))
    assert all(torch.equal(first, each) for each in others)
    (path,) = explore(Tracer(Program(EQUAL[name], (x, x.flip(0))), Options(), has_model), Options()).paths
    assert len({path.by_node[node] for node in path.recording.outputs}) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp_min(0.5),
        lambda x: torch.tensor(0.5).maximum(x),
        lambda x: x.masked_fill(x < 0.5, 0.5),
        lambda x: torch.where(x > 0.5, x, 0.5),
    ],
)
def test_a_constant_limit_is_a_clamp(function, x):
    assert torch.equal(function(x), x.clamp(min=0.5))
    (path,) = explore(Tracer(Program(function, (x,)), Options(), has_model), Options()).paths
    assert path.by_node[path.recording.outputs[0]].name == "clamp"


def test_a_where_that_replaces_nan_is_no_clamp(x):
    x[0, 0] = math.nan
    assert not proven(lambda x: torch.where(x > 0, x, 0), x).nan
    assert proven(lambda x: torch.where(x < 0, 0, x), x).nan


SHIFTS = {
    "subtracted": lambda x: x - peak(x),
    "negated": lambda x: x + (-peak(x)),
    "negated before a view": lambda x: x + (-x.amax(-1))[:, None],
    "by topk": lambda x: x + (-x.topk(1, -1).values),
    "then divided": lambda x: (x - peak(x)) / 2,
    "then multiplied": lambda x: 0.5 * (x - peak(x)),
    "divided first": lambda x: x / 2 - peak(x) / 2,
}


@pytest.mark.parametrize("name", SHIFTS)
def test_a_stable_softmax_is_quiet(name, x):
    def softmax(x):
        weights = SHIFTS[name](x).exp()
        return weights / weights.sum(-1, keepdim=True)

    assert warnings_in(softmax, x) == []
    assert proven(lambda x: SHIFTS[name](x).exp().sum(-1), x).min == 1


def test_a_maximum_along_another_axis_leaves_the_sum_unproven(x):
    def total(x):
        return ((x - x.amax(0)) / 2).exp().sum(-1)

    assert total(x * 1000).min() == 0
    assert proven(total, x).min == 0


@pytest.mark.parametrize(
    "move", [lambda x: x.transpose(0, 1), lambda x: x.permute(1, 0), lambda x: x.flatten()[1:], torch.clone]
)
def test_cancellation_is_seen_through_any_view(move, x):
    def deviation(x):
        return (move(x.pow(2).mean(-1, keepdim=True) - x.mean(-1, keepdim=True).pow(2)) + 1e-8).sqrt()

    assert warnings_in(deviation, x) == ["cancellation"]


COUNTS = {
    "index_add": lambda i: torch.zeros(3).index_add(0, i, torch.ones(6)),
    "scatter_add": lambda i: torch.zeros(3).scatter_add(0, i, torch.ones(6)),
    "index_put": lambda i: torch.zeros(3).index_put((i,), torch.ones(6), accumulate=True),
    "bincount": lambda i: i.bincount(minlength=3).float(),
    "one_hot": lambda i: F.one_hot(i, 3).sum(0).float(),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_count_can_be_zero_unless_its_own_index_reads_it(name, x):
    count, labels = COUNTS[name], torch.arange(6) % 3
    assert warnings_in(lambda x, i: x[0, 0] / count(i), x, labels) == ["div-by-zero"]
    assert warnings_in(lambda x, i: x[:, 0] / count(i)[i], x, labels) == []
    assert proven(lambda i: count(i)[i], labels).min == 1


def test_a_gate_that_is_normalised_after_choosing_one_expert(x):
    router = nn.Linear(4, 3)

    def gated(x):
        weight = router(x).softmax(-1).topk(1).values
        return x * (weight / weight.sum(-1, keepdim=True))

    assert torch.autograd.grad(gated(x).sum(), router.weight)[0].abs().max() < 1e-6
    assert "blocked-gradient" in warnings_in(gated, x)


def test_a_function_mode_does_not_hide_a_symbolic_number(x):
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def scaled(x):
        with Passing():
            return x / int((x > 0).sum())

    assert fxlint.check(scaled, (x,)).status == "complete"


def test_all_relations_for_an_op_apply_whatever_their_order(x, monkeypatch):
    proven(torch.tanh, x)  # Loads the package's own relations.
    for bounds in ([(-0.5, 9), (-9, 0.25)], [(-9, 0.25), (-0.5, 9)]):
        monkeypatch.setattr(registry, "_RELATIONS", [])
        for each in bounds:
            registry.relation("tanh")(lambda value, known, each=each: each)
        assert proven(torch.tanh, x) == fxlint.Bounds(-0.5, 0.25)
    registry._relations_for.cache_clear()
