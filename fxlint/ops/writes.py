"""Which elements of a scatter must write to each slot, and which may."""

from __future__ import annotations

import math
import operator
from functools import cached_property
from typing import Any

import numpy as np

from fxlint.domain.arrays import (
    MAX_POSITIONS,
    NO,
    YES,
    Array,
    anywhere,
    exactly,
    excess_axes,
    highest,
    least,
    lowest,
    pick,
    squeezed,
    with_rank,
)
from fxlint.domain.ranges import INF, Range, aligned, choose, union
from fxlint.domain.sizes import MAX_SIZE, Size
from fxlint.ops.addressing import Addressing, ends_on_axis
from fxlint.ops.call import Call
from fxlint.ops.positions import along, counting_along, fits, with_bounds_of


class Writes:
    """The elements of `values` on their way to the slots of `start`.

    Elements fall into cells, one for each position at which the bounds of the index or the values
    differ, and each cell stands for `copies` elements. A cell whose index has one value is certain to
    reach its slot. The others can reach every slot in the box that their indices span.
    """

    def __init__(self, op: Call, start: Range, addressing: Addressing, values: Range) -> None:
        self._op = op
        shape, slots = addressing.shape, start.shape or (1,)
        # An index that is shorter than the table along some axis reaches only the first slots there.
        followed = {
            axis: source
            for axis, source in enumerate(addressing.sources)
            if isinstance(source, int) and shape[source] == slots[axis]
        }
        indices = {
            axis: source if isinstance(source, Range) else counting_along(shape, source)
            for axis, source in enumerate(addressing.sources)
            if axis not in followed
        }
        parts = aligned(values.but(shape=shape), *(index.but(shape=shape) for index in indices.values()))
        # The slots are told apart along these axes.
        resolved = {axis: slots[axis] for axis in indices if fits(slots[axis])}
        if all(_can_be_anywhere(index, slots[axis]) for axis, index in zip(indices, parts[1:], strict=True)):
            resolved = {}
        cells = np.broadcast_shapes((1,) * len(shape), *(part.layout for part in parts))
        if math.prod([*resolved.values(), *(cells[source] for source in followed.values())]) > MAX_POSITIONS:
            parts = [part.merged(followed.values()) for part in parts]
            cells = np.broadcast_shapes((1,) * len(shape), *(part.layout for part in parts))
            resolved = {} if excess_axes(resolved.values()) else resolved

        self.values = parts[0]
        scattered = [axis for axis in range(len(shape)) if axis not in followed.values()]
        self.total: Size = math.prod(shape[axis] for axis in scattered)
        """How many elements there are for each line of slots."""
        self.copies = op.count(self.values, [axis for axis in scattered if cells[axis] == 1])
        self._cells = cells
        self._lines = tuple(cells[followed[axis]] if axis in followed else 1 for axis in range(len(slots)))
        self._slots = tuple(resolved.get(axis, length) for axis, length in enumerate(self._lines))
        ends = {
            axis: ends_on_axis(index, resolved[axis])
            for axis, index in zip(indices, parts[1:], strict=True)
            if axis in resolved
        }
        self._locate(followed, ends, can_be_certain=len(ends) == len(indices) and not addressing.optional)
        if start.layout and excess_axes(np.broadcast_shapes(start.layout, self._slots)):
            start = start.merged(axis for axis, length in enumerate(self._slots) if length == 1)
        self.start = start

    def _locate(
        self, followed: dict[int, int], ends: dict[int, tuple[Array, Array]], can_be_certain: bool
    ) -> None:
        cells, rank = self._cells, len(self._slots)
        self._is_certain = np.full(cells, can_be_certain)
        for lo, hi in ends.values():
            self._is_certain &= lo == hi
        self._line_of: list[Array] = [0] * rank
        for axis, source in followed.items():
            self._line_of[axis] = along(np.arange(cells[source]), source, len(cells))
        self._slot_of = [ends[axis][0] if axis in ends else self._line_of[axis] for axis in range(rank)]
        self._box: Array = YES
        for axis, (lo, hi) in ends.items():
            length = self._slots[axis]
            first, last = lowest(pick(self._is_certain, length, lo)), highest(pick(self._is_certain, 0, hi))
            positions = along(np.arange(length), axis, rank)
            self._box = self._box & squeezed((positions >= first) & (positions <= last))

    def over_must(self, field: Array, combine: np.ufunc, neutral: Any) -> Array:
        """Combine a bound or a flag over the cells that are certain to reach each slot."""
        return self._combined(self._is_certain, self._slot_of, self._slots, field, combine, neutral)

    def over_may(self, field: Array, combine: np.ufunc, neutral: Any) -> Array:
        """The same over the cells that may reach it or not."""
        lines = self._combined(~self._is_certain, self._line_of, self._lines, field, combine, neutral)
        return pick(self._box, lines, neutral)

    def over_all(self, field: Array, combine: np.ufunc, neutral: Any) -> Array:
        certain = self.over_must(field, combine, neutral)
        return combine(with_rank(certain, len(self._slots)), self.over_may(field, combine, neutral))

    def _combined(
        self,
        chosen: Any,
        places: list[Array],
        layout: tuple[int, ...],
        field: Array,
        combine: np.ufunc,
        neutral: Any,
    ) -> Array:
        if not chosen.any():
            return neutral
        if chosen.size == 1 and math.prod(layout) == 1:
            return squeezed(field)
        field = np.broadcast_to(with_rank(field, len(self._cells)), self._cells)[chosen]
        combined = np.full(layout, neutral, field.dtype)
        combine.at(combined, tuple(np.broadcast_to(place, self._cells)[chosen] for place in places), field)
        return squeezed(combined)

    @cached_property
    def fewest(self) -> Array:
        """How many elements certainly reach each slot."""
        return least(exactly(operator.mul, self.over_must(1, np.add, 0), self.copies[0]), MAX_SIZE)

    @cached_property
    def most(self) -> Array:
        return least(exactly(operator.mul, squeezed(self.over_all(1, np.add, 0)), self.copies[1]), MAX_SIZE)

    def can_arrive(self, flag: Array) -> Array:
        """For each slot, whether an element with this flag can reach it."""
        return squeezed(self.over_all(flag, np.logical_or, NO)) & (self.most > 0) if anywhere(flag) else NO

    @cached_property
    def incoming(self) -> Range:
        """The values that can reach each slot. It means nothing for a slot that none can reach."""
        x = self.values
        if not x.layout:
            return x.but(shape=self.start.shape)
        above, below = (INF, -INF) if x.dtype.is_float else (x.max, x.min)
        return x.but(
            lo=self.over_all(x.lo, np.minimum, above), hi=self.over_all(x.hi, np.maximum, below),
            nan=self.can_arrive(x.nan), pinf=self.can_arrive(x.pinf), ninf=self.can_arrive(x.ninf),
            shape=self.start.shape,
        )  # fmt: skip

    def or_untouched(self, reached: Range) -> Range:
        """What each slot holds, given what it holds if anything reaches it."""
        maybe = choose(self.fewest > 0, reached, union(self.start, reached))
        return with_bounds_of(self._op, choose(self.most > 0, maybe, self.start), self.start, reached)


def _can_be_anywhere(index: Range, length: Size) -> bool:
    if not isinstance(length, int):
        return True
    return length > 1 and not index.layout and ends_on_axis(index, length) == (0, length - 1)
