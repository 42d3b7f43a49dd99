"""Reading elements through an index or a mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain.arrays import anywhere, highest, lowest, varies, with_rank
from fxlint.domain.ranges import Range, union
from fxlint.ops.addressing import (
    Addressing,
    advanced,
    check_index,
    element_by_element,
    ends_on_axis,
    lone_mask,
    looked_up,
    slice_by_slice,
    true_positions,
)
from fxlint.ops.call import Call
from fxlint.ops.positions import Position, along, axis_of, keep_axes, known, layout_of, merged_where, placed
from fxlint.ops.table import model, movement
from fxlint.ops.traits import Trait
from fxlint.ops.views import reshaped

_TELLING_VALUES = (0.0, 1.0, math.inf, -math.inf)


def _gathered(op: Call, table: Range, addressing: Addressing) -> Range:
    spanned = tuple(axis for axis in addressing.spanned_axes if addressing.shape[axis] != 1)
    axis_map = [spanned if isinstance(source, Range) else (source,) for source in addressing.sources]
    op.map_axes(table, axis_map[: len(table.shape)])
    if not table.layout:
        return table
    result = looked_up(table, addressing)
    _propose_entries(op, table, addressing, result)
    return result


def _propose_entries(op: Call, table: Range, addressing: Addressing, result: Range) -> None:
    """Name the entries that an unknown index can pick, and that merging has hidden."""
    layout, rank = layout_of(table), len(table.shape)
    windows = []
    for axis, source in enumerate(addressing.sources):
        if isinstance(source, Range) and layout[axis] > 1:
            lo, hi = ends_on_axis(source, layout[axis])
            positions = along(np.arange(layout[axis]), axis, rank)
            windows.append((positions >= lowest(lo)) & (positions <= highest(hi)))
    for value in _TELLING_VALUES if windows else ():
        holds = table.is_only(value)
        if not varies(holds) or anywhere(result.is_only(value)):
            continue
        holds = with_rank(math.prod(windows, start=holds), rank)
        if holds.any():
            unfillable = [
                source
                for axis, source in enumerate(addressing.sources)
                if isinstance(source, int) and not holds.all(axis).any()
            ]
            op.propose(value, "the table holds {value} at a position that the index can pick", unfillable)


@movement("gather", Trait.GATHER, Trait.INDEXED_BY_AXIS)
def gather(op: Call, x: Range, dim: int, index: Range, **_: Any) -> Range:
    keep_axes(op, index)
    return _gathered(op, x, element_by_element(op, x, dim, index))


@movement("index_select", Trait.GATHER, Trait.INDEXED_BY_AXIS)
def index_select(op: Call, x: Range, dim: int, index: Range) -> Range:
    axis = axis_of(dim, x.shape)
    check_index(op, index, x.shape[axis] if x.shape else 1, 2, negative_ok=False)
    op.map_axes(index, [(axis,) if x.shape else ()] * len(index.shape))
    return _gathered(op, x, slice_by_slice(x, dim, index, index.shape or (1,)))


@movement("embedding")
def embedding(op: Call, weight: Range, index: Range, padding_idx: Position = -1, *_: Any) -> Range:
    check_index(op, index, weight.shape[0], 1, negative_ok=False)
    keep_axes(op, index)
    padding = known(padding_idx)
    if padding is not None and padding >= 0 and anywhere(index.contains(padding)):
        op.propose(0, "the embedding of the padding index is all 0")
    return _gathered(op, weight, slice_by_slice(weight, 0, index, index.shape))


@movement("take")
def take(op: Call, x: Range, index: Range) -> Range:
    flat = reshaped(x, (math.prod(x.shape),))
    check_index(op, index, flat.shape[0], 1, negative_ok=True)
    result = _gathered(op, flat, Addressing(op.shape, (index,)))
    op.map_axes(x, op.axis_maps.pop(id(flat)) * len(x.shape))
    keep_axes(op, index)
    return result


@movement("index", "_unsafe_index", Trait.GATHER)
def index_(op: Call, x: Range, indices: Sequence[Range | None]) -> Range:
    if masked := lone_mask(indices):
        return _selected(op, x, *masked)
    addressing = advanced(op, x, indices, op.shape)
    spanned = addressing.spanned_axes
    for index in indices:
        if index is not None and index.dtype.kind == "int" and len(index.shape) <= len(spanned):
            op.map_axes(index, [(axis,) for axis in spanned[len(spanned) - len(index.shape) :]])
    return _gathered(op, x, addressing)


@movement("masked_select")
def masked_select(op: Call, x: Range, mask: Range) -> Range:
    rank = max(len(x.shape), len(mask.shape))
    first, second = ((1,) * (rank - len(each.shape)) + each.shape for each in (x, mask))
    shape = tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))
    result = _selected(op, x.but(shape=shape), 0, mask.but(shape=shape))
    op.axis_maps.clear()
    for each in (x, mask):
        op.map_axes(each, [(0,)] * len(each.shape))
    return result


def _selected(op: Call, x: Range, start: int, mask: Range) -> Range:
    """The elements where a mask holds. It covers the axes from `start` on, which become one."""
    rank, count = len(x.shape), len(mask.shape)
    covered = range(start, start + count)
    targets = [None if axis in covered else axis - (count - 1) * (axis >= start) for axis in range(rank)]
    op.map_axes(x, [(start if target is None else target,) for target in targets])
    op.map_axes(mask, [(start,)] * count)
    if not x.layout:
        return x
    coordinates = true_positions(mask)
    if coordinates and coordinates[0].shape[0] == op.shape[start]:
        return looked_up(x, advanced(op, x, [*[None] * start, mask], op.shape))
    return placed(merged_where(x, placed(mask, covered, x.shape).has_nonzero, covered), targets, op.shape)


@model("embedding_renorm")
def embedding_renorm(op: Call, weight: Range, index: Range, max_norm: float, _: float) -> Range:
    """Some rows are scaled by a factor from 0 to 1."""
    check_index(op, index, weight.shape[0], 1, negative_ok=True)
    keep_axes(op, weight)
    if max_norm < 0:
        return Range.anything(op.dtype)
    return union(weight, Range.exactly(op.dtype, 0)).but(nan=weight.has_nonfinite, whole=False)
