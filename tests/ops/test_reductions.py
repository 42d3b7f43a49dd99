"""Reductions, scans, sorts and softmax hold what torch's kernels return."""

import pytest
import torch

from tests.ops.harness import assert_sound

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]

ANY_DTYPE = {
    "sum": lambda x: [x.sum(), x.sum(0), x.sum((0, 2), keepdim=True), x.sum(-1, dtype=torch.float32)],
    "nansum": lambda x: [x.nansum(), x.nansum(1)],
    "prod": lambda x: [x.detach().prod(), x.detach().prod(0), x.detach().prod(-1, keepdim=True)],
    "extremes": lambda x: [x.max(), x.min(), x.amax(1), x.amin((0, 1)), *x.max(2), *x.min(0, keepdim=True)],
    "aminmax": lambda x: [*x.detach().aminmax(), *x.detach().aminmax(dim=1)],
    "argmax": lambda x: [x.argmax(), x.argmin(1), x.argmax(-1, keepdim=True)],
    "truth": lambda x: [x.any(), x.all(1), x.any((0, 1)), x.all(()), x.count_nonzero(), x.count_nonzero(2)],
    "cumsum": lambda x: [x.cumsum(0), x.cumsum(-1)],
    "cumprod": lambda x: [x.detach().cumprod(0), x.detach().cumprod(-1)],
    "cummax": lambda x: [*x.cummax(2), *x.cummin(1)],
    "sort": lambda x: [*x.sort(), *x.sort(dim=1, descending=True, stable=True)],
    "topk": lambda x: [*x.topk(3), *x.topk(2, 1, largest=False), *x.topk(9, sorted=False), *x.kthvalue(2, 1)],
    "median": lambda x: [x.median(), *x.median(2), x.nanmedian(), *x.nanmedian(1), *x.mode(1)],
    "logsumexp": lambda x: [x.logsumexp(2), x.logsumexp((0, 1), keepdim=True)],
}
FLOAT_ONLY = {
    "mean": lambda x: [x.mean(), x.mean(1), x.mean((1, 2), keepdim=True), x.mean(0, dtype=torch.float16)],
    "var": lambda x: [x.var(), x.var(2), x.std(1, correction=0), x.std((0, 1)), x.var(0, correction=2)],
    "var_mean": lambda x: [*torch.var_mean(x), *torch.std_mean(x, 2, keepdim=True)],
    "norm": lambda x: [
        torch.linalg.vector_norm(x, order, dim)
        for order in (2, 1, 0, 3, 0.5, -1, -2.5, float("inf"), -float("inf"))
        for dim in (None, 2)
    ],
    "power sum": lambda x: [
        aten.linalg__powsum(x.detach(), order, dim)
        for order in (2, 1, 0, 3, 0.5, -1, -2.5, float("inf"), -float("inf"))
        for dim in (None, [2])
    ],
    "power sum in another dtype": lambda x: aten.linalg__powsum(
        x.detach(), 2, [0], True, dtype=torch.float64
    ),
    "complex power sum": lambda x: aten.linalg__powsum(torch.complex(x.float(), x.flip(2).float()).detach()),
    "norm of one": lambda x: torch.linalg.vector_norm(x[..., None], dim=-1),
    "dist": lambda x: [x.dist(x[0].flip(0)), x.dist(x[:, :1], 3)],
    "logcumsumexp": lambda x: [x.detach().logcumsumexp(2), x.detach().logcumsumexp(0)],
    "softmax": lambda x: [x.softmax(-1), x.softmax(1), x[:1].softmax(0)],
    "log_softmax": lambda x: [x.log_softmax(-1), x.log_softmax(1), x[:1].log_softmax(0)],
    "safe_softmax": lambda x: [aten._safe_softmax(x, -1), aten._safe_softmax(x, 0)],
    "softmax_backward": lambda x: [
        aten._softmax_backward_data(x, x.flip(2), 2, x.dtype),
        aten._log_softmax_backward_data(x, x.flip(2), 1, x.dtype),
    ],
}


def sample(dtype, scale=3.0, shape=(2, 4, 37)):
    generator = torch.Generator().manual_seed(2)
    return (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", [*ANY_DTYPE, *FLOAT_ONLY])
def test_floats(name, dtype):
    assert_sound((ANY_DTYPE | FLOAT_ONLY)[name], sample(dtype).requires_grad_(), rounds=6)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("name", ANY_DTYPE)
def test_integers(name, dtype):
    for x in (sample(torch.int64).to(dtype), sample(torch.int64, 1e18).to(dtype)):
        assert_sound(ANY_DTYPE[name], x, rounds=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_trace(dtype):
    assert_sound(lambda x: [x.trace(), x.T.trace(), x[:1].expand(5, 7).trace()], sample(dtype, shape=(4, 7)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value", [0.1, 1.0, -1000.1, 3e-23])
def test_rounding_errors_of_long_constant_axes(dtype, value):
    def reductions(x):
        sums = [x.sum(), x.sum(0), x.mean(), x.mean(0), x.cumsum(0), x.norm(), x.prod(), x.logsumexp(0)]
        shares = [
            x.softmax(0),
            x.log_softmax(0),
            x.T.contiguous().softmax(1),
            x.T.contiguous().log_softmax(1),
        ]
        return [*sums, *shares, x.var(), *torch.std_mean(x, 0), x.logcumsumexp(0)]

    for length in (3001, 70001):
        assert_sound(reductions, torch.full((length, 2), value, dtype=dtype), rounds=1)


def test_a_float64_sum_that_overflows_only_in_some_orders():
    x = torch.tensor([1.7e308, 1.7e308, -1.7e308, -1.7e308, 1e308], dtype=torch.float64)
    assert_sound(
        lambda x: [x[order].sum() for order in torch.arange(5).repeat(2).unfold(0, 5, 1)], x, rounds=1
    )


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 3), (1, 3)], ids=str)
def test_few_elements(shape):
    def reductions(x):
        sums = [x.sum(), x.sum(0), x.mean(), x.mean(0), x.prod(), x.norm(), x.logsumexp(0), x.cumsum(0)]
        spreads = [x.var(), x.std(0), *torch.var_mean(x, 0), x.var(correction=0)]
        return [*sums, *spreads, x.any(), x.all(), x.median(), x.softmax(0), x.cumprod(0), *x.sort(0)]

    assert_sound(reductions, sample(torch.float32, shape=shape), rounds=6)
