"""The backward ops of smooth activations: a gradient times a bounded slope."""

from __future__ import annotations

import math

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, anywhere, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned, union
from fxlint.ops.activations import GELU_CUBIC, GELU_SCALE, halves, mish_gate, normal_cdf, tanh_cdf
from fxlint.ops.arithmetic import add, mul, negated, quotient, reround
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, promote
from fxlint.ops.curves import Curve, between, coarse_ulp, hull, image, or_anything
from fxlint.ops.exponentials import exp, logistic, sigmoid
from fxlint.ops.table import model, pointwise

_NAN_AT_BOTH_ENDS = (np.nan, np.nan)


def _times(op: Call, grad: Range, slope: Range, rounds_each_step: bool = False) -> Range:
    """The gradient times a slope, which a kernel may apply as several factors."""
    product = mul(op.step(), grad, slope)
    if not op.proving:
        return reround(op, product)
    dtype = op.dtype if rounds_each_step else op.dtype.opmath
    # A partial product may be subnormal, and then it loses more than its share.
    lost = pick((grad.magnitude > 0) & (slope.magnitude > 0), 2 * dtype.smallest * (1 + slope.magnitude), 0.0)
    positive = (grad.has_positive & slope.has_positive) | (grad.has_negative & slope.has_negative)
    negative = (grad.has_positive & slope.has_negative) | (grad.has_negative & slope.has_positive)
    # A slope of at most 1 cannot make a finite gradient overflow.
    size = pick(slope.magnitude <= 1, grad.magnitude + lost, INF)
    limits = pick(negative, -size, 0.0), pick(positive, size, 0.0)
    return op.floats(
        product.lo, product.hi, nan=product.nan, pinf=product.pinf, ninf=product.ninf,
        ulps=4 * dtype.eps / dtype.opmath.eps, error=lost, limits=limits,
    )  # fmt: skip


def _slope(op: Call, x: Range, curve: Curve, turns: tuple[float, ...]) -> Range:
    """The slope of a self-gated activation, whose terms cancel in its tails."""
    error = 64 * op.dtype.opmath.eps
    return image(op.step(), x, curve, turns=turns, at_infinity=_NAN_AT_BOTH_ENDS, error=error)


@pointwise("sigmoid_backward", operands=2)
def sigmoid_backward(op: Call, grad: Range, output: Range) -> Range:
    grad, output = aligned(grad, output)
    slope = image(op.step(), output, lambda y: y * (1 - y), turns=(0.5,), ulps=2)
    # Beyond what a sigmoid gives, a partial product can overflow.
    outside = op.proving & ((output.bottom < 0) | (output.top > 1))
    return or_anything(_times(op, grad, slope, rounds_each_step=True), outside)


@pointwise("tanh_backward", operands=2)
def tanh_backward(op: Call, grad: Range, output: Range) -> Range:
    grad, output = aligned(grad, output)
    error = op.dtype.eps * output.magnitude**2
    slope = image(
        op.step(), output, lambda y: 1 - y * y, turns=(0,), error=error, limits=(-INF, 1), exact=(0,)
    )
    outside = op.proving & ((output.bottom < -1) | (output.top > 1))
    return or_anything(_times(op, grad, slope, rounds_each_step=True), outside)


def _gelu_slope(x: Array) -> Array:
    return normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _tanh_gelu_slope(x: Array) -> Array:
    x = arrays.clip(x, -50.0, 50.0)
    gate = tanh_cdf(x)
    return gate + 2 * GELU_SCALE * x * gate * (1 - gate) * (1 + 3 * GELU_CUBIC * x * x)


@pointwise("gelu_backward", operands=2)
def gelu_backward(op: Call, grad: Range, x: Range, *, approximate: str = "none") -> Range:
    if approximate != "tanh":
        return _times(op, grad, _slope(op, x, _gelu_slope, (-math.sqrt(2), math.sqrt(2))))
    slope = _slope(op, x, _tanh_gelu_slope, (-1.4185040087908283, 1.4185040087908283))
    # The kernel multiplies a power of x by a factor that is 0 by the time that overflows.
    reach = x.magnitude**3
    overflows = (reach > op.dtype.opmath.max) & op.may_overflow
    if anywhere(overflows):
        op.flag(Hazard.OVERFLOW, overflows, operand=1, reach=np.max(reach), limit=op.dtype.opmath.max)
    return _times(op, grad, slope.but(nan=slope.nan | overflows))


@pointwise("silu_backward", operands=2)
def silu_backward(op: Call, grad: Range, x: Range) -> Range:
    def curve(value: Array) -> Array:
        gate = logistic(op.dtype)(value)
        return gate * (1 + value * (1 - gate))

    return _times(op, grad, _slope(op, x, curve, (-2.3993572805154675, 2.3993572805154675)))


@pointwise("mish_backward", operands=2)
def mish_backward(op: Call, grad: Range, x: Range) -> Range:
    def curve(value: Array) -> Array:
        gate = mish_gate(value)
        return gate + value * (1 - gate * gate) / (1 + np.exp(-value))

    return _times(op, grad, _slope(op, x, curve, (-2.2563763963607935, 1.4905711794854284)))


@pointwise("hardswish_backward", operands=2, saturates=True)
def hardswish_backward(op: Call, grad: Range, x: Range) -> Range:
    grad, x = aligned(grad, x)
    middle = between(x, -3.0, 3.0)
    lo, hi = hull(
        (middle.has_finite, [middle.lo / 3 + 0.5, middle.hi / 3 + 0.5]),
        ((x.top >= 3) | x.nan, [np.float64(1)]),
    )
    error = pick(middle.has_finite, 2 * op.dtype.opmath.eps, 0.0)
    sloped = _times(op, grad, op.step().floats(lo, hi, nan=x.nan, error=error))
    # Below -3 the kernel selects 0, whatever the gradient is.
    flat = Range.exactly(op.dtype, 0).only_where((x.bottom <= -3) | x.nan)
    return union(sloped.only_where((x.top >= -3) | x.nan), flat)


@pointwise("softplus_backward", operands=2, saturates=True)
def softplus_backward(op: Call, grad: Range, x: Range, beta: Operand, threshold: Operand) -> Range:
    inner = op.step(quiet=True)
    inner.may_overflow = True
    scaled, switch = aligned(mul(inner, x, promote(op, beta)), promote(op, threshold))
    soft = between(scaled, high=switch.top)
    straight = Range.exactly(inner.dtype, 1).only_where(scaled.top > switch.bottom)
    slope = image(inner, soft, lambda value: np.exp(-np.logaddexp(0, -value)))
    result = _times(op, grad, union(slope, straight))
    # The kernel multiplies the gradient by exp(x) before it divides by 1 + exp(x).
    reach = np.exp(soft.top) * arrays.greatest(grad.magnitude, 1.0)
    return or_anything(result, op.spill(2 * reach > inner.dtype.max))


@pointwise("log_sigmoid_backward", operands=2, saturates=True)
def log_sigmoid_backward(op: Call, grad: Range, x: Range, buffer: Range) -> Range:
    if not op.proving:
        return _times(op, grad, sigmoid(op.step(), negated(x)))
    # The CPU kernel takes exp(-|x|) from the buffer, and other kernels work it out again.
    foreign = buffer.min < 0 or buffer.max > 1 or anywhere(buffer.inf)
    slope = Range(op.dtype.opmath, 0, 1, nan=x.nan | anywhere(buffer.nan))
    return or_anything(_times(op, grad, slope), foreign)


def _either_side(op: Call, grad: Range, x: Range, below: Range, above: Range) -> Range:
    """The gradient times one slope where x <= 0, and another where x > 0. NaN may take either."""
    x, below, above = aligned(x, below, above)
    sides = ((below, (x.bottom <= 0) | x.nan), (above, (x.top > 0) | x.nan))
    return _times(op, grad, union(*(slope.only_where(present) for slope, present in sides)))


@pointwise("leaky_relu_backward", operands=2, saturates=True)
def leaky_relu_backward(op: Call, grad: Range, x: Range, negative_slope: Operand, is_result: bool) -> Range:
    return _either_side(op, grad, x, promote(op, negative_slope), Range.exactly(op.dtype, 1))


@pointwise("rrelu_with_noise_backward", operands=2, saturates=True)
def rrelu_backward(
    op: Call, grad: Range, x: Range, noise: Range, lower: Operand, upper: Operand, *_: bool
) -> Range:
    """The noise is what the forward op wrote: the slope that it drew, or 1."""
    slopes = union(promote(op, lower), promote(op, upper), Range.exactly(op.dtype, 1))
    return _times(op, grad, reround(op.step(op.dtype), slopes, ulps=2))


@pointwise("elu_backward", saturates=True)
def elu_backward(
    op: Call, grad: Range, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Range
) -> Range:
    step = op.step()
    alpha, scale, input_scale = (promote(op, option) for option in (alpha, scale, input_scale))
    depth, negative = mul(step, alpha, scale), between(x, high=0.0)
    curve = (
        add(step, negative, depth)
        if is_result
        else mul(step, depth, exp(step, mul(step, negative, input_scale)))
    )
    result = _either_side(op, grad, x, reround(step, mul(step, input_scale, curve), ulps=2), scale)
    # The kernel scales the gradient first, which may overflow where the whole product would not.
    gain = input_scale.magnitude * arrays.greatest(depth.magnitude, 1.0)
    overflows = (gain > 1) & (grad.magnitude * gain * (1 + op.dtype.eps) > step.dtype.max)
    return or_anything(result, op.spill(overflows))


@pointwise("_prelu_kernel_backward", operands=3)
def prelu_backward(op: Call, grad: Range, x: Range, weight: Range) -> tuple[Range, Range]:
    grad, x, weight = aligned(grad, x, weight)
    leaked = mul(op.step(op.dtype), grad, between(x, high=0.0)).only_where((x.bottom <= 0) | x.nan)
    unused = Range.exactly(op.dtype, 0).only_where(x.top > 0)
    return _either_side(op, grad, x, weight, Range.exactly(op.dtype, 1)), union(leaked, unused)


@model("glu_backward", saturates=True)
def glu_backward(op: Call, grad: Range, x: Range, dim: int) -> Range:
    op.mixes(grad, dim)
    op.mixes(x, dim)
    values, gates = halves(x, dim)
    # The kernel keeps the sigmoid in the result's dtype.
    gate = sigmoid(op.step(op.dtype), gates)
    slope = image(op.step(), gate, lambda y: y * (1 - y), turns=(0.5,), ulps=2)
    to_values = _times(op, grad, gate)
    to_gates = _times(
        op, grad, _times(op.step(op.dtype), values, slope, rounds_each_step=True), rounds_each_step=True
    )
    if op.proving:
        to_gates = union(to_gates, _times(op, grad, _times(op.step(), values, slope)))
    return _side_by_side(op, to_values, to_gates, dim)


def _side_by_side(op: Call, first: Range, second: Range, dim: int) -> Range:
    """Two halves of the result, joined along an axis."""
    first, second = (half.but(shape=op.shape).merged([dim]) for half in (first, second))
    length = op.shape[dim]
    if not isinstance(length, int) or length * math.prod(first.layout + second.layout) > arrays.MAX_POSITIONS:
        return union(first, second)
    in_first = (np.arange(length) < length // 2).reshape(
        (-1,) + (1,) * (len(op.shape) - 1 - dim % len(op.shape))
    )
    return union(first.only_where(in_first), second.only_where(~in_first))


@pointwise("hardshrink_backward", "softshrink_backward", operands=2, saturates=True)
def shrink_backward(op: Call, grad: Range, x: Range, lambd: Operand) -> Range:
    grad, x, width = aligned(grad, x, promote(op, lambd))
    passes = x.has_nonfinite | width.has_nonfinite | (x.magnitude > width.lo)
    return union(grad.only_where(passes), Range.exactly(op.dtype, 0))


@pointwise("logit_backward", operands=2)
def logit_backward(op: Call, grad: Range, x: Range, eps: Operand | None = None) -> Range:
    grad, x = aligned(grad, x)
    step = op.step(op.dtype)
    # Beyond `eps` the gradient is 0. Half of it is a safe place to cut, however the kernel rounds it.
    margin = max(eps, 0.0) / 2 if isinstance(eps, float) else 0.0
    # But 1 - eps can round to 1, which then lies inside.
    inside = between(x, low=margin, high=1 - margin if op.dtype.round(1 - 2 * margin) < 1 else 1.0)
    spread = image(
        op.step(), inside, lambda p: p * (1 - p), turns=(0.5,), ulps=2 * coarse_ulp(op), exact=(0,)
    )
    result = reround(op, quotient(step, grad, spread), ulps=2)
    if eps is not None:
        result = union(result, Range.exactly(op.dtype, 0))
    is_clamped = isinstance(eps, float) and eps >= 0
    return result.but(nan=result.nan | (((x.bottom < 0) | (x.top > 1)) & (not is_clamped)))
