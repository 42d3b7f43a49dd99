"""Which element of a table each element of a gather or a scatter refers to."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxlint.domain.arrays import NO, YES, Array, anywhere, clip, highest, integers, lowest, pick
from fxlint.domain.dtypes import INT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, aligned
from fxlint.domain.sizes import Shape, Size
from fxlint.ops.call import Call
from fxlint.ops.positions import axis_of, counting_along, fits, layout_of, placed, transformed


@dataclass(frozen=True)
class Addressing:
    shape: Shape
    """The shape of the elements that are read or written."""
    sources: tuple[Range | int, ...]
    """For each axis of the table: an index that broadcasts to `shape`, or the axis of `shape` it follows."""
    optional: bool = False
    """Whether `shape` only bounds the number of elements, as it does for an unknown mask."""

    @property
    def indexed_axes(self) -> tuple[int, ...]:
        """The axes of the table that an index decides."""
        return tuple(axis for axis, source in enumerate(self.sources) if isinstance(source, Range))

    @property
    def spanned_axes(self) -> tuple[int, ...]:
        """The axes of the elements that follow no axis of the table."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.sources)


def element_by_element(op: Call, table: Range, dim: int, index: Range) -> Addressing:
    """The addressing of `gather` and `scatter`, whose index has an entry for each element."""
    axis, lengths = axis_of(dim, table.shape), table.shape or (1,)
    check_index(op, index, lengths[axis], 2, negative_ok=False)
    sources = tuple(index if each == axis else each for each in range(len(lengths)))
    return Addressing(index.shape or (1,), sources)


def slice_by_slice(table: Range, dim: int, index: Range, index_shape: Shape) -> Addressing:
    """The addressing of `index_select` and `index_add`, where the index takes the place of one axis."""
    axis, lengths = axis_of(dim, table.shape), table.shape or (1,)
    shape = (*lengths[:axis], *index_shape, *lengths[axis + 1 :])
    spread = placed(index, range(axis, axis + len(index.shape)), shape)
    return Addressing(shape, (*range(axis), spread, *range(axis + len(index_shape), len(shape))))


def is_mask(index: Range) -> bool:
    return index.dtype.name in ("bool", "uint8")


def lone_mask(indices: Sequence[Range | None]) -> tuple[int, Range] | None:
    """The first axis that it covers and the mask, if a mask is all that indexes a tensor."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and is_mask(given[0][1]) else None


def advanced(
    op: Call, table: Range, indices: Sequence[Range | None], result: Shape | None = None
) -> Addressing:
    """The addressing of `table[indices]`. `result` is its shape, where that is known."""
    by_axis: dict[int, Range] = {}
    axis, unknown_count = 0, None
    for index in indices:
        if index is None:
            axis += 1
        elif is_mask(index):
            coordinates = true_positions(index)
            if coordinates is None:
                unknown_count = math.prod(index.shape)
                coordinates = [op.positions(length, INT64).but(shape=(1,)) for length in index.shape]
            by_axis.update(enumerate(coordinates, axis))
            axis += len(index.shape)
        else:
            check_index(op, index, table.shape[axis], 1, negative_ok=True)
            by_axis[axis] = index
            axis += 1
    others = [axis for axis in range(len(table.shape)) if axis not in by_axis]
    # Indices that are not side by side move to the front.
    start = min(by_axis) if by_axis and max(by_axis) - min(by_axis) == len(by_axis) - 1 else 0
    rank = max((len(index.shape) for index in by_axis.values()), default=0)
    block: list[Size] = [1] * rank
    for index in by_axis.values():
        for position, length in enumerate(index.shape, rank - len(index.shape)):
            block[position] = length if block[position] == 1 else block[position]
    if unknown_count is not None and block[-1] == 1:
        block[-1] = unknown_count
    lengths = [table.shape[axis] for axis in others]
    shape = (*lengths[:start], *block, *lengths[start:]) if result is None else result
    sources: dict[int, Range | int] = {axis: at + rank * (at >= start) for at, axis in enumerate(others)}
    for axis, index in by_axis.items():
        targets = range(start + rank - len(index.shape), start + rank)
        # A mask's count can differ from the recorded one when special values are tried in it.
        sources[axis] = placed(
            index,
            [at if shape[at] == length else None for at, length in zip(targets, index.shape, strict=True)],
            shape,
        )
    return Addressing(shape, tuple(sources[axis] for axis in sorted(sources)), unknown_count is not None)


def true_positions(mask: Range) -> list[Range] | None:
    """Where a mask is true, as one index for each of its axes; None unless that is known."""
    if not (mask.shape and fits(*mask.shape)) or anywhere(mask.has_zero & mask.has_nonzero):
        return None
    coordinates = np.nonzero(np.broadcast_to(mask.has_nonzero, mask.shape))
    return [Range.exactly(INT64, each).but(shape=each.shape) for each in coordinates]


def ends_on_axis(index: Range, length: int) -> tuple[Array, Array]:
    """The first and the last position that an index can mean. Any value off the axis would raise."""
    lo, hi = (integers(clip(end, -length, length - 1)) for end in (index.lo, index.hi))
    from_the_end = hi < 0
    return pick(lo < 0, pick(from_the_end, lo + length, 0), lo), pick(
        lo < 0, pick(from_the_end, hi + length, length - 1), hi
    )


def looked_up(table: Range, addressing: Addressing) -> Range:
    """The elements of a table at some addresses: exact wherever an index has only one value."""
    shape = addressing.shape
    if not table.layout:
        return table.but(shape=shape)
    lengths = layout_of(table)
    axes = [axis for axis, length in enumerate(lengths) if length > 1]
    sources = [addressing.sources[axis] for axis in axes]
    indices = aligned(*(each if isinstance(each, Range) else counting_along(shape, each) for each in sources))
    ends = {axis: ends_on_axis(index, lengths[axis]) for axis, index in zip(axes, indices, strict=True)}

    def look_up(field: Any, merge: Callable[..., Any]) -> Array:
        key = [0] * field.ndim
        for axis, (lo, hi) in ends.items():
            if field.shape[axis] == 1:
                continue
            if anywhere(unknown := lo != hi):
                # One more entry at the end of the axis stands for all that an unknown index can reach.
                window = np.arange(
                    lowest(pick(unknown, lo, lengths[axis])), highest(pick(unknown, hi, 0)) + 1
                )
                field = np.concatenate([field, merge(field.take(window, axis), axis, keepdims=True)], axis)
            key[axis] = pick(unknown, lengths[axis], lo)
        return field[tuple(key)]

    return transformed(table, look_up).but(shape=shape)


def check_index(op: Call, index: Range, length: Size, operand: int, *, negative_ok: bool) -> None:
    """Flag an index that can leave an axis of this length.

    A proof must hold for the shortest that the axis can be. Otherwise only passing the longest is
    evidence. The flag's limit is the last valid index on the side passed, in terms of sizes if need be.
    """
    if 0 in index.shape:
        return
    shortest, longest = op.span(length)
    first, last = -length if negative_ok else 0, length - 1
    assumed = shortest if op.proving else longest
    over = (index.hi >= assumed) & YES
    under = (index.lo < (-assumed if negative_ok else 0)) & YES
    certain = ((index.lo >= longest) | (index.hi < (-longest if negative_ok else 0))) & YES
    if index.symbolic:
        low, high = index.symbolic
        if op.is_at_most(high, last):
            over = NO
        elif op.is_at_most(length, high):
            over = (index.hi >= shortest) & YES
        if op.is_at_most(first, low):
            under = NO
        if op.is_at_most(length, low):
            certain = YES
    upward = anywhere(over)
    op.flag(
        Hazard.BAD_INDEX, over | under, certain, operand, raises=True,
        reach=index.max if upward else index.min, limit=last if upward else first,
        symbolic_reach=index.symbolic[upward] if index.symbolic else None,
    )  # fmt: skip
