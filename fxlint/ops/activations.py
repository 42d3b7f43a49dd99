"""Activation functions, other than those that only clamp."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain.arrays import Array, anywhere, clip, greatest, least, negate, pick
from fxlint.domain.dtypes import DType
from fxlint.domain.ranges import INF, Range, aligned, choose, union
from fxlint.ops.arithmetic import add, mul, quotient, reround, sub
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, convert, promote
from fxlint.ops.curves import Curve, between, constant_options, elementwise, image
from fxlint.ops.exponentials import expm1, logistic, sigmoid, underflow_gap
from fxlint.ops.table import model, pointwise
from fxlint.ops.traits import Trait

GELU_CUBIC = 0.044715
GELU_SCALE = math.sqrt(2 / math.pi)

_erfc = elementwise(math.erfc)


def normal_cdf(x: Array) -> Array:
    return _erfc(-x / math.sqrt(2)) / 2


def tanh_cdf(x: Array) -> Array:
    """The stand-in for the normal CDF in `gelu(approximate="tanh")`."""
    return 1 / (1 + np.exp(-2 * GELU_SCALE * (x + GELU_CUBIC * x * x * x)))


def mish_gate(x: Array) -> Array:
    return np.tanh(np.logaddexp(0, x))


def _self_gated(op: Call, x: Range, gate: Curve, turns: tuple[float, ...], error: Array = 0.0) -> Range:
    """x times a gate in [0, 1] that shuts towards -inf, where the product is NaN."""
    return image(
        op, x, lambda value: value * gate(value), turns=turns, at_infinity=(np.nan, np.inf),
        error=pick(x.lo < 0, error, 0.0), limits=(least(x.lo, 0.0), greatest(x.hi, 0.0)), exact=(0,),
    )  # fmt: skip


def _overflowing_above(op: Call, x: Range, result: Range, factor: int) -> Range:
    """For kernels that scale x up by a factor before they scale it down."""
    if not (op.proving and op.may_overflow):
        return result
    return result.but(pinf=result.pinf | (x.hi * factor > op.dtype.opmath.max))


@pointwise("gelu")
def gelu(op: Call, x: Range, *, approximate: str = "none") -> Range:
    gate, turn = (
        (tanh_cdf, -0.7524614220710163) if approximate == "tanh" else (normal_cdf, -0.7517915246935645)
    )
    # Kernels add 1 to an erf or a tanh near -1, which leaves an absolute error until the sum is 0.
    error = 4 * op.dtype.opmath.eps * least(-x.lo, 10.0)
    result = _overflowing_above(op, x, _self_gated(op, x, gate, (turn,), error), 2)
    # oneDNN's kernel gives NaN for +inf too.
    return result.but(nan=result.nan | x.pinf) if op.proving and anywhere(x.pinf) else result


@pointwise("silu")
def silu(op: Call, x: Range) -> Range:
    # The gate drops to 0 where exp(-x) overflows, which is before the product is subnormal.
    error = 1024 * op.dtype.opmath.smallest_normal
    return _self_gated(op, x, logistic(op.dtype), (-1.2784645427610738,), error)


@pointwise("mish")
def mish(op: Call, x: Range) -> Range:
    return _self_gated(op, x, mish_gate, (-1.1924312145154952,), 1024 * op.dtype.opmath.smallest_normal)


def _ramp(dtype: DType) -> Curve:
    return lambda x: clip(dtype.opmath.round(x + 3), 0.0, 6.0) / 6


@pointwise("hardsigmoid", saturates=True)
def hardsigmoid(op: Call, x: Range) -> Range:
    op.propose(0, "hardsigmoid gives exactly 0 from -3 down")
    op.propose(1, "hardsigmoid gives exactly 1 from 3 up")
    return image(op, x, _ramp(op.dtype), ulps=2, limits=(0, 1), exact=(1,))


@pointwise("hardswish")
def hardswish(op: Call, x: Range) -> Range:
    if x.min <= -3:
        op.propose(0, "hardswish gives exactly 0 from -3 down")
    # Multiplying by 6 and dividing by 6 may end one float above x.
    result = image(
        op, x, lambda value: value * _ramp(op.dtype)(value), turns=(-1.5,), at_infinity=(np.nan, np.inf),
        ulps=4, limits=(-INF, op.dtype.max),
    )  # fmt: skip
    return _overflowing_above(op, x, result, 6)


@pointwise("softplus", saturates=True)
@constant_options()
def softplus(op: Call, x: Range, beta: float = 1, threshold: float = 20) -> Range:
    inner = op.step(quiet=True)
    inner.may_overflow = True
    opmath = inner.dtype
    factor = convert(inner, float(beta))
    if not factor.is_finite or anywhere(factor.has_zero):
        return Range.anything(op.dtype)
    scaled, switch = mul(inner, x, factor), opmath.round(threshold)
    gap = underflow_gap(op.dtype) - math.log(abs(beta)) * (op.dtype is not opmath)
    if scaled.min < -gap and beta > 0:
        op.propose_underflow(
            f"softplus underflows to exactly 0 from -{math.ceil(gap / beta)} down", onset=-gap / beta
        )

    def curve(value: Array) -> Array:
        return np.log1p(opmath.round(np.exp(value)))

    soft = image(op.step(), between(scaled, high=switch), curve, explosive=True)
    if beta != 1:
        soft = quotient(op.step(), soft, factor)
    # Past the threshold the result is x itself.
    edge, slip = switch / factor.lo, 2 * opmath.eps * abs(switch / factor.lo)
    straight = between(x, low=edge - slip) if beta > 0 else between(x, high=edge + slip)
    return reround(op, union(soft, straight.only_where(scaled.top > switch)))


@pointwise("log_sigmoid_forward", Trait.TAKES_LOGITS, saturates=True)
def log_sigmoid(op: Call, x: Range) -> tuple[Range, Range]:
    result = image(op, x, lambda value: -np.logaddexp(0, -value), limits=(op.dtype.min, 0))
    # The second result keeps exp(-|x|) for the backward pass.
    return result, Range(op.dtype, 0, 1, nan=anywhere(x.nan))


def _above_zero(x: Range) -> Range:
    return between(x, low=x.dtype.smallest)


@pointwise("elu", saturates=True)
def elu(op: Call, x: Range, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Range:
    step = op.step()
    alpha, scale, input_scale = (promote(op, option) for option in (alpha, scale, input_scale))
    curved = expm1(step, mul(step, between(x, high=0.0), input_scale))
    below = mul(step, curved, mul(step, alpha, scale))
    return reround(op, union(below, mul(step, between(x, low=0.0), scale)))


@pointwise("celu", saturates=True)
@constant_options()
def celu(op: Call, x: Range, alpha: float = 1) -> Range:
    return elu(op, x, alpha, 1, 1 / np.float64(alpha))


@pointwise("leaky_relu")
def leaky_relu(op: Call, x: Range, negative_slope: Operand = 0.01) -> Range:
    return prelu(op, x, promote(op, negative_slope))


@pointwise("_prelu_kernel", operands=2)
def prelu(op: Call, x: Range, slope: Range) -> Range:
    x, slope = aligned(x, slope)
    leaked = mul(op.step(), between(x, high=0.0), slope).only_where((x.bottom <= 0) | x.nan)
    return reround(op, union(leaked, _above_zero(x)))


@model("rrelu_with_noise", "rrelu_with_noise_functional", Trait.RANDOM)
def rrelu(
    op: Call, x: Range, noise: Range, lower: Operand = 1 / 8, upper: Operand = 1 / 3, training: bool = False,
    generator: Any = None,
) -> Range | tuple[Range, Range]:  # fmt: skip
    op.map_axes(x, ((axis,) for axis in range(len(x.shape))))
    slope = union(promote(op, lower), promote(op, upper))
    result = prelu(op, x, slope)
    if len(op.results) == 1:
        return result
    drawn = reround(op.step(op.dtype), union(slope, Range.exactly(op.dtype, 1)))
    return result, drawn if training else noise


@pointwise("threshold", saturates=True)
def threshold(op: Call, x: Range, threshold: Operand, value: Operand) -> Range:
    edge, fill = promote(op, threshold), convert(op, value)
    if fill.value is not None:
        op.propose(fill.value, "threshold gives exactly {value} for everything up to its threshold")
    replaced, kept = x.bottom <= edge.top, (x.top > edge.bottom) | x.nan | edge.nan
    if not op.dtype.is_float:
        passed = Range(op.dtype, least(greatest(x.lo, edge.lo + 1), x.hi), x.hi)
        return choose(negate(kept), fill, choose(negate(replaced), passed, union(passed, fill)))
    first = op.dtype.above(edge.lo) if edge.is_finite else -INF
    return union(between(x, low=first).only_where(kept), fill.only_where(replaced))


@pointwise("hardshrink", "softshrink")
def shrink(op: Call, x: Range, lambd: Operand = 0.5) -> Range:
    op.propose(0, f"{op.name} gives exactly 0 for every small value")
    width = promote(op, lambd)
    if not width.is_finite:
        return Range.anything(op.dtype)
    edge = op.dtype.above(width.lo)
    above, below = between(x, low=edge), between(x, high=-edge)
    if op.name == "softshrink":
        above, below = between(sub(op, above, width), low=0.0), between(add(op, below, width), high=0.0)
    zeroed = (x.lo <= width.hi) & (x.hi >= -width.hi)
    return union(above, below, Range.exactly(op.dtype, 0).only_where(zeroed))


def halves(x: Range, dim: int) -> tuple[Range, Range]:
    """The values and the gates of a gated linear unit."""

    def half(which: int) -> Range:
        return x.rearranged(lambda field: np.split(field, 2, dim)[which] if field.shape[dim] > 1 else field)

    return half(0), half(1)


@model("glu", saturates=True)
def glu(op: Call, x: Range, dim: int = -1) -> Range:
    op.mixes(x, dim)
    values, gates = halves(x, dim)
    return reround(op, mul(op.step(), values, sigmoid(op.step(), gates)))
