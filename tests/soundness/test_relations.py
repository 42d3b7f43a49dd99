"""Each relation must be proven, and must hold in floating point: on subnormals, ties and huge values."""

import math
import random

import pytest
import torch

from tests.soundness.chains import Chain

ANY, POSITIVE = (None, None), (0, None)
ROOT3 = math.sqrt(3)

# An expression, the declared range of x and y, and bounds on its finite values that only the relation gives.
RELATIONS = [
    ("x * x", ANY, 0, None),
    ("x.t()[0] * x[:, 0]", ANY, 0, None),
    ("x - x", ANY, 0, 0),
    ("(x[:, None] - x[None]).diagonal()", ANY, 0, 0),
    ("(x < x).float() + 1 - (x >= x).float()", ANY, 0, 0),
    ("x - x.floor()", ANY, 0, 1),
    ("x.ceil() - x", ANY, 0, None),
    ("x - x.abs()", ANY, None, 0),
    ("x.relu() - x", ANY, 0, None),
    ("torch.maximum(x, y) - torch.minimum(x, y)", ANY, 0, None),
    ("x.clamp(max=2) - x", ANY, None, 0),
    ("(x + y) - x", POSITIVE, 0, None),
    ("x - x.amax(1, True)", ANY, None, 0),
    ("x.gather(1, y.argmax(1, True)) - x.logsumexp(1, True)", ANY, None, 0),
    ("x.gather(1, y.argsort(1)) - x.amin(1, True)", ANY, 0, None),
    ("x.gather(1, y.argsort(1)) - x", ANY, None, None),
    ("x.gather(0, y.argsort(0)) - x.amax(1, True)", ANY, None, None),
    ("x.t() - x.max(1)[0]", ANY, None, 0),
    ("x - x.min()", ANY, 0, None),
    ("x - x.logsumexp(0)", ANY, None, 0),
    ("x - segment(x, 'amax')[i]", ANY, None, 0),
    ("x - segment(x, 'amin').index_select(0, i)", ANY, 0, None),
    ("x / (x + y)", POSITIVE, 0, 1),
    ("x / x.sum(1, True)", POSITIVE, 0, 1),
    ("x / x.sum()", POSITIVE, 0, 1),
    ("x / x.amax(0)", POSITIVE, 0, 1),
    ("x / (segment(x, 'sum') + 1e-3)[i]", POSITIVE, 0, 1),
    ("x / (x.mean(1, True) + 1e-3)", POSITIVE, 0, 3),
    ("x / (x.abs() + 1e-3)", ANY, -1, 1),
    ("x / (x.abs().amax() / 127).clamp(min=1e-2)", ANY, -127, 127),
    ("x / x.norm(dim=1, keepdim=True).clamp(min=1e-2)", ANY, -1, 1),
    ("F.normalize(x, 1, 0, 1e-2)", ANY, -1, 1),
    ("x / ((x * x).sum(1, True) + 1e-3).sqrt()", ANY, -1, 1),
    ("x * (x.pow(2).mean(1, True) + 1e-3).rsqrt()", ANY, -ROOT3, ROOT3),
    ("x * (x.float().pow(2).mean(1, True) + 1e-6).rsqrt()", ANY, -ROOT3, ROOT3),
    ("x * (x.abs().sum(0) + 1e-2).reciprocal()", ANY, -1, 1),
    ("x + (-x.amax(1, True))", ANY, None, 0),
    ("x + (-x.amax(1))[:, None]", ANY, None, 0),
    ("x - x.topk(1, 1).values", ANY, None, 0),
    ("x.float() / 3 - x.float().amax(1, True) / 3", ANY, None, 0),
    ("((x - x.amax(1, True)) / 2).exp().sum(1)", ANY, 1, 3),
    ("((-x.amax(1, True) + x) * 0.3).exp().sum(1)", ANY, 1, 3),
    ("F.one_hot(i, 3).sum(0).float()[i]", ANY, 1, 3),
    ("i.bincount(minlength=3)[i]", ANY, 1, 3),
    ("x.new_zeros(3).index_put((i,), x.new_ones(()), accumulate=True)[i]", ANY, 1, 3),
    ("x.new_zeros(3).scatter_add(0, i, x.new_ones(3)).gather(0, i)", ANY, 1, 3),
    ("x.softmax(1).amax(1)", ANY, 1 / 3, 1),
    ("(x - x.amax(1, True)).exp().sum(1)", ANY, 1, 3),
    ("segment((x - segment(x, 'amax')[i]).exp(), 'sum')[i]", ANY, 1, 3),
    ("segment(x + 2, 'sum')[i]", (0, 1), 2, 9),
    ("torch.zeros_like(x).scatter_add(1, y.argsort(1), x + 2)", (0, 1), 2, 9),
    ("x + y - x * y", (0, 1), 0, 1),
    ("x - y * x + y", (0.5, 1), 0.5, 1),
    ("x + (y > 0.5) - x * (y > 0.5)", (0, 1), 0, 1),
    ("x[0] + (y - x[0] * y)", (0, 1), 0, 1),
    ("x.floor() + (x.floor() == 0)", (0, 9), 1, 9),
    ("torch.where(x > y, x - y, 0)", ANY, 0, None),
    ("torch.where(x.abs() * 2 < 3, x, 0)", ANY, -1.5, 1.5),
    ("x[(x > 1) & ~(x >= 2)]", ANY, 1, 2),
]


def proven_and_run(expression, dtype, limits):
    source = f"def f(x, y, i, j):\n    segment.index = i\n    return {expression}\n"
    chain, rng = Chain(source, dtype, [limits, limits], None), random.Random(0)
    chain.example = chain.inputs(rng)
    proof = chain.proof()
    assert proof.is_general
    assert chain.violation(proof, rng, trials=60) is None
    return proof.outputs[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("expression", "limits", "low", "high"), RELATIONS, ids=[each[0] for each in RELATIONS]
)
def test_a_relation_is_proven_and_holds(expression, limits, low, high, dtype):
    bounds = proven_and_run(expression, dtype, limits)
    slack = 48 * torch.finfo(dtype).eps
    assert low is None or bounds.min >= low - slack * abs(low)
    assert high is None or bounds.max <= high + slack * abs(high)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize(
    "expression", ["x * x", "x.amax(1, True) - x", "x.abs() - x", "(x + y) - x", "x - x.min()"]
)
def test_a_relation_gives_way_where_integers_wrap(expression, dtype):
    bounds = proven_and_run(expression, dtype, ANY)
    assert bounds.min in (None, torch.iinfo(dtype).min)
