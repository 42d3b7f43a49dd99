"""Pointwise models against the kernels on every value of the 16-bit floats and of int8.

Each model is run once, with one value or one interval at each position. It must hold every result
(soundness) and little else (tightness), so that claiming "anything" cannot pass.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pytest
import torch

from fxlint.domain.dtypes import dtype_named
from fxlint.domain.ranges import Range
from tests.ops.harness import escapes, run_model

aten = torch.ops.aten
HALVES = [torch.float16, torch.bfloat16]


@dataclass
class Case:
    """An op with its options, and how far from the truth its model may be."""

    func: torch._ops.OpOverload
    args: tuple = ()
    kwargs: dict = field(default_factory=dict)
    ulps: float = 1
    error: float = 0
    """An absolute allowance, for kernels whose error is not relative."""
    tight_on: tuple = (-np.inf, np.inf)
    """The arguments for which the model is meant to be tight."""
    both_infinities: bool = False
    """Whether the sign of an infinite result depends on that of a zero, which ranges do not track."""

    def __str__(self):
        return f"{self.func}{list(self.args) or ''}{self.kwargs or ''}".removeprefix("aten.")

    def kernel(self, *tensors):
        return self.func(*tensors, *self.args, **self.kwargs)

    def claim(self, ranges, output, proving=True):
        return run_model(self.func, [*ranges, *self.args], self.kwargs, [output], proving)[1][0]


def cases(names, overload="default", **options):
    return [Case(getattr(getattr(aten, name), overload), **options) for name in names.split()]


@dataclass
class Truth:
    """What the kernel gave for each group of arguments along the last axis."""

    lo: np.ndarray
    hi: np.ndarray
    nan: np.ndarray
    pinf: np.ndarray
    ninf: np.ndarray

    @staticmethod
    def of(tensor):
        values = tensor.double().numpy()
        finite = np.isfinite(values)
        return Truth(
            np.where(finite, values, np.inf).min(-1, keepdims=True),
            np.where(finite, values, -np.inf).max(-1, keepdims=True),
            *(test(values).any(-1, keepdims=True) for test in (np.isnan, np.isposinf, np.isneginf)),
        )


def hull(tensor):
    """The range that covers each group along the last axis."""
    groups = Truth.of(tensor)
    return Range(
        dtype_named(tensor.dtype), groups.lo, groups.hi,
        nan=groups.nan, pinf=groups.pinf, ninf=groups.ninf, shape=tuple(tensor.shape),
    )  # fmt: skip


def looseness(case, claim, truth):
    """Where a claim holds much more than the kernel gave."""
    dtype = claim.dtype
    largest = dtype.max if dtype.is_float else np.inf
    with np.errstate(all="ignore"):
        # An overflow to inf passes through the values just below it.
        lo = np.minimum(np.where(truth.ninf, -largest, truth.lo), np.where(truth.pinf, largest, np.inf))
        hi = np.maximum(np.where(truth.pinf, largest, truth.hi), np.where(truth.ninf, -largest, -np.inf))
        if dtype.is_float:
            # Kernels may flush what is subnormal in the dtype that they compute in.
            flush = 2 * dtype.opmath.smallest_normal + case.error
            lo, hi = lo - case.ulps * dtype.spacing(lo) - flush, hi + case.ulps * dtype.spacing(hi) + flush
        pinf = truth.pinf | (hi > largest) | (truth.ninf & case.both_infinities)
        ninf = truth.ninf | (lo < -largest) | (truth.pinf & case.both_infinities)
        loose = claim.has_finite & ((claim.lo < lo) | (claim.hi > hi))
        return loose | (claim.nan & ~truth.nan) | (claim.pinf & ~pinf) | (claim.ninf & ~ninf)


def check(case, tensors, judged=True):
    """Assert that a model is sound on groups of arguments, and tight on those that are `judged`."""
    output = case.kernel(*tensors)
    claim = case.claim([hull(tensor) for tensor in tensors], output)
    assert escapes(output, claim) is None
    # Strided arguments take the scalar kernels.
    strided = [torch.stack([tensor, tensor], -1)[..., 0] for tensor in tensors]
    assert escapes(case.kernel(*strided), claim) is None
    truth = Truth.of(output)
    loose = np.broadcast_to(looseness(case, claim, truth) & judged, truth.lo.shape)
    assert not loose.any(), describe_group(int(loose.argmax()), tensors, claim, truth)


def describe_group(row, tensors, claim, truth):
    def fields(bounds):
        parts = (bounds.lo, bounds.hi, bounds.nan, bounds.pinf, bounds.ninf)
        return [np.broadcast_to(part, truth.lo.shape)[row].item() for part in parts]

    ends = [(tensor[row, 0].item(), tensor[row, -1].item()) for tensor in tensors]
    return f"on {ends} the model claims {fields(claim)}, and the kernel gives {fields(truth)}"


@cache
def all_values(dtype):
    """Every value of a 16-bit float in ascending order, then one NaN."""
    values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    return torch.cat([values[~values.isnan()].sort().values, torch.tensor([torch.nan], dtype=dtype)])


def intervals(values, width):
    """Runs of neighbouring values, each overlapping the last by half."""
    return values.unfold(0, width, max(width // 2, 1)).contiguous()


def within(groups, bounds):
    if bounds == (-np.inf, np.inf):
        return True
    return ((groups.double() >= bounds[0]) & (groups.double() <= bounds[1])).all(-1, keepdim=True).numpy()


def away_from_zero(groups):
    """Groups without a zero whose other sign is missing."""
    zeros = groups == 0
    one_sided = (zeros & groups.signbit()).any(-1) ^ (zeros & ~groups.signbit()).any(-1)
    return ~one_sided[:, None].numpy()


NUMBERS = (-1e300, 1e300)
"""Leaves out NaN, whose sign bit ranges do not track."""

UNARY_FLOAT = [
    *cases("neg abs relu hardtanh nan_to_num floor ceil round trunc sign sgn", ulps=0),
    *cases("isnan isinf isposinf isneginf logical_not"),
    *cases("signbit", tight_on=NUMBERS),
    *cases("exp exp2 expm1 log log2 log10 log1p sqrt sigmoid tanh asinh acosh atanh asin acos atan"),
    *cases("erfc hardsigmoid hardshrink softshrink elu celu leaky_relu softplus reciprocal"),
    *cases("sinh cosh i0 special_i1", tight_on=(-88, 88)),
    # Far from 0 the floats lie too far apart to trace a wave.
    *cases("sin cos", tight_on=(-8, 8), ulps=2, error=1e-3),
    *cases("tan", tight_on=(-1.5, 1.5)),
    *cases("frac", tight_on=(-1, 1), error=2**-8),
    *cases("sinc", tight_on=(-1.4, 1.4), error=2e-6),
    *cases("erf", error=1e-6),
    *cases("erfinv", ulps=2, error=1e-3),
    *cases("special_i1e"),
    *cases("special_i0e special_entr", ulps=12),
    *cases("rsqrt", ulps=3),
    *cases("logit", ulps=2, error=0.03),
    *cases("logit", args=(0.01,), ulps=8, error=0.3),
    *cases("lgamma digamma", tight_on=(1e-7, 1e35), error=1e-5),
    *cases("silu mish", error=1e-34),
    *cases("hardswish", tight_on=(-np.inf, 1e37)),
    *cases("gelu", tight_on=(-np.inf, 1e38), error=1e-5),
    *cases("gelu", kwargs={"approximate": "tanh"}, tight_on=(-np.inf, 1e38), error=1e-5),
    *cases("threshold", args=(0.25, -3)),
    *cases("clamp", args=(-0.3, 7)),
    *cases("round", "decimals", kwargs={"decimals": 1}),
    *(
        Case(aten.pow.Tensor_Scalar, (power,), ulps=6, both_infinities=True)
        for power in (2, 3, 4, 5, -1, -3, 1.5)
    ),
    *(Case(aten.pow.Tensor_Scalar, (power,), ulps=3, tight_on=(0, np.inf)) for power in (0.5, -0.5)),
    Case(aten.pow.Tensor_Scalar, (-2,), ulps=3, tight_on=(0.01, 100)),
    *(Case(aten._to_copy.default, kwargs={"dtype": dtype}) for dtype in [*HALVES, torch.float32, torch.bool]),
    Case(aten._to_copy.default, kwargs={"dtype": torch.int8}, tight_on=(-128, 127)),
]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("case", UNARY_FLOAT, ids=str)
def test_unary_float(case, dtype):
    for width in (1, 6, 500, 20000):
        groups = intervals(all_values(dtype), width)
        check(case, [groups], within(groups, case.tight_on) & away_from_zero(groups))


BINARY_FLOAT = [
    *cases("add sub mul", "Tensor", ulps=0),
    *cases("maximum minimum fmax fmin heaviside nextafter", ulps=0),
    *cases("eq ne lt le gt ge", "Tensor", ulps=0),
    *cases("copysign", "Tensor", ulps=0, tight_on=NUMBERS),
    *cases("logical_and logical_or logical_xor"),
    *cases("div", "Tensor", both_infinities=True),
    *cases("pow", "Tensor_Tensor", both_infinities=True, tight_on=(0, np.inf)),
    *cases("hypot atan2 _prelu_kernel"),
    *cases("logaddexp logaddexp2", error=2e-6),
    *cases("xlogy", "Tensor", ulps=3),
]
SOUND_ONLY = [
    *cases("remainder fmod ldexp", "Tensor"),
    *cases("floor_divide special_xlog1py sigmoid_backward tanh_backward gelu_backward silu_backward"),
    *cases("mish_backward hardswish_backward"),
    *cases("div", "Tensor_mode", kwargs={"rounding_mode": "trunc"}),
    *cases("add", "Tensor", kwargs={"alpha": 0.3}),
]
PARTNERS = [0.0, 1.0, -1.0, 0.1, -3.0, 1000.0, 6e-8, 65504.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("case", BINARY_FLOAT + SOUND_ONLY, ids=str)
def test_binary_float(case, dtype):
    values = all_values(dtype)
    for partner in PARTNERS:
        # Every fp16 value meets every partner. A stride that is prime still visits each binade of bf16.
        singles = intervals(values if dtype is torch.float16 else values[::7], 1)
        for groups in (singles, intervals(values, 500)):
            other = torch.full_like(groups, partner)
            judged = (case in BINARY_FLOAT and partner != 0) & away_from_zero(groups)
            check(
                case, [groups, other], judged & within(groups, case.tight_on) & within(other, case.tight_on)
            )
            check(
                case, [other, groups], judged & within(groups, case.tight_on) & within(other, case.tight_on)
            )


INT8 = torch.arange(-128, 128).to(torch.int8)


def does_not_wrap(case, tensors):
    """The groups on which int8 gives what exact arithmetic does."""
    exact = case.kernel(*(tensor.double() for tensor in tensors)).double().trunc()
    return (exact == case.kernel(*tensors).double()).all(-1, keepdim=True).numpy()


UNARY_INTEGER = [
    *cases("neg abs relu sign sgn signbit floor ceil round trunc logical_not isnan isinf"),
    *cases("clamp", args=(-3, 100)),
    *cases("threshold", args=(5, -2)),
    *(Case(aten.pow.Tensor_Scalar, (power,)) for power in (0, 1, 2, 3, 6)),
    *(Case(aten._to_copy.default, kwargs={"dtype": dtype}) for dtype in (torch.int64, torch.bool, *HALVES)),
]


@pytest.mark.parametrize("case", UNARY_INTEGER, ids=str)
def test_unary_integer(case):
    for width in (1, 2, 5, 40, 256):
        groups = intervals(INT8, width)
        check(case, [groups], does_not_wrap(case, [groups]))


def interval_pairs(left, right, width):
    """Every pair of values from each pair of intervals, along the last axis."""
    first, second = intervals(left, width), intervals(right, width)
    shape = (len(first), len(second), width, width)
    pairs = first[:, None, :, None].expand(shape), second[None, :, None, :].expand(shape)
    return [each.reshape(-1, width * width) for each in pairs]


BINARY_INTEGER = [
    *cases("add sub rsub mul eq ne lt le gt ge", "Tensor"),
    *cases("maximum minimum fmax fmin logical_and logical_or logical_xor heaviside"),
    *cases("add", "Tensor", kwargs={"alpha": -1}),
    *cases("pow", "Tensor_Tensor"),
]
SOUND_ONLY_INTEGER = [
    *cases("bitwise_not gcd lcm"),
    *cases("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", "Tensor"),
]
DIVISIONS = [
    *cases("floor_divide"),
    *cases("div", "Tensor_mode", kwargs={"rounding_mode": "trunc"}),
    *cases("remainder fmod", "Tensor"),
]


@pytest.mark.parametrize("case", BINARY_INTEGER, ids=str)
def test_binary_integer(case):
    for width in (1, 6, 50):
        tensors = interval_pairs(INT8, INT8, width)
        check(case, tensors, does_not_wrap(case, tensors))


@pytest.mark.parametrize("case", DIVISIONS, ids=str)
def test_integer_division(case):
    is_remainder = case.func in (aten.remainder.Tensor, aten.fmod.Tensor)
    for width in (1, 6, 50):
        for divisors in (INT8[INT8 < 0], INT8[INT8 > 0]):
            tensors = interval_pairs(INT8, divisors, width)
            check(case, tensors, does_not_wrap(case, tensors) & (not is_remainder or width == 1))


@pytest.mark.parametrize("case", SOUND_ONLY_INTEGER, ids=str)
def test_bitwise_ops_and_common_divisors(case):
    for width in (1, 6, 50):
        tensors = interval_pairs(INT8, INT8, width)
        check(case, tensors[: 1 if case.func is aten.bitwise_not.default else 2], judged=False)


WIDE = [case for case in UNARY_FLOAT if case.func is not aten._to_copy.default]
WIDE += cases("special_erfcx special_ndtri special_log_ndtr special_bessel_j0 special_bessel_j1")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", WIDE, ids=str)
def test_wide_floats_on_a_dense_sample(case, dtype):
    """Rounding to 16 bits hides a kernel's own error, which is what the models' `ulps` must cover."""
    generator = torch.Generator().manual_seed(0)
    info = torch.finfo(dtype)
    uniform = torch.rand(4000, generator=generator, dtype=torch.float64)
    magnitudes = torch.exp(np.log(info.tiny * info.eps) * (1 - uniform) + np.log(info.max) * uniform)
    near_one = 1 + torch.cat([-(info.eps ** uniform[:1000]), info.eps ** uniform[:1000]])
    values = torch.cat([magnitudes, near_one, uniform, uniform * 12, uniform * 1.2 * np.log(info.max)]).to(
        dtype
    )
    check(case, [torch.cat([values, -values])[:, None]], judged=False)
