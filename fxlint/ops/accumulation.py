"""What a slot holds once the elements that reach it are added, averaged, multiplied or compared."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import numpy as np

from fxlint.domain.arrays import (
    NO,
    Array,
    anywhere,
    exactly,
    floats,
    greatest,
    highest,
    least,
    pick,
    squeezed,
    unbounded,
    with_rank,
)
from fxlint.domain.dtypes import PYTHON_INT
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, Symbolic, choose, intersection_or_nearest, symbolic_bounds, union
from fxlint.domain.sizes import Span
from fxlint.ops.addressing import Addressing
from fxlint.ops.arithmetic import add, mul
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand
from fxlint.ops.logic import larger, smaller
from fxlint.ops.positions import zeros
from fxlint.ops.writes import Arrivals

_ZERO = np.float64(0)


def evenly(op: Call, start: Range, values: Range, axes: Iterable[int], copies: Span) -> Arrivals:
    """Each slot of a uniform `start` gets this many elements, from anywhere along some axes."""
    merged = tuple(axes)
    shape = tuple(1 if axis in merged else length for axis, length in enumerate(values.shape)) or (1,)
    addressing = Addressing(shape, tuple(range(len(shape))))
    arrivals = Arrivals(op, start.but(shape=shape), addressing, values.merged(merged))
    arrivals.copies = copies
    return arrivals


def weighted(op: Call, terms: Range, factor: Operand) -> Range:
    """The terms of a sum, each multiplied on its way in."""
    if op.dtype.kind == "complex":
        return Range.anything(op.dtype)
    scaled = add(op.step(op.dtype), zeros(op), terms, factor)
    # A product that is fused with the sum can pass the dtype's end and come back.
    return Range.anything(op.dtype) if op.proving and anywhere(scaled.inf) else scaled


def _greatest_sum(arrivals: Arrivals, terms: Array) -> Array:
    """The most that can arrive at each slot, given an upper bound on each element."""
    fewest, most = arrivals.copies
    if arrivals.values.dtype.is_float:
        certain = arrivals.over_certain(terms, np.add, _ZERO)
        uncertain = arrivals.over_uncertain(greatest(terms, _ZERO), np.add, _ZERO)
        return (
            greatest(certain * float(fewest), certain * float(most)) + uncertain * float(most)
            if most
            else _ZERO
        )
    terms = unbounded(with_rank(terms, max(np.ndim(terms), 1)))
    certain = arrivals.over_certain(terms, np.add, 0)
    uncertain = arrivals.over_uncertain(greatest(terms, 0), np.add, 0)
    certain = greatest(exactly(operator.mul, certain, fewest), exactly(operator.mul, certain, most))
    return exactly(operator.add, certain, exactly(operator.mul, uncertain, most))


def summed(op: Call, arrivals: Arrivals, start: Range, *, stalls: bool = True) -> Range:
    """`start` plus all that arrives. A kernel that `stalls` may round to the dtype after each element."""
    x = arrivals.values
    if op.dtype.kind == "complex":
        stalls = False
    if op.dtype.is_float:
        return _float_sum(op, arrivals, start, stalls)
    hi = exactly(operator.add, start.hi, _greatest_sum(arrivals, x.hi))
    lo = exactly(operator.sub, start.lo, _greatest_sum(arrivals, -unbounded(x.lo)))
    symbolic: Symbolic | None = None
    if x.min >= 0 and not (isinstance(arrivals.total, int) and not x.symbolic and not start.symbolic):
        symbolic = start.min, symbolic_bounds(start)[1] + arrivals.total * symbolic_bounds(x)[1]
    return op.integers(lo, hi, symbolic)


def _float_sum(op: Call, arrivals: Arrivals, start: Range, stalls: bool) -> Range:
    dtype, x, count = op.dtype, arrivals.values, floats(arrivals.most)
    x_lo, x_hi, start_lo, start_hi = (
        pick(each.has_finite, end, _ZERO) for each in (x, start) for end in (each.lo, each.hi)
    )
    lo, hi = start_lo - _greatest_sum(arrivals, -x_lo), start_hi + _greatest_sum(arrivals, x_hi)
    whole = x.whole and start.whole
    counts_up = whole and x.is_nonnegative and start.is_nonnegative
    if stalls and counts_up and dtype.opmath is not dtype:
        lo, hi = _stalled(op, arrivals, start, lo, hi)
    if op.proving:
        rise = greatest(start_hi, _ZERO) + _greatest_sum(arrivals, greatest(x_hi, _ZERO))
        fall = greatest(-start_lo, _ZERO) + _greatest_sum(arrivals, greatest(-x_lo, _ZERO))
        # In any order, each addition errs by a share of the terms' magnitudes. The last is rounded below.
        exact = (count <= 1) | (whole & (greatest(rise, fall) <= dtype.exact_integers))
        share = pick(exact, _ZERO, 2 * dtype.eps * (count - 1))
        error = pick(exact, _ZERO, share * (rise + fall))
        floor, roof = _ends_that_rounding_keeps(arrivals, start_lo, start_hi, x_lo, x_hi)
        if counts_up:
            floor = greatest(floor, least(lo, float(dtype.exact_integers)))
        lo, hi = greatest(lo - error, floor, -INF), least(hi + error, roof, INF)
        # A partial sum can overflow where the whole sum would not.
        hi = pick((count > 1) & (rise * (1 + share) > dtype.max), INF, hi)
        lo = pick((count > 1) & (fall * (1 + share) > dtype.max), -INF, lo)
    spoiled = arrivals.over_certain(~x.has_finite, np.logical_or, NO) & (arrivals.fewest > 0)
    finite = start.has_finite & ~spoiled
    pinf, ninf = arrivals.can_arrive(x.pinf), arrivals.can_arrive(x.ninf)
    invalid = (pinf & start.ninf) | (ninf & start.pinf) | (pinf & ninf & (count > 1))
    if anywhere(x.inf) or anywhere(start.inf):
        op.flag(Hazard.INVALID, invalid)
    nan = start.nan | arrivals.can_arrive(x.nan) | invalid
    result = op.floats(
        pick(finite, lo, INF), pick(finite, hi, -INF),
        nan=nan, pinf=pinf | start.pinf, ninf=ninf | start.ninf, whole=whole,
    )  # fmt: skip
    if not op.proving:
        return result
    # An overflow can meet the other infinity, whether that came in or is the overflow of another part.
    overflows = [
        (rise * (1 + share) > dtype.max) & (count > 0),
        (fall * (1 + share) > dtype.max) & (count > 0),
    ]
    if op.may_overflow or dtype.is_narrow:
        pinf, ninf = result.pinf | overflows[0], result.ninf | overflows[1]
        return result.but(nan=nan | (pinf & ninf & (count > 1)), pinf=pinf, ninf=ninf)
    return result


def _ends_that_rounding_keeps(
    arrivals: Arrivals, start_lo: Array, start_hi: Array, x_lo: Array, x_hi: Array
) -> tuple[Array, Array]:
    """A sum of terms of one sign is at least as large as each of them, however it is rounded."""
    present = arrivals.fewest > 0

    def floor(first: Array, terms: Array) -> Array:
        largest = pick(present, arrivals.over_certain(terms, np.maximum, _ZERO), _ZERO)
        return pick(arrivals.can_arrive(terms < 0), -INF, pick(first >= 0, greatest(first, largest), first))

    return floor(start_lo, x_lo), -floor(-start_hi, -x_hi)


def _stalled(op: Call, arrivals: Arrivals, start: Range, lo: Array, hi: Array) -> tuple[Array, Array]:
    """Flag a 16-bit count that grows too large to count on, and give the bounds that it stops at."""
    x, limit = arrivals.values, op.dtype.exact_integers
    passes = (hi > limit) & (arrivals.most > 1) & (x.max > 0)
    symbolic = None
    if not isinstance(arrivals.total, int) and anywhere(passes):
        symbolic = int(max(start.max, 0)) + arrivals.total * int(x.max)
    # Never certain: which kernels keep a wider sum depends on the device and the layout.
    op.flag(Hazard.STALL, passes, reach=highest(hi), limit=limit, symbolic_reach=symbolic)
    if op.proving or not anywhere(passes):
        return lo, hi
    plateau = greatest(start.hi, limit * 2 ** np.ceil(np.log2(x.max)))
    return least(lo, plateau), least(hi, plateau)


def _candidates(arrivals: Arrivals, include_start: bool) -> Range:
    return union(arrivals.start, arrivals.incoming) if include_start else arrivals.incoming


def averaged(op: Call, arrivals: Arrivals, include_start: bool) -> Range:
    """The mean of what arrives, for the slots that something reaches. Integer means round down."""
    dtype, hull = op.dtype, _candidates(arrivals, include_start)
    adding = op.step(dtype)
    total = summed(adding, arrivals, arrivals.start if include_start else zeros(op), stalls=False)
    count = greatest(exactly(operator.add, arrivals.most, int(include_start)), 1)
    is_known = squeezed(arrivals.fewest == arrivals.most)
    if not dtype.is_float:
        wrapped = (total.lo == dtype.min) & (total.hi == dtype.max) | (count > dtype.max)
        lo, hi = (exactly(operator.floordiv, end, count) for end in (total.lo, total.hi))
        return choose(wrapped, Range.anything(dtype), choose(is_known, Range(dtype, lo, hi), hull))
    count = floats(count)
    lo = pick(is_known, greatest(hull.lo, total.lo / count), hull.lo)
    hi = pick(is_known, least(hull.hi, total.hi / count), hull.hi)
    nan = total.nan
    if op.proving:
        # The count is kept in the same dtype as the sum, so it can stall and overflow too.
        error = ((1 + 2 * dtype.eps * count) ** 2 - 1) * hull.magnitude + dtype.smallest
        lo = pick(hull.lo >= 0, greatest(lo - error, _ZERO), lo - error)
        hi = pick(hull.hi <= 0, least(hi + error, _ZERO), hi + error)
        nan = nan | (total.inf & (count > dtype.max))
    # Dividing by a count never overflows.
    lo, hi = greatest(lo, dtype.min), least(hi, dtype.max)
    finite = total.has_finite & hull.has_finite
    return op.floats(pick(finite, lo, INF), pick(finite, hi, -INF), nan=nan, pinf=total.pinf, ninf=total.ninf)


def extreme(arrivals: Arrivals, include_start: bool, *, upward: bool) -> Range:
    """The greatest or the least of what arrives, for the slots that something reaches."""
    x, dtype = arrivals.values, arrivals.values.dtype
    reached = arrivals.incoming
    if x.layout and arrivals.copies[0]:
        # An element that is certain to arrive is a bound on the extreme.
        allowed = Range.anything(dtype)
        if upward:
            floor = arrivals.over_certain(x.bottom, np.maximum, -INF if dtype.is_float else dtype.min)
            allowed = allowed.but(lo=greatest(floor, dtype.min), ninf=allowed.ninf & (floor < dtype.min))
        else:
            roof = arrivals.over_certain(x.top, np.minimum, INF if dtype.is_float else dtype.max)
            allowed = allowed.but(hi=least(roof, dtype.max), pinf=allowed.pinf & (roof > dtype.max))
        reached = intersection_or_nearest(reached, allowed)
    return (larger if upward else smaller)(arrivals.start, reached) if include_start else reached


def multiplied(op: Call, arrivals: Arrivals, include_start: bool) -> Range:
    """The product of what arrives, for the slots that something reaches."""
    dtype, x = op.dtype, arrivals.values
    if not x.is_finite or dtype.kind == "complex":
        return Range.anything(dtype)
    fewest, most = (float(count) for count in arrivals.copies)
    size = floats(x.magnitude)
    certain = arrivals.over_certain(size, np.multiply, np.float64(1))
    hi = greatest(certain**fewest, certain**most)
    hi = hi * arrivals.over_uncertain(greatest(size, 1.0), np.multiply, np.float64(1)) ** most
    # Partial products can be larger or smaller than the whole.
    peak = arrivals.over_all(greatest(size, 1.0), np.multiply, np.float64(1)) ** most
    bottom = pick(x.lo > 0, floats(x.lo), _ZERO)
    certain = arrivals.over_certain(bottom, np.multiply, np.float64(1))
    lo = least(certain**fewest, certain**most)
    lo = lo * arrivals.over_uncertain(least(bottom, 1.0), np.multiply, np.float64(1)) ** most
    signed = arrivals.can_arrive(x.lo < 0)
    start = arrivals.start if include_start else Range.exactly(dtype, 1)
    if not dtype.is_float:
        # Floats hold these products exactly up to 2**53, and anything near that may wrap as well.
        hi = pick(peak < 2.0**53, hi, 2.0**70)
        factor = Range(PYTHON_INT, pick(signed, -hi, pick(peak < 2.0**53, lo, _ZERO)), hi)
        return mul(op, start, factor)
    if op.proving:
        # Partial products start from the slot's own value, and lose all their digits when they underflow.
        growth = pick(peak > 1, (1 + 2 * dtype.eps) ** floats(arrivals.most), 1.0)
        limit = floats(start.magnitude) * peak * growth + pick(
            peak > 1, dtype.smallest * peak * growth, _ZERO
        )
        signed = signed | start.has_negative
        wild = start.has_nonfinite | (greatest(limit, peak * growth) > dtype.max)
        result = op.floats(pick(signed, -limit, _ZERO), limit, whole=x.whole and start.whole)
        return choose(wild, Range.anything(dtype), result)
    if x.is_constant and not anywhere(arrivals.fewest != arrivals.most):
        lo = hi = arrivals.over_certain(x.lo, np.multiply, np.float64(1)) ** most
        signed = NO
    return mul(op, start, op.floats(pick(signed, -hi, lo), hi, whole=x.whole))


def reduced(op: Call, arrivals: Arrivals, reduce: str, include_start: bool = True) -> Range:
    """The result of a scatter with one of torch's named reductions."""
    if reduce in ("sum", "add"):
        if include_start:
            return summed(op, arrivals, arrivals.start)
        reached = summed(op, arrivals, zeros(op))
    elif reduce == "mean":
        reached = averaged(op, arrivals, include_start)
    elif reduce in ("prod", "multiply"):
        reached = multiplied(op, arrivals, include_start)
    else:
        reached = extreme(arrivals, include_start, upward=reduce in ("amax", "max"))
    return arrivals.or_untouched(reached)
