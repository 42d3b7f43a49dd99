"""Addition, multiplication and division, whose bounds round exactly as the kernels' results do."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import sympy

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, anywhere, exactly, greatest, least, negate, pick
from fxlint.domain.dtypes import PYTHON_INT
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, Symbolic, aligned, choose, symbolic_bounds, union
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, cast, promote
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait


def negated(x: Range) -> Range:
    """-x, exactly: an integer result may lie outside its dtype."""
    symbolic = (-x.symbolic[1], -x.symbolic[0]) if x.symbolic else None
    lo, hi = (x.lo, x.hi) if x.dtype.is_float else (arrays.unbounded(x.lo), arrays.unbounded(x.hi))
    return x.but(lo=-hi, hi=-lo, pinf=x.ninf, ninf=x.pinf, symbolic=symbolic)


def absolute(x: Range) -> Range:
    """|x|, exactly: an integer result may lie outside its dtype."""
    flipped = negated(x)
    floor = (1 if x.whole else x.dtype.smallest) if x.nonzero else 0
    lo = greatest(x.lo, flipped.lo, floor)
    return x.but(lo=lo, hi=greatest(x.hi, flipped.hi), pinf=x.inf, ninf=False, symbolic=None)


@pointwise("neg", Trait.ARITHMETIC, complex=True)
def neg(op: Call, x: Range) -> Range:
    result = negated(x)
    return result if op.dtype.is_float else op.integers(result.lo, result.hi, result.symbolic)


@pointwise("abs", Trait.ARITHMETIC, Trait.KEEPS_ZERO, operands=0, complex=True)
def abs_(op: Call, x: Range) -> Range:
    result = absolute(x)
    if x.dtype.kind == "complex":
        return op.floats(0.0, x.magnitude * math.sqrt(2), nan=x.nan, pinf=x.inf, ulps=4)
    return result if op.dtype.is_float else op.integers(result.lo, result.hi)


@pointwise("add", Trait.ARITHMETIC, Trait.ADDITION, operands=2, complex=True)
def add(op: Call, a: Range, b: Range, alpha: Operand = 1) -> Range:
    if isinstance(alpha, Range) or alpha != 1:
        b = _scaled(op, b, alpha)
    a, b = aligned(a, b)
    if not op.dtype.is_float:
        symbolic = None
        if a.symbolic or b.symbolic:
            (a_lo, a_hi), (b_lo, b_hi) = symbolic_bounds(a), symbolic_bounds(b)
            symbolic = (a_lo + b_lo, a_hi + b_hi)
        return op.integers(exactly(operator.add, a.lo, b.lo), exactly(operator.add, a.hi, b.hi), symbolic)
    whole = a.whole and b.whole
    if a.is_finite and b.is_finite:
        return op.floats(a.lo + b.lo, a.hi + b.hi, whole=whole)
    invalid = (a.pinf & b.ninf) | (a.ninf & b.pinf)
    pinf = (a.pinf & (b.has_finite | b.pinf)) | (b.pinf & a.has_finite)
    ninf = (a.ninf & (b.has_finite | b.ninf)) | (b.ninf & a.has_finite)
    finite = a.has_finite & b.has_finite
    op.flag(Hazard.INVALID, invalid, ~(finite | pinf | ninf))
    lo, hi = pick(finite, a.lo + b.lo, INF), pick(finite, a.hi + b.hi, -INF)
    return op.floats(lo, hi, nan=a.nan | b.nan | invalid, pinf=pinf, ninf=ninf, whole=whole)


def _scaled(op: Call, x: Range, alpha: Operand) -> Range:
    if not isinstance(alpha, Range) and alpha == -1:
        return negated(x)
    product = mul(op.step(), x, promote(op, alpha))
    if not (op.proving and op.dtype.is_float):
        return product
    # The product may be rounded to the dtype, or fused with the sum and not rounded at all.
    ulps = op.dtype.eps / op.dtype.opmath.eps
    return union(reround(op.step(quiet=True), product, ulps), cast(op.step(op.dtype, quiet=True), product))


@pointwise("sub", Trait.DISTANCE, Trait.ARITHMETIC, Trait.ADDITION, operands=2, complex=True)
def sub(op: Call, a: Range, b: Range, alpha: Operand = 1) -> Range:
    return add(op, a, negated(b), alpha)


@pointwise("rsub", Trait.ARITHMETIC, Trait.ADDITION, operands=2, complex=True)
def rsub(op: Call, a: Range, b: Range, alpha: Operand = 1) -> Range:
    return sub(op, b, a, alpha)


@pointwise("mul", Trait.ARITHMETIC, operands=2, complex=True)
def mul(op: Call, a: Range, b: Range) -> Range:
    a, b = aligned(a, b)
    if op.dtype.kind == "complex":
        # Each part is a sum of two real products.
        size, wild = 2 * a.magnitude * b.magnitude, a.has_nonfinite | b.has_nonfinite
        result = op.floats(-size, size, nan=wild, pinf=wild, ninf=wild, ulps=4)
        return result.but(nan=result.has_nonfinite)
    if not op.dtype.is_float:
        corners = [exactly(operator.mul, x, y) for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        return op.integers(least(*corners), greatest(*corners), _symbolic_product(a, b))
    corners = [a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi]
    lo, hi = least(*corners), greatest(*corners)
    whole = a.whole and b.whole
    nonzero = (a.whole or b.whole) and not (anywhere(a.has_zero) or anywhere(b.has_zero))
    finite = a.has_finite & b.has_finite
    lo, hi = pick(finite, lo, INF), pick(finite, hi, -INF)
    if a.is_finite and b.is_finite:
        return op.floats(lo, hi, whole=whole, nonzero=nonzero)
    invalid = (a.inf & b.has_zero) | (b.inf & a.has_zero)
    pinf, ninf = _signed_infinities(a, b.has_positive, b.has_negative)
    more_pinf, more_ninf = _signed_infinities(b, a.has_positive, a.has_negative)
    pinf, ninf = pinf | more_pinf, ninf | more_ninf
    op.flag(Hazard.INVALID, invalid, ~(finite | pinf | ninf), operand=0 if anywhere(a.inf) else 1)
    return op.floats(lo, hi, nan=a.nan | b.nan | invalid, pinf=pinf, ninf=ninf, whole=whole, nonzero=nonzero)


def _signed_infinities(x: Range, positive: Array, negative: Array) -> tuple[Array, Array]:
    """Where an infinity in `x` stays +inf, and -inf, beside a factor with these signs."""
    return (x.pinf & positive) | (x.ninf & negative), (x.pinf & negative) | (x.ninf & positive)


def _symbolic_product(a: Range, b: Range) -> Symbolic | None:
    if not (a.symbolic or b.symbolic):
        return None
    (a_lo, a_hi), (b_lo, b_hi) = symbolic_bounds(a), symbolic_bounds(b)
    if a_lo == a_hi and b_lo == b_hi:
        return a_lo * b_lo, a_lo * b_lo
    if a.min >= 0 and b.min >= 0:
        # A symbolic lower bound may be negative where the numeric one is not.
        return a.min * b.min, sympy.expand(a_hi * b_hi)
    return None


@pointwise("fxlint::square", Trait.ARITHMETIC, Trait.KEEPS_ZERO)
def square(op: Call, x: Range) -> Range:
    size = absolute(x) if x.min < 0 or not x.is_finite else x
    return mul(op, size, size)


@pointwise("div", "true_divide", Trait.ARITHMETIC, Trait.DIVISION, operands=2)
def div(op: Call, a: Range, b: Range, *, rounding_mode: str | None = None) -> Range:
    if rounding_mode is None:
        return quotient(op, a, b)
    if not op.dtype.is_float:
        return _integer_quotient(op, a, b, floor=rounding_mode == "floor")
    exact = quotient(op, a, b)
    rounded = np.floor if rounding_mode == "floor" else np.trunc
    # The quotient may round up to a whole number that its floor never reaches.
    slip = op.proving * (1 + 2 * op.dtype.eps * exact.magnitude)
    lo = pick(exact.lo >= 0, greatest(rounded(exact.lo - slip), 0.0), rounded(exact.lo - slip))
    # A negative quotient that underflows to 0 still has the floor -1.
    signs_differ = ((a.lo < 0) & b.has_positive) | ((a.hi > 0) & b.has_negative)
    lo = least(lo, pick(signs_differ & (rounding_mode == "floor"), -1.0, INF))
    hi = rounded(exact.hi * (1 + op.proving * 2 * op.dtype.eps * np.sign(exact.hi)))
    return op.floats(lo, hi, nan=exact.nan | a.inf | exact.inf, pinf=exact.pinf, ninf=exact.ninf, whole=True)


@pointwise("floor_divide", Trait.DIVISION, Trait.STEP, operands=2)
def floor_divide(op: Call, a: Range, b: Range) -> Range:
    return div(op, a, b, rounding_mode="floor")


@pointwise("reciprocal")
def reciprocal(op: Call, x: Range) -> Range:
    return quotient(op, Range.exactly(op.dtype, 1), x, divisor=0)


def quotient(op: Call, a: Range, b: Range, divisor: int = 1) -> Range:
    """a / b for floats. `divisor` is the position of `b` among the op's arguments."""
    a, b = aligned(a, b)
    nearest = 1.0 if b.whole else op.dtype.smallest
    positive, negative, zero = b.hi > 0, b.lo < 0, b.has_zero
    lo, hi = INF, -INF
    for present, ends in (
        (positive, (pick(b.lo > 0, b.lo, least(nearest, b.hi)), b.hi)),
        (negative, (b.lo, pick(b.hi < 0, b.hi, greatest(-nearest, b.lo)))),
        (b.inf, (INF,)),
    ):
        if anywhere(present):
            corners = [top / bottom for top in (a.lo, a.hi) for bottom in ends]
            present = present & a.has_finite
            lo = least(lo, pick(present, least(*corners), INF))
            hi = greatest(hi, pick(present, greatest(*corners), -INF))
    # A proof must allow for -0.0, which flips the sign of the infinity.
    zero_down = zero if op.proving else zero & negative
    pinf, ninf = _signed_infinities(a, positive, negative)
    pinf = pinf | (a.has_positive & zero) | (a.has_negative & zero_down)
    ninf = ninf | (a.has_negative & zero) | (a.has_positive & zero_down)
    op.flag(Hazard.ZERO_DIVISOR, zero, b.is_only(0), divisor)
    if anywhere(a.inf & b.inf):
        op.flag(Hazard.INVALID, a.inf & b.inf, ~a.has_finite & ~b.has_finite)
    # Some kernels divide by a scalar as a product with its reciprocal.
    by_reciprocal = not b.shape and not (b.value is not None and abs(math.frexp(b.value)[0]) == 0.5)
    return op.floats(
        lo, hi, nan=a.nan | b.nan | (a.has_zero & zero) | (a.inf & b.inf), pinf=pinf, ninf=ninf,
        ulps=2 * by_reciprocal, explosive=anywhere(absolute(b).lo < op.dtype.smallest_normal),
    )  # fmt: skip


def _integer_quotient(op: Call, a: Range, b: Range, floor: bool) -> Range:
    op.flag(Hazard.ZERO_DIVISOR, b.has_zero, b.is_only(0), 1, raises=True)

    def divide(top: Any, bottom: Any) -> Any:
        result = top // bottom
        return result if floor else result + ((result < 0) & (result * bottom != top))

    # The extremes lie at the divisor's ends, or at the values nearest to 0 between them.
    divisors = [b.lo, b.hi, arrays.clip(1, b.lo, b.hi), arrays.clip(-1, b.lo, b.hi)]
    divisors = [pick(end == 0, pick(b.hi > 0, 1, -1), end) for end in divisors]
    corners = [exactly(divide, top, bottom) for top in (a.lo, a.hi) for bottom in divisors]
    symbolic = None
    if a.symbolic and a.min >= 0 and b.min > 0:
        top, bottom = a.symbolic[1], symbolic_bounds(b)[0]
        whole_part = sympy.cancel((top + 1) / sympy.sympify(bottom))
        is_exact = op.span(bottom)[0] > 0 and whole_part.is_integer and whole_part.is_polynomial()
        symbolic = (0, whole_part - 1 if is_exact else top)
    return _or_garbage(op, op.integers(least(*corners), greatest(*corners), symbolic), b)


def _or_garbage(op: Call, result: Range, divisor: Range) -> Range:
    """Where the CPU raises for an integer divisor of 0, CUDA goes on with 0 or an arbitrary number."""
    if not op.proving or op.dtype is PYTHON_INT or not anywhere(divisor.has_zero):
        return result
    return choose(divisor.has_zero, Range.anything(op.dtype), result)


@pointwise("remainder", "fmod", Trait.DIVISION, Trait.PERIODIC, operands=2)
def remainder(op: Call, a: Range, b: Range) -> Range:
    is_float = op.dtype.is_float
    op.flag(Hazard.ZERO_DIVISOR, b.has_zero, b.is_only(0), 1, raises=not is_float)
    size = absolute(b)
    whole = a.whole and b.whole
    exact = not is_float or (whole and arrays.highest(size.hi) <= op.dtype.exact_integers)
    largest = greatest(size.hi - 1, 0) if exact else size.hi
    signed_like = a if op.name == "fmod" else b
    lo, hi = pick(signed_like.lo < 0, -largest, 0), pick(signed_like.hi > 0, largest, 0)
    same_sign = (a.lo >= 0) & (signed_like.lo >= 0)
    hi = pick(same_sign, least(hi, a.hi), hi)
    lo = pick(same_sign & (a.hi < size.lo), a.lo, lo)
    if not is_float and anywhere(single := (a.lo == a.hi) & (b.lo == b.hi) & (b.lo != 0)):
        top = absolute(a).lo if op.name == "fmod" else a.lo
        rest = exactly(operator.mod, top, pick(single, size.lo if op.name == "fmod" else b.lo, 1))
        rest = pick((a.lo < 0) & (op.name == "fmod"), -rest, rest)
        lo, hi = pick(single, rest, lo), pick(single, rest, hi)
    if anywhere(b.has_nonzero & negate(a.is_only(0))) and whole:
        op.propose(0, "a remainder is 0 for each multiple of the divisor")
    if not is_float:
        symbolic = (0, b.symbolic[1] - 1) if b.symbolic and b.min > 0 and op.name != "fmod" else None
        return _or_garbage(op, op.integers(lo, hi, symbolic), b)
    if anywhere(b.inf):
        return Range.anything(op.dtype)
    # Vector kernels give NaN where the quotient overflows.
    huge = op.proving & (a.magnitude > op.dtype.opmath.max * greatest(size.lo, op.dtype.smallest))
    finite = a.has_finite & (size.hi > 0)
    nan = a.has_nonfinite | b.nan | b.has_zero | huge
    return op.floats(pick(finite, lo, INF), pick(finite, hi, -INF), nan=nan, whole=whole)


@pointwise("fxlint::approximately", operands=0, complex=True)
def approximately(op: Call, x: Range) -> Range:
    """A result computed by a decomposition, from which the real kernel may differ by rounding."""
    if not (op.proving and x.dtype.is_float):
        return x
    if op.may_overflow:  # The kernel may take its steps in another order, and so stay finite.
        x = union(x, Range.finite(x.dtype).only_where(x.inf))
    return reround(op.step(op.dtype, quiet=True), x, ulps=8 * x.dtype.eps / x.dtype.opmath.eps)


def reround(op: Call, x: Range, ulps: float = 0) -> Range:
    """The result of a fused op's last step, rounded to the call's dtype after some further error."""
    return op.floats(x.lo, x.hi, nan=x.nan, pinf=x.pinf, ninf=x.ninf, ulps=ulps, whole=x.whole and not ulps)
