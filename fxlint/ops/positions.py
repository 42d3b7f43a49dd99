"""Moving and joining bounds that vary by position, without passing the cap on their number."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fxlint.domain.arrays import MAX_POSITIONS, Array, anywhere, excess_axes, varies, with_rank
from fxlint.domain.dtypes import INT64
from fxlint.domain.ranges import Range, aligned, choose, symbolic_bounds, union
from fxlint.domain.sizes import MAX_SIZE, Shape, Size
from fxlint.ops.call import Call
from fxlint.ops.casts import as_size

Position = Range | int
"""An argument that is a size or a position: a plain int, or a traced one."""

_MERGES: dict[str, Callable[..., Any]] = {
    "lo": np.min, "hi": np.max, "nan": np.any, "pinf": np.any, "ninf": np.any,
}  # fmt: skip


def axis_of(dim: int, shape: Shape) -> int:
    return dim % len(shape) if shape else 0


def resized(shape: Shape, axis: int, length: Size) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def known(position: Position) -> int | None:
    """An argument as a plain int, if it has only one value."""
    value = position.value if isinstance(position, Range) else position
    return None if value is None else int(value)


def size_of(position: Position) -> Size | None:
    """An argument as a plain int where it can be, else in terms of sizes, else None."""
    value = known(position)
    return as_size(position) if value is None else value


def fits(*lengths: Size) -> bool:
    """Whether bounds can vary along all of some axes at once."""
    return all(isinstance(length, int) for length in lengths) and math.prod(lengths) <= MAX_POSITIONS


def layout_of(x: Range) -> tuple[int, ...]:
    """For each axis, its length if the range varies along it, and otherwise 1."""
    return (1,) * (len(x.shape) - len(x.layout)) + x.layout


def along(values: Array, axis: int, rank: int) -> Array:
    """A 1-D array laid along one axis of a tensor."""
    return values.reshape((-1,) + (1,) * (rank - axis - 1))


def counting_along(shape: Shape, axis: int) -> Range:
    """Each element's own position on an axis."""
    length = shape[axis]
    if fits(length):
        return Range.exactly(INT64, along(np.arange(length), axis, len(shape))).but(shape=shape)
    return Range(INT64, 0, length - 1 if isinstance(length, int) else MAX_SIZE, shape=shape)


def zeros(op: Call, shape: Shape | None = None) -> Range:
    return Range(op.dtype, 0, 0, whole=True, shape=op.shape if shape is None else shape)


def keep_axes(op: Call, x: Range, offset: int = 0) -> None:
    """Declare that the axes of `x` stay in order, after `offset` new ones."""
    op.map_axes(x, [(axis + offset,) for axis in range(len(x.shape))])


def transformed(x: Range, change: Callable[[Any, Callable[..., Any]], Array]) -> Range:
    """Like `Range.rearranged`, but `change` also gets the numpy reduction that merges its array."""
    fields = {name: getattr(x, name) for name in _MERGES}
    rank = len(x.shape)
    return x.but(
        **{
            name: change(with_rank(field, rank), _MERGES[name])
            for name, field in fields.items()
            if varies(field)
        }
    )


def placed(x: Range, targets: Sequence[int | None], shape: Shape) -> Range:
    """Put each axis at a place in a new shape. An axis without a place is merged."""
    if not x.layout:
        return x.but(shape=shape)
    dropped = [axis for axis, target in enumerate(targets) if target is None]
    kept = sorted((target, axis) for axis, target in enumerate(targets) if target is not None)

    def move(field: Any) -> Array:
        lengths = [1] * len(shape)
        for target, axis in kept:
            lengths[target] = field.shape[axis]
        return field.transpose([axis for _, axis in kept] + dropped).reshape(lengths)

    return (x.merged(dropped) if dropped else x).rearranged(move).but(shape=shape)


def taken(x: Range, axis: int, length: Size, source: Callable[[Any], Array]) -> Range:
    """Rebuild an axis at a new length. `source` maps an array of new positions to the old ones."""
    shape = resized(x.shape, axis, length)
    if not x.layout or layout_of(x)[axis] == 1:
        return x.but(shape=shape)
    if not fits(length):
        return x.merged([axis]).but(shape=shape)
    if excess := excess_axes(resized(layout_of(x), axis, length)):
        return taken(x.merged(excess), axis, length, source)
    positions = source(np.arange(length))
    return x.rearranged(lambda field: field.take(positions, axis) if field.shape[axis] > 1 else field).but(
        shape=shape
    )


def merged_where(x: Range, chosen: Array, axes: Iterable[int]) -> Range:
    """Merge some axes over the chosen positions only. `chosen` may vary along no other axis."""
    merging = tuple(axes)
    if not (x.layout and varies(chosen)):
        return x.merged(merging)
    chosen = with_rank(chosen, len(x.shape))

    def merge_chosen(field: Any, merge: Callable[..., Any]) -> Array:
        wanted = chosen.any(tuple(axis for axis in merging if field.shape[axis] == 1), keepdims=True)
        # Any element that is neutral to the merge will do as a start.
        neutral = {np.min: np.max, np.max: np.min}.get(merge)
        start = {"initial": neutral(field)} if neutral else {}
        return merge(field, axis=merging, keepdims=True, where=wanted, **start)

    return transformed(x, merge_chosen)


def either(op: Call, first: Range, *others: Range) -> Range:
    """The union of ranges, with the symbolic bounds that the spans of the sizes allow."""
    return with_bounds_of(op, union(first, *others), first, *others)


def with_bounds_of(op: Call, result: Range, *parts: Range) -> Range:
    """Give symbolic bounds to a range whose elements all come from `parts`."""
    if result.symbolic or result.dtype.is_float or not any(part.symbolic for part in parts):
        return result
    lows, highs = zip(*map(symbolic_bounds, parts), strict=True)
    low = next((end for end in lows if all(op.is_at_most(end, other) for other in lows)), result.min)
    high = next((end for end in highs if all(op.is_at_most(other, end) for other in highs)), result.max)
    return result if isinstance(low, int) and isinstance(high, int) else result.but(symbolic=(low, high))


def overlaid(op: Call, base: Range, new: Range, region: Array) -> Range:
    """`new` in a known region, and `base` elsewhere."""
    mask, base, new = aligned(Range.exactly(INT64, region * 1), base, new)
    inside = choose(~mask.has_zero, new, union(base, new)) if not mask.is_constant else new
    return with_bounds_of(op, choose(mask.has_nonzero, inside, base), base, new).but(shape=base.shape)


def joined(op: Call, pieces: Sequence[Range], axis: int) -> Range:
    """Pieces of one rank, end to end along an axis; their union if bounds cannot vary along it."""
    length = sum(piece.shape[axis] for piece in pieces)
    shape = resized(pieces[0].shape, axis, length)
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    first = pieces[0]
    if len(pieces) == 1:
        return first.but(shape=shape)
    is_uniform = not any(piece.layout for piece in pieces) and all(
        getattr(piece, name) == getattr(first, name) for piece in pieces for name in _MERGES
    )
    if is_uniform and all(_claims(piece) == _claims(first) for piece in pieces):
        return first.but(shape=shape)
    if is_uniform or not fits(length):
        return either(op, *(piece.merged([axis]) for piece in pieces)).but(shape=shape)
    across = np.broadcast_shapes(*(resized(layout_of(piece), axis, 1) for piece in pieces))
    if excess := excess_axes(resized(across, axis, length)):
        pieces = [piece.merged(excess) for piece in pieces]
        if axis - len(shape) in excess:
            return either(op, *pieces).but(shape=shape)

    def end_to_end(name: str) -> Array:
        fields = [getattr(piece, name) for piece in pieces]
        if not any(map(varies, fields)) and all(field == fields[0] for field in fields):
            return fields[0]
        fields = [with_rank(field, len(shape)) for field in fields]
        lengths = np.broadcast_shapes(*(resized(field.shape, axis, 1) for field in fields))
        return np.concatenate(
            [
                np.broadcast_to(field, resized(lengths, axis, piece.shape[axis]))
                for field, piece in zip(fields, pieces, strict=True)
            ],
            axis,
        )

    result = Range(
        first.dtype, **{name: end_to_end(name) for name in _MERGES}, shape=shape,
        nonzero=not any(anywhere(piece.has_zero) for piece in pieces),
        whole=all(piece.whole for piece in pieces),
    )  # fmt: skip
    return with_bounds_of(op, result, *pieces)


def _claims(x: Range) -> tuple[Any, ...]:
    return x.nonzero, x.whole, x.symbolic


def propose_if_lost(op: Call, result: Range, part: Range, text: str, unfillable: Iterable[int]) -> None:
    """Name the one value of a part of the result, if the bounds could not keep it by position."""
    value = part.value
    if value is not None and not anywhere(result.is_only(value)):
        op.propose(value, text, unfillable)
