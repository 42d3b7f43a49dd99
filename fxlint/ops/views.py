"""Views and copies that change a tensor's shape or pick a regular part of it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy

from fxlint.domain.arrays import Array, excess_axes
from fxlint.domain.dtypes import INT64
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Shape, Size, is_static
from fxlint.ops.addressing import Addressing, check_index, looked_up, slice_by_slice
from fxlint.ops.call import AxisMap, Call
from fxlint.ops.positions import (
    Position,
    along,
    axis_of,
    fits,
    keep_axes,
    known,
    layout_of,
    placed,
    resized,
    taken,
)
from fxlint.ops.table import model, movement
from fxlint.ops.traits import Trait

Group = tuple[tuple[int, ...], tuple[int, ...]]
"""Axes of the old shape and axes of the new one that hold the same elements."""


def _with_copies(*names: str) -> list[str]:
    return [*names, *(f"{name}_copy" for name in names)]


@movement(
    *_with_copies("detach", "alias", "lift_fresh"),
    "clone",
    "lift",
    "contiguous",
    "_lazy_clone",
    "_to_sparse",
    Trait.VIEW,
)
def identity(op: Call, x: Range, *_: Any, **__: Any) -> Range:
    keep_axes(op, x)
    return x


@movement(
    *_with_copies("view", "_reshape_alias", "squeeze", "unsqueeze"),
    "_unsafe_view",
    "reshape",
    "_reshape_copy",
    Trait.VIEW,
)
def reshape(op: Call, x: Range, *_: Any, **__: Any) -> Range:
    op.map_axes(x, _regrouping(x.shape, op.shape)[1])
    return reshaped(x, op.shape) if x.layout else x


def reshaped(x: Range, shape: Shape) -> Range:
    """The same elements in another shape. Only the groups of axes that the bounds vary in are spelled out."""
    if not x.layout:
        return x.but(shape=shape)
    layout = layout_of(x)
    groups = [group for group in _regrouping(x.shape, shape)[0] if any(layout[axis] > 1 for axis in group[0])]
    spelled_out = [
        (old, new)
        for old, new in groups
        if fits(*(x.shape[a] for a in old)) and fits(*(shape[a] for a in new))
    ]
    excess = excess_axes(math.prod(x.shape[axis] for axis in old) for old, _ in spelled_out)
    kept = [group for at, group in enumerate(spelled_out, -len(spelled_out)) if at not in excess]
    kept_axes = {axis for old, _ in kept for axis in old}
    if lost := [axis for axis, length in enumerate(layout) if length > 1 and axis not in kept_axes]:
        x = x.merged(lost)

    def move(field: Any) -> Array:
        before, after = [1] * len(x.shape), [1] * len(shape)
        for old, new in kept:
            if any(field.shape[axis] > 1 for axis in old):
                for axis in old:
                    before[axis] = x.shape[axis]
                for axis in new:
                    after[axis] = shape[axis]
        return np.broadcast_to(field, before).reshape(after)

    return x.rearranged(move).but(shape=shape)


@lru_cache(maxsize=4096)
def _regrouping(old: Shape, new: Shape) -> tuple[tuple[Group, ...], AxisMap]:
    """Cut two shapes wherever the lengths before the cut, or those after it, have the same product."""
    old_axes, new_axes = ([axis for axis, length in enumerate(shape) if length != 1] for shape in (old, new))
    old_lengths, new_lengths = [old[axis] for axis in old_axes], [new[axis] for axis in new_axes]
    end = len(old_axes), len(new_axes)
    from_the_left = _equal_products(old_lengths, new_lengths)
    from_the_right = [
        (end[0] - i, end[1] - j) for i, j in _equal_products(old_lengths[::-1], new_lengths[::-1])
    ]
    cuts = [(0, 0)]
    for i, j in sorted({*from_the_left, *from_the_right}):
        if cuts[-1][0] < i < end[0] and cuts[-1][1] < j < end[1]:
            cuts.append((i, j))
    groups = tuple(
        (tuple(old_axes[i:next_i]), tuple(new_axes[j:next_j]))
        for (i, j), (next_i, next_j) in itertools.pairwise([*cuts, end])
    )
    targets = {axis: new_group for old_group, new_group in groups for axis in old_group}
    return groups, tuple(targets.get(axis, ()) for axis in range(len(old)))


def _equal_products(first: Sequence[Size], second: Sequence[Size]) -> list[tuple[int, int]]:
    def products(lengths: Sequence[Size]) -> list[Size]:
        running = list(itertools.accumulate(lengths, operator.mul))
        return running if is_static(tuple(lengths)) else [sympy.expand(each) for each in running]

    pairs = itertools.product(enumerate(products(first), 1), enumerate(products(second), 1))
    return [(i, j) for (i, a), (j, b) in pairs if a == b]


@movement(*_with_copies("expand"), Trait.VIEW, Trait.BROADCAST)
def expand(op: Call, x: Range, *_: Any, **__: Any) -> Range:
    offset = len(op.shape) - len(x.shape)
    op.map_axes(x, [() if length == 1 else (axis + offset,) for axis, length in enumerate(x.shape)])
    return x


@movement(*_with_copies("permute"), Trait.VIEW)
def permute(op: Call, x: Range, dims: Sequence[int]) -> Range:
    order = [axis_of(dim, x.shape) for dim in dims]
    targets = [order.index(axis) for axis in range(len(order))]
    op.map_axes(x, [(target,) for target in targets])
    return placed(x, targets, op.shape) if x.layout else x


@movement(*_with_copies("transpose", "t"), Trait.VIEW)
def transpose(op: Call, x: Range, first: int = 0, second: int = -1) -> Range:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(op, x, order)


def _map_without(op: Call, x: Range, axis: int) -> None:
    op.map_axes(x, [() if each == axis else (each - (each > axis),) for each in range(len(x.shape))])


def _picked(x: Range, axis: int, index: Position) -> Range:
    if not x.layout:
        return x
    position = index if isinstance(index, Range) else Range.exactly(INT64, index)
    return looked_up(x, slice_by_slice(x, axis, position, ()))


@movement(*_with_copies("select"), Trait.SLICE)
def select(op: Call, x: Range, dim: int, index: Position) -> Range:
    axis = axis_of(dim, x.shape)
    _map_without(op, x, axis)
    if isinstance(index, Range):
        check_index(op, index, x.shape[axis], 2, negative_ok=True)
    return _picked(x, axis, index)


@movement(*_with_copies("unbind"), Trait.SPLIT)
def unbind(op: Call, x: Range, dim: int = 0) -> list[Range]:
    axis = axis_of(dim, x.shape)
    _map_without(op, x, axis)
    return [_picked(x, axis, index) for index in range(len(op.results))]


def sliced(op: Call, x: Range, axis: int, start: int | None, length: Size, step: int | None = 1) -> Range:
    """`length` elements of an axis from `start` on. None stands for a number that is not known."""
    if not x.layout or layout_of(x)[axis] == 1 or length == 0:
        return (x.merged([axis]) if length == 0 else x).but(shape=resized(x.shape, axis, length))
    if start is None or step is None:
        return x.merged([axis]).but(shape=resized(x.shape, axis, length))
    first = slice(start, None).indices(x.shape[axis])[0]
    available = len(range(first, x.shape[axis], step))
    if isinstance(length, int) and length <= available:
        return taken(x, axis, length, lambda positions: first + step * positions)
    longest = min(op.span(length)[1], available)
    if longest:
        x = taken(x, axis, longest, lambda positions: first + step * positions)
    return x.merged([axis]).but(shape=resized(x.shape, axis, length))


def _map_part(op: Call, x: Range, axis: int, lengths: Sequence[Size]) -> None:
    picks_one = all(length == 1 for length in lengths)
    op.map_axes(x, [() if each == axis and picks_one else (each,) for each in range(len(x.shape))])


@movement(*_with_copies("slice"), "narrow_copy", Trait.SLICE)
def slice_(
    op: Call, x: Range, dim: int = 0, start: Position | None = None, _: Any = None, step: Position = 1
) -> Range:
    axis = axis_of(dim, x.shape)
    _map_part(op, x, axis, [op.shape[axis]])
    if not x.layout:
        return x
    return sliced(op, x, axis, 0 if start is None else known(start), op.shape[axis], known(step))


@movement(*_with_copies("split", "split_with_sizes"), "unsafe_split", "unsafe_split_with_sizes", Trait.SPLIT)
def split(op: Call, x: Range, _: Any, dim: int = 0) -> list[Range]:
    axis = axis_of(dim, x.shape)
    lengths = [result.shape[axis] for result in op.results if result]
    _map_part(op, x, axis, lengths)
    if not x.layout:
        return [x] * len(lengths)
    starts = itertools.accumulate(lengths[:-1], initial=0)
    return [
        sliced(op, x, axis, start if isinstance(start, int) else None, length)
        for start, length in zip(starts, lengths, strict=True)
    ]


@movement(*_with_copies("diagonal"))
def diagonal(op: Call, x: Range, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Range:
    starts = {axis_of(dim1, x.shape): max(-offset, 0), axis_of(dim2, x.shape): max(offset, 0)}
    others = [axis for axis in range(len(x.shape)) if axis not in starts]
    op.map_axes(x, [(len(others) if axis in starts else others.index(axis),) for axis in range(len(x.shape))])
    if not x.layout:
        return x
    steps = (
        Range.exactly(INT64, np.arange(op.shape[-1]))
        if fits(op.shape[-1])
        else op.positions(op.shape[-1], INT64)
    )
    sources = [
        Range(INT64, steps.lo + starts[axis], steps.hi + starts[axis])
        if axis in starts
        else others.index(axis)
        for axis in range(len(x.shape))
    ]
    return looked_up(x, Addressing(op.shape, tuple(sources)))


@movement(*_with_copies("unfold"))
def unfold(op: Call, x: Range, dim: int, _: Any, step: int) -> Range:
    axis, rank = axis_of(dim, x.shape), len(x.shape)
    op.map_axes(x, [(each, rank) if each == axis else (each,) for each in range(rank)])
    if not x.layout:
        return x
    windows, size = op.shape[axis], op.shape[-1]
    index = op.positions(x.shape[axis], INT64)
    if fits(windows, size):
        index = Range.exactly(INT64, along(np.arange(windows) * step, axis, rank + 1) + np.arange(size))
    return looked_up(x, Addressing(op.shape, tuple(index if each == axis else each for each in range(rank))))


@model(*_with_copies("as_strided"), Trait.UNDETERMINED, Trait.PARTIAL, complex=True, saturates=True)
def as_strided(op: Call, x: Range, *_: Any, **__: Any) -> Range:
    """Strides are not tracked, and they may lead to parts of the storage that lie outside `x`."""
    op.map_axes(x, [None] * len(x.shape))
    return Range.anything(op.dtype) if op.proving else x.merged()


@model("view.dtype", "view_copy.dtype", complex=True, saturates=True)
def reinterpret(op: Call, x: Range, _: Any) -> Range:
    if x.dtype is op.dtype:
        return identity(op, x)
    op.map_axes(x, [None] * len(x.shape))
    return Range.anything(op.dtype)
