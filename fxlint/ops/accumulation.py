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
from fxlint.ops.writes import Writes

_ZERO = np.float64(0)


def evenly(op: Call, start: Range, values: Range, axes: Iterable[int], copies: Span) -> Writes:
    """Each slot of a uniform `start` gets this many elements, from anywhere along some axes."""
    merged = tuple(axes)
    shape = tuple(1 if axis in merged else length for axis, length in enumerate(values.shape)) or (1,)
    addressing = Addressing(shape, tuple(range(len(shape))))
    writes = Writes(op, start.but(shape=shape), addressing, values.merged(merged))
    writes.copies = copies
    return writes


def weighted(op: Call, terms: Range, factor: Operand) -> Range:
    """The terms of a sum, each multiplied on its way in."""
    if op.dtype.kind == "complex":
        return Range.anything(op.dtype)
    scaled = add(op.step(op.dtype), zeros(op), terms, factor)
    # A product that is fused with the sum can pass the dtype's end and come back.
    return Range.anything(op.dtype) if op.proving and anywhere(scaled.inf) else scaled


def _greatest_sum(writes: Writes, terms: Array) -> Array:
    """The most that can arrive at each slot, given an upper bound on each element."""
    fewest, most = writes.copies
    if writes.values.dtype.is_float:
        certain = writes.over_must(terms, np.add, _ZERO)
        uncertain = writes.over_may(greatest(terms, _ZERO), np.add, _ZERO)
        return (
            greatest(certain * float(fewest), certain * float(most)) + uncertain * float(most)
            if most
            else _ZERO
        )
    terms = unbounded(with_rank(terms, max(np.ndim(terms), 1)))
    certain = writes.over_must(terms, np.add, 0)
    uncertain = writes.over_may(greatest(terms, 0), np.add, 0)
    certain = greatest(exactly(operator.mul, certain, fewest), exactly(operator.mul, certain, most))
    return exactly(operator.add, certain, exactly(operator.mul, uncertain, most))


def summed(op: Call, writes: Writes, start: Range, *, stalls: bool = True) -> Range:
    """`start` plus all that arrives. A kernel that `stalls` may round to the dtype after each element."""
    x = writes.values
    if op.dtype.kind == "complex":
        stalls = False
    if op.dtype.is_float:
        return _float_sum(op, writes, start, stalls)
    hi = exactly(operator.add, start.hi, _greatest_sum(writes, x.hi))
    lo = exactly(operator.sub, start.lo, _greatest_sum(writes, -unbounded(x.lo)))
    symbolic: Symbolic | None = None
    if x.min >= 0 and not (isinstance(writes.total, int) and not x.symbolic and not start.symbolic):
        symbolic = start.min, symbolic_bounds(start)[1] + writes.total * symbolic_bounds(x)[1]
    return op.integers(lo, hi, symbolic)


def _float_sum(op: Call, writes: Writes, start: Range, stalls: bool) -> Range:
    dtype, x, count = op.dtype, writes.values, floats(writes.most)
    x_lo, x_hi, start_lo, start_hi = (
        pick(each.has_finite, end, _ZERO) for each in (x, start) for end in (each.lo, each.hi)
    )
    lo, hi = start_lo - _greatest_sum(writes, -x_lo), start_hi + _greatest_sum(writes, x_hi)
    whole = x.whole and start.whole
    counts_up = whole and x.is_nonnegative and start.is_nonnegative
    if stalls and counts_up and dtype.opmath is not dtype:
        lo, hi = _stalled(op, writes, start, lo, hi)
    if op.proving:
        rise = greatest(start_hi, _ZERO) + _greatest_sum(writes, greatest(x_hi, _ZERO))
        fall = greatest(-start_lo, _ZERO) + _greatest_sum(writes, greatest(-x_lo, _ZERO))
        # In any order, each addition errs by a share of the terms' magnitudes. The last is rounded below.
        exact = (count <= 1) | (whole & (greatest(rise, fall) <= dtype.exact_integers))
        share = pick(exact, _ZERO, 2 * dtype.eps * (count - 1))
        error = pick(exact, _ZERO, share * (rise + fall))
        floor, roof = _ends_that_rounding_keeps(writes, start_lo, start_hi, x_lo, x_hi)
        if counts_up:
            floor = greatest(floor, least(lo, float(dtype.exact_integers)))
        lo, hi = greatest(lo - error, floor, -INF), least(hi + error, roof, INF)
        # A partial sum can overflow where the whole sum would not.
        hi = pick((count > 1) & (rise * (1 + share) > dtype.max), INF, hi)
        lo = pick((count > 1) & (fall * (1 + share) > dtype.max), -INF, lo)
    spoiled = writes.over_must(~x.has_finite, np.logical_or, NO) & (writes.fewest > 0)
    finite = start.has_finite & ~spoiled
    pinf, ninf = writes.can_arrive(x.pinf), writes.can_arrive(x.ninf)
    invalid = (pinf & start.ninf) | (ninf & start.pinf) | (pinf & ninf & (count > 1))
    if anywhere(x.inf) or anywhere(start.inf):
        op.flag(Hazard.INVALID, invalid)
    nan = start.nan | writes.can_arrive(x.nan) | invalid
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
    writes: Writes, start_lo: Array, start_hi: Array, x_lo: Array, x_hi: Array
) -> tuple[Array, Array]:
    """A sum of terms of one sign is at least as large as each of them, however it is rounded."""
    present = writes.fewest > 0

    def floor(first: Array, terms: Array) -> Array:
        largest = pick(present, writes.over_must(terms, np.maximum, _ZERO), _ZERO)
        return pick(writes.can_arrive(terms < 0), -INF, pick(first >= 0, greatest(first, largest), first))

    return floor(start_lo, x_lo), -floor(-start_hi, -x_hi)


def _stalled(op: Call, writes: Writes, start: Range, lo: Array, hi: Array) -> tuple[Array, Array]:
    """Flag a 16-bit count that grows too large to count on, and give the bounds that it stops at."""
    x, limit = writes.values, op.dtype.exact_integers
    passes = (hi > limit) & (writes.most > 1) & (x.max > 0)
    symbolic = None
    if not isinstance(writes.total, int) and anywhere(passes):
        symbolic = int(max(start.max, 0)) + writes.total * int(x.max)
    # Never certain: which kernels keep a wider sum depends on the device and the layout.
    op.flag(Hazard.STALL, passes, reach=highest(hi), limit=limit, symbolic_reach=symbolic)
    if op.proving or not anywhere(passes):
        return lo, hi
    plateau = greatest(start.hi, limit * 2 ** np.ceil(np.log2(x.max)))
    return least(lo, plateau), least(hi, plateau)


def _candidates(writes: Writes, include_start: bool) -> Range:
    return union(writes.start, writes.incoming) if include_start else writes.incoming


def averaged(op: Call, writes: Writes, include_start: bool) -> Range:
    """The mean of what arrives, for the slots that something reaches. Integer means round down."""
    dtype, hull = op.dtype, _candidates(writes, include_start)
    adding = op.step(dtype)
    total = summed(adding, writes, writes.start if include_start else zeros(op), stalls=False)
    count = greatest(exactly(operator.add, writes.most, int(include_start)), 1)
    is_known = squeezed(writes.fewest == writes.most)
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


def extreme(writes: Writes, include_start: bool, *, upward: bool) -> Range:
    """The greatest or the least of what arrives, for the slots that something reaches."""
    x, dtype = writes.values, writes.values.dtype
    reached = writes.incoming
    if x.layout and writes.copies[0]:
        # An element that is certain to arrive is a bound on the extreme.
        allowed = Range.anything(dtype)
        if upward:
            floor = writes.over_must(x.bottom, np.maximum, -INF if dtype.is_float else dtype.min)
            allowed = allowed.but(lo=greatest(floor, dtype.min), ninf=allowed.ninf & (floor < dtype.min))
        else:
            roof = writes.over_must(x.top, np.minimum, INF if dtype.is_float else dtype.max)
            allowed = allowed.but(hi=least(roof, dtype.max), pinf=allowed.pinf & (roof > dtype.max))
        reached = intersection_or_nearest(reached, allowed)
    return (larger if upward else smaller)(writes.start, reached) if include_start else reached


def multiplied(op: Call, writes: Writes, include_start: bool) -> Range:
    """The product of what arrives, for the slots that something reaches."""
    dtype, x = op.dtype, writes.values
    if not x.is_finite or dtype.kind == "complex":
        return Range.anything(dtype)
    fewest, most = (float(count) for count in writes.copies)
    size = floats(x.magnitude)
    certain = writes.over_must(size, np.multiply, np.float64(1))
    hi = greatest(certain**fewest, certain**most)
    hi = hi * writes.over_may(greatest(size, 1.0), np.multiply, np.float64(1)) ** most
    # Partial products can be larger or smaller than the whole.
    peak = writes.over_all(greatest(size, 1.0), np.multiply, np.float64(1)) ** most
    bottom = pick(x.lo > 0, floats(x.lo), _ZERO)
    certain = writes.over_must(bottom, np.multiply, np.float64(1))
    lo = least(certain**fewest, certain**most)
    lo = lo * writes.over_may(least(bottom, 1.0), np.multiply, np.float64(1)) ** most
    signed = writes.can_arrive(x.lo < 0)
    start = writes.start if include_start else Range.exactly(dtype, 1)
    if not dtype.is_float:
        # Floats hold these products exactly up to 2**53, and anything near that may wrap as well.
        hi = pick(peak < 2.0**53, hi, 2.0**70)
        factor = Range(PYTHON_INT, pick(signed, -hi, pick(peak < 2.0**53, lo, _ZERO)), hi)
        return mul(op, start, factor)
    if op.proving:
        # Partial products start from the slot's own value, and lose all their digits when they underflow.
        growth = pick(peak > 1, (1 + 2 * dtype.eps) ** floats(writes.most), 1.0)
        limit = floats(start.magnitude) * peak * growth + pick(
            peak > 1, dtype.smallest * peak * growth, _ZERO
        )
        signed = signed | start.has_negative
        wild = start.has_nonfinite | (greatest(limit, peak * growth) > dtype.max)
        result = op.floats(pick(signed, -limit, _ZERO), limit, whole=x.whole and start.whole)
        return choose(wild, Range.anything(dtype), result)
    if x.is_constant and not anywhere(writes.fewest != writes.most):
        lo = hi = writes.over_must(x.lo, np.multiply, np.float64(1)) ** most
        signed = NO
    return mul(op, start, op.floats(pick(signed, -hi, lo), hi, whole=x.whole))


def reduced(op: Call, writes: Writes, reduce: str, include_start: bool = True) -> Range:
    """The result of a scatter with one of torch's named reductions."""
    if reduce in ("sum", "add"):
        if include_start:
            return summed(op, writes, writes.start)
        reached = summed(op, writes, zeros(op))
    elif reduce == "mean":
        reached = averaged(op, writes, include_start)
    elif reduce in ("prod", "multiply"):
        reached = multiplied(op, writes, include_start)
    else:
        reached = extreme(writes, include_start, upward=reduce in ("amax", "max"))
    return writes.or_untouched(reached)
