"""Powers and roots."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, Array, anywhere, clip, greatest, least, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, Symbolic, aligned, union
from fxlint.ops.arithmetic import absolute, reciprocal, reround, square
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert, promote
from fxlint.ops.curves import Piece, coarse_ulp, hull, image, not_crossing
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait

_HUGE_BITS = 600
"""Integer powers are not worked out past this many bits, which is more than any dtype has."""


@pointwise("sqrt", Trait.KEEPS_ZERO)
def sqrt(op: Call, x: Range) -> Range:
    # IEEE 754 asks for a correctly rounded root, but MKL's can be the neighbouring float.
    return image(op, x, np.sqrt, domain=(0, np.inf), ulps=1, exact=(1,))


@pointwise("rsqrt")
def rsqrt(op: Call, x: Range) -> Range:
    def inverse_root(value: Array) -> Array:
        return 1 / np.sqrt(value)

    # The scalar 16-bit kernels round the root before they divide.
    ulps = 3 + coarse_ulp(op)
    result = image(
        op,
        x,
        inverse_root,
        domain=(0, np.inf),
        poles=(0,),
        pole_hazard=Hazard.ZERO_DIVISOR,
        ulps=ulps,
        exact=(1,),
    )
    # The root of -0.0 is -0.0.
    return result.but(ninf=x.has_zero) if op.proving and anywhere(x.has_zero) else result


@pointwise("hypot", operands=2)
def hypot(op: Call, a: Range, b: Range) -> Range:
    a, b = aligned(absolute(a), absolute(b))
    lo, hi = hull((a.has_finite & b.has_finite, [np.hypot(a.lo, b.lo), np.hypot(a.hi, b.hi)]))
    # An infinity wins over NaN.
    nan = (a.nan & (b.has_finite | b.nan)) | (b.nan & a.has_finite)
    return op.floats(lo, hi, nan=nan, pinf=a.pinf | b.pinf, ulps=4, limits=(greatest(a.lo, b.lo), INF))


@pointwise("pow", operands=0)
def power(op: Call, base: Operand, exponent: Operand) -> Range:
    x, y = promote(op, base), as_range(exponent)
    if not op.dtype.is_float:
        return _integer_power(op, *aligned(x, convert(op, y) if y.shape else y))
    if y.value is None or not y.is_finite:
        x, y = aligned(x, promote(op, y))
        return _float_power(op, x, y)
    # Kernels differ in what they round a scalar exponent to.
    given = np.float64(y.value)
    result = _constant_power(op, x, given)
    if op.proving:
        for rounded in {op.dtype.round(given), op.dtype.opmath.round(given)} - {given}:
            result = union(result, _constant_power(op, x, rounded))
    if op.proving and isinstance(exponent, Range) and given in (1, 2, 3, -1):
        # A tensor exponent may miss the shortcuts, and the general kernel is not exact.
        result = union(
            result, _float_power(op.step(op.dtype, quiet=True), x, convert(op, y), explosive=False)
        )
    return result


def _constant_power(op: Call, x: Range, exponent: float) -> Range:
    if exponent == 1:
        return reround(op, x)
    if exponent == 2:
        return square(op, x)
    if exponent == 3:
        return _cube(op, x)
    if exponent == -1:
        return reciprocal(op, x)
    if abs(exponent) == 0.5:
        result = (sqrt if exponent > 0 else rsqrt)(op, x)
        if not op.proving or (op.dtype.opmath is op.dtype and not anywhere(x.ninf)):
            return result
        # Without the shortcut, -inf is in the domain.
        return union(
            result, _float_power(op.step(op.dtype, quiet=True), x, Range.exactly(op.dtype, exponent))
        )
    result = _float_power(op, x, Range.exactly(op.dtype, exponent))
    if exponent == -2 and op.proving:
        shortcut = op.step(op.dtype, quiet=True)
        shortcut.may_overflow = True
        squared = square(shortcut, x)
        result = union(result, reciprocal(shortcut, squared).but(ninf=NO))
    return result


def _cube(op: Call, x: Range) -> Range:
    def cubed(value: Array) -> Array:
        return value * value * value

    is_exact = x.whole and arrays.highest(x.magnitude) ** 3 <= op.dtype.exact_integers
    ulps = 0 if is_exact else 2 * coarse_ulp(op)
    return image(op, x, cubed, ulps=ulps, exact=(-1, 1), whole=is_exact)


def _float_power(op: Call, x: Range, y: Range, explosive: bool = True) -> Range:
    """x ** y by the rules of C's pow."""
    tiny = 1.0 if x.whole else x.dtype.smallest
    pieces: list[Piece] = []
    if anywhere(x.hi > 0):
        bases = (pick(x.lo > 0, x.lo, least(tiny, x.hi)), x.hi)
        pieces.append(((x.hi > 0) & y.has_finite, [np.power(b, e) for b in bases for e in (y.lo, y.hi)]))

    first, last = np.ceil(y.lo), np.floor(y.hi)
    evens = (first + first % 2, last - last % 2)
    odds = (first + (1 - first % 2), last - (1 - last % 2))
    has_even = evens[0] <= evens[1]
    has_odd = (odds[0] <= odds[1]) & ((first < last) | (first % 2 == 1))
    if anywhere(x.lo < 0):
        sizes = (pick(x.hi < 0, -x.hi, least(tiny, -x.lo)), -x.lo)
        for sign, present, ends in ((1, has_even, evens), (-1, has_odd, odds)):
            pieces.append(((x.lo < 0) & present, [sign * np.power(b, e) for b in sizes for e in ends]))
    fractional = y.has_finite & (not y.whole) & ((y.lo < y.hi) | (first > last))
    outside = (x.lo < 0) & fractional
    op.flag(Hazard.OUT_OF_DOMAIN, outside, (x.top < 0) & (first > last), reach=x.min, limit=0)

    pole = x.has_zero & y.has_negative
    op.flag(Hazard.ZERO_DIVISOR, pole, x.is_only(0) & (y.top < 0), limit=0)
    pinf, ninf = pole, x.has_zero & (y.lo < 0) & has_odd & op.proving
    zero, one = x.has_zero & y.has_positive, y.has_zero | x.contains(1)
    if not (x.is_finite and y.is_finite):
        size = absolute(x)
        small, large = size.lo < 1, size.top > 1
        only_odd = (y.lo == y.hi) & has_odd
        pinf = pinf | (x.pinf & (y.hi > 0)) | (x.ninf & (y.hi > 0) & ~only_odd)
        pinf = pinf | (large & y.pinf) | (small & y.ninf)
        ninf = ninf | (x.ninf & (y.hi > 0) & has_odd)
        zero = zero | (x.inf & (y.lo < 0)) | (small & y.pinf) | (large & y.ninf)
        one = one | (x.contains(-1) & y.inf)
    lo, hi = hull(*pieces, (zero, [np.float64(0)]), (one, [np.float64(1)]))
    nan = outside | (x.nan & y.has_nonzero) | (y.nan & ~x.is_only(1))
    limits = not_crossing(lo, hi, (-1, 1))
    return op.floats(lo, hi, nan=nan, pinf=pinf, ninf=ninf, ulps=8, limits=limits, explosive=explosive)


def _whole_power(base: int, exponent: int) -> int:
    sign = -1 if base < 0 and exponent % 2 else 1
    if abs(base) == 1 or exponent == 0:
        return sign
    if exponent < 0 or base == 0:
        return 0
    if (base.bit_length() - 1) * exponent > _HUGE_BITS:
        return sign << _HUGE_BITS
    return int(base**exponent)


_whole_powers: Any = np.frompyfunc(_whole_power, 2, 1)


def _integer_power(op: Call, x: Range, y: Range) -> Range:
    bases, exponents = [x.lo], [y.lo]
    if not x.is_constant:
        bases += [x.hi, *(clip(value, x.lo, x.hi) for value in (-2, -1, 0, 1))]
    if not y.is_constant:
        lo, hi = arrays.unbounded(y.lo), arrays.unbounded(y.hi)
        exponents += [hi, *(clip(value, lo, hi) for value in (lo + 1, hi - 1, -1, 0, 1))]
    raise_to = _whole_powers if x.layout or y.layout else _whole_power
    corners = [raise_to(base, exponent) for base in bases for exponent in exponents]
    return op.integers(least(*corners), greatest(*corners), _symbolic_power(x, y.value))


def _symbolic_power(x: Range, exponent: int | None) -> Symbolic | None:
    if not x.symbolic or exponent is None or not 0 < exponent <= 16:
        return None
    low, high = x.symbolic
    top = sympy.expand(high**exponent)
    if low == high:
        return top, top
    return (x.min**exponent, top) if x.min >= 0 else None
