"""Pointwise ops that fuse a product with a sum."""

from __future__ import annotations

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, anywhere, greatest, least, pick
from fxlint.domain.dtypes import FLOAT32
from fxlint.domain.ranges import INF, Range, aligned, union
from fxlint.ops.arithmetic import absolute, add, mul, quotient, reround, sub
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, convert, promote
from fxlint.ops.curves import hull, or_anything
from fxlint.ops.exponentials import exp2
from fxlint.ops.table import pointwise


@pointwise("lerp", operands=3)
def lerp(op: Call, start: Range, end: Range, weight: Range) -> Range:
    start, end, weight = aligned(start, end, weight)
    step = op.step()
    # Kernels set out from the nearer end. That decides where NaN and inf come from.
    distance = sub(step, end, start)
    from_start = add(step, start, mul(step, weight, distance)).only_where((weight.bottom < 0.5) | weight.nan)
    remaining = sub(step, weight, Range.exactly(step.dtype, 1))
    from_end = add(step, end, mul(step, remaining, distance)).only_where(
        (weight.top >= 0.5) | (weight.bottom <= -0.5)
    )
    stepwise = union(from_start, from_end)
    corners = [
        pick(a == b, a, a * (1 - w) + b * w)
        for a in (start.lo, start.hi)
        for b in (end.lo, end.hi)
        for w in (weight.lo, weight.hi)
    ]
    lo, hi = hull((start.has_finite & end.has_finite & weight.has_finite, corners))
    size = start.magnitude + end.magnitude
    error = (4 * step.dtype.eps * size + step.dtype.smallest) * (1 + weight.magnitude)
    inside = (weight.lo >= 0) & (weight.hi <= 1)
    limits = pick(inside, least(start.lo, end.lo), -INF), pick(inside, greatest(start.hi, end.hi), INF)
    result = op.floats(
        lo, hi, nan=stepwise.nan, pinf=stepwise.pinf, ninf=stepwise.ninf, error=error, limits=limits
    )
    near_the_end = ~inside & (size * (1 + weight.magnitude) > step.dtype.max)
    return or_anything(result, near_the_end & op.proving & op.may_overflow)


@pointwise("addcmul", "addcdiv", operands=3)
def add_scaled(op: Call, x: Range, a: Range, b: Range, *, value: Operand = 1) -> Range:
    is_float = op.dtype.is_float
    step = op.step()
    scale = promote(op, value)

    def combined(left: Range) -> Range:
        return mul(step, left, b) if op.name != "addcdiv" else quotient(step, left, b, divisor=2)

    term = combined(a if scale.value == 1 else mul(step, scale, a))
    if not is_float:
        return add(op, x, term)
    if op.proving and scale.value != 1:
        # GPU kernels apply the scale last.
        term = union(term, mul(step, scale, combined(a)))
    return fused_sum(op, x, term, a.has_finite & b.has_finite & (op.name != "addcdiv"))


@pointwise("fxlint::add_square", operands=3)
def add_square(op: Call, x: Range, a: Range, _: Range, *, value: Operand = 1) -> Range:
    """`addcmul` of a value with itself."""
    return add_scaled(op, x, absolute(a), absolute(a), value=value)


def fused_sum(op: Call, x: Range, product: Range, finite_factors: Array, ulps: float = 1) -> Range:
    """x plus a product that the kernel need not round first."""
    step = op.step()
    result = reround(op, add(step, x, reround(step, product, ulps)))
    if not (op.proving and anywhere(product.inf)):
        return result
    # A product that is too large on its own may still leave a finite sum.
    large = x.magnitude > step.dtype.max * step.dtype.eps / 4
    rescued = union(result, Range.finite(op.dtype).only_where(product.inf & finite_factors & large))
    # Nor does it cancel an infinity.
    return rescued.but(pinf=rescued.pinf | x.pinf, ninf=rescued.ninf | x.ninf)


@pointwise("ldexp", operands=0)
def ldexp(op: Call, x: Range, exponent: Range) -> Range:
    x, power = aligned(convert(op, x), exponent)
    # Kernels multiply by a power of two that they may round to the exponent's dtype or to the result's.
    factors = [exp2(op.step(op.dtype), convert(op, power, op.dtype.opmath))]
    if op.proving:
        other = power.dtype if power.dtype.is_float else FLOAT32
        factors.append(exp2(op.step(other, quiet=True), convert(op.step(quiet=True), power, other)))
        factors[1] = convert(op.step(quiet=True), factors[1], op.dtype)
    result = mul(op, x, union(*factors))
    if power.dtype.is_float or not op.proving:
        return result
    # Or they add a whole exponent to that of x, where only the result can overflow.
    ends = [np.int32(arrays.clip(end, -5000, 5000)) for end in (power.lo, power.hi)]
    lo, hi = hull((x.has_finite, [np.ldexp(value, end) for value in (x.lo, x.hi) for end in ends]))
    return union(result, op.floats(lo, hi, nan=x.nan, pinf=x.pinf, ninf=x.ninf, explosive=True))
