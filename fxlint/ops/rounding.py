"""Rounding to whole numbers, signs, and the parts of a float."""

from __future__ import annotations

import numpy as np

from fxlint.domain.arrays import Array, anywhere, greatest, least, negate, pick
from fxlint.domain.dtypes import dtype_named
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned, choose, union
from fxlint.ops.arithmetic import absolute, mul, negated, quotient, reround
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.curves import hull, image
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait

_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}


@pointwise(*_ROUNDINGS, Trait.STEP)
def to_whole(op: Call, x: Range) -> Range:
    if x.whole:
        return x
    op.propose(0, f"{op.name} gives exactly 0 for a small fraction")
    return image(op, x, _ROUNDINGS[op.name], ulps=0, whole=True)


@pointwise("round.decimals", Trait.STEP)
def round_to_decimals(op: Call, x: Range, *, decimals: int) -> Range:
    if decimals == 0 or not op.dtype.is_float:
        return to_whole(op, x)
    op.propose(0, "round gives exactly 0 for a small fraction")
    step = op.step()
    scale = convert(step, np.float64(10) ** abs(decimals)).but(shape=(1,))
    there, back = (mul, quotient) if decimals > 0 else (quotient, mul)
    return reround(op, back(step, image(step, there(step, x, scale), np.rint, ulps=0), scale))


@pointwise("frac")
def frac(op: Call, x: Range) -> Range:
    op.propose(0, "frac gives exactly 0 for every whole number")
    if not x.is_finite:
        op.flag(Hazard.INVALID, x.inf, ~x.has_finite)
    first, last = np.trunc(x.lo), np.trunc(x.hi)
    almost_one = op.dtype.below(1)
    wraps = x.has_finite & (first != last)
    lo, hi = hull(
        (x.has_finite, [x.lo - first, x.hi - last]),
        (wraps & (x.hi > 0), [0.0, almost_one * (not x.whole)]),
        (wraps & (x.lo < 0), [0.0, -almost_one * (not x.whole)]),
    )
    return op.floats(lo, hi, nan=x.has_nonfinite)


@pointwise("sign", "sgn", Trait.STEP, Trait.KEEPS_ZERO, saturates=True)
def sign(op: Call, x: Range) -> Range:
    if anywhere(x.has_zero):
        op.propose(0, "the sign of 0 is 0")
    # The sign of NaN is 0.
    zero = x.has_zero | x.nan
    lo = pick(x.has_negative, -1, pick(zero, 0, 1))
    hi = pick(x.has_positive, 1, pick(zero, 0, -1))
    return Range(op.dtype, least(lo, hi), hi, whole=True, nonzero=not anywhere(zero))


def _sign_bits(op: Call, x: Range) -> tuple[Array, Array]:
    """Where the sign bit can be set, and where it can be clear. Only a proof minds -0.0."""
    negative_zero = x.has_zero & (op.proving and x.dtype.is_float)
    return x.has_negative | x.nan | negative_zero, x.has_positive | x.nan | x.has_zero


@pointwise("signbit", operands=0, saturates=True)
def signbit(op: Call, x: Range) -> Range:
    return op.truth(*_sign_bits(op, x))


@pointwise("copysign", operands=2, saturates=True)
def copysign(op: Call, x: Range, sign: Range) -> Range:
    size, sign = aligned(absolute(x), sign)
    negative, positive = _sign_bits(op, sign)
    result = union(size.only_where(positive), negated(size).only_where(negative))
    return reround(op, result).but(nonzero=not anywhere(x.has_zero) and x.min >= op.dtype.smallest)


@pointwise("heaviside", operands=2, saturates=True)
def heaviside(op: Call, x: Range, at_zero: Range) -> Range:
    x, at_zero = aligned(x, at_zero)
    step = op.truth(x.has_positive, x.has_negative | x.nan)
    return choose(negate(x.has_zero), step, choose(negate(x.has_nonzero), at_zero, union(step, at_zero)))


def _next_up(op: Call, value: Array) -> Array:
    # Below a negative power of two the floats lie twice as close.
    return value + op.dtype.spacing(pick(value < 0, np.nextafter(value, 0), value))


@pointwise("nextafter", operands=2)
def nextafter(op: Call, x: Range, towards: Range) -> Range:
    x, towards = aligned(x, towards)
    largest = np.float64(op.dtype.max)

    def moved(value: Array, target: Array) -> Array:
        return pick(target > value, _next_up(op, value), pick(target < value, -_next_up(op, -value), value))

    ordered = towards.has_finite | towards.inf
    ends = [greatest(moved(x.lo, towards.bottom), -largest), least(moved(x.hi, towards.top), largest)]
    lo, hi = hull(
        (x.has_finite & ordered, [least(ends[0], largest), greatest(ends[1], -largest)]),
        (x.pinf & (towards.bottom < INF), [largest]),
        (x.ninf & (towards.top > -INF), [-largest]),
    )
    pinf, ninf = towards.pinf & (x.top >= largest), towards.ninf & (x.bottom <= -largest)
    return op.floats(lo, hi, nan=x.nan | towards.nan, pinf=pinf, ninf=ninf)


@pointwise("frexp")
def frexp(op: Call, x: Range) -> tuple[Range, Range]:
    size = absolute(x)
    (first, _), (last, _) = np.frexp(x.lo), np.frexp(x.hi)
    low = np.frexp(greatest(least(size.lo, op.dtype.max), op.dtype.smallest))[1].astype(np.int64)
    high = np.frexp(x.magnitude)[1].astype(np.int64)
    one_binade = (x.lo == x.hi) | ((low == high) & (size.lo > 0) & ((x.lo > 0) | (x.hi < 0)))
    almost_one = op.dtype.below(1)
    lo, hi = hull(
        (x.has_finite, [first, last]),
        (~one_binade & (x.hi > 0), [0.5, almost_one]),
        (~one_binade & (x.lo < 0), [-0.5, -almost_one]),
    )
    low = pick(x.magnitude > 0, low, 0)
    # The exponent of 0 is 0. That of NaN and inf is left to the platform.
    low, high = pick(x.has_zero, least(low, 0), low), pick(x.has_zero, greatest(high, 0), high)
    unknown, exponents = x.has_nonfinite, dtype_named("int32")
    return (
        op.floats(lo, hi, nan=x.nan, pinf=x.pinf, ninf=x.ninf),
        Range(exponents, pick(unknown, exponents.min, low), pick(unknown, exponents.max, high)),
    )
