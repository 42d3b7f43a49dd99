"""Coarse results, for ops and gradients of which only the size matters."""

from __future__ import annotations

from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, Array, anywhere, floats, greatest, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.ops.call import Call


def output(op: Call, position: int) -> Call:
    """The call with which to build one of several results. Only the first is held to the relational bound."""
    result = op.results[position]
    if result is None:
        return op.step(quiet=True)
    return op.step(result.dtype) if any(op.results[:position]) else op


def silent_output(op: Call, position: int) -> Call:
    """The same for a result that is only saved for the backward pass, and whose hazards are no one's."""
    result = op.results[position]
    return op.step(result.dtype if result else None, quiet=True)


def with_rest_unknown(op: Call, *known: Range | None) -> list[Range | None]:
    """All results of a call: these first, and then anything."""
    rest = [Range.anything(result.dtype) if result else None for result in op.results[len(known) :]]
    return [*known[: len(op.results)], *rest]


def size_of(x: Range | None, default: float = 1.0) -> Any:
    """The greatest finite magnitude in a whole tensor, or the default for an absent one."""
    return np.float64(default) if x is None else floats(arrays.highest(x.magnitude))


def product(first: Array, *others: Array) -> Array:
    """A product of magnitudes in which 0 wins over one that has overflowed."""
    for other in others:
        first = floats(first) * floats(other)
        first = pick(first != first, np.float64(0), first)
    return first


def any_nonfinite(*sources: Range | None) -> bool:
    return any(source is not None and not source.is_finite for source in sources)


def within(
    op: Call,
    size: Array,
    *sources: Range | None,
    count: int = 1,
    peak: Array = 0.0,
    narrow_sums: bool = False,
    wild: Array = NO,
    signed: bool = True,
) -> Range:
    """Any value up to a magnitude, and also NaN and inf if a source holds one or where it is `wild`.

    `count` is the number of roundings on the way, and `peak` the largest value on the way. With
    `narrow_sums`, a 16-bit kernel may keep those values in 16 bits.
    """
    dtype, size = op.dtype, floats(size)
    wild = wild | any_nonfinite(*sources)
    inner = dtype if narrow_sums else dtype.opmath
    if not op.proving:
        op.spill(floats(peak) > inner.max)
    else:
        growth = 1 + (count + 8) * inner.eps + 4 * dtype.eps
        size = pick(size > 0, size * growth + (count + 8) * inner.smallest, size)
        if op.may_overflow or inner.is_narrow:
            reach = greatest(size, floats(peak) * growth)
            if anywhere(spills := reach > inner.max):
                op.flag(Hazard.OVERFLOW, spills, reach=np.max(reach), limit=inner.max)
                wild = wild | spills
        if anywhere(wild):
            # Dividing by an infinity, or comparing with NaN, can lead to any finite value too.
            size = pick(wild & (size > 0), dtype.max, size)
    return op.floats(-size if signed else 0.0, size, nan=wild, pinf=wild, ninf=wild & signed)


def keeps_axes(op: Call, x: Range, *kept: int) -> Range:
    """Declare that some axes of `x` stay in place and the others are mixed; give `x` merged along those."""
    rank = len(x.shape)
    mixed = [axis for axis in range(rank) if axis not in kept]
    op.map_axes(x, ((axis,) if axis in kept else None for axis in range(rank)))
    return x.merged(mixed)


def mixes_last(op: Call, x: Range, count: int) -> Range:
    """`keeps_axes` for all but the last few."""
    return keeps_axes(op, x, *range(len(x.shape) - count))


def per_channel(x: Range, trailing: int) -> Range:
    """A vector laid along the axis that has this many others after it."""
    if not x.layout:
        return x
    return x.rearranged(lambda bound: bound.reshape(-1, *(1,) * trailing)).but(
        shape=(*x.shape, *(1,) * trailing)
    )


def or_zero(x: Range) -> Range:
    if not x.dtype.is_float:
        return Range(x.dtype, arrays.least(x.lo, 0), greatest(x.hi, 0), shape=x.shape)
    return x.but(lo=arrays.least(x.lo, 0.0), hi=greatest(x.hi, 0.0), nonzero=False)
