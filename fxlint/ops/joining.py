"""Joining tensors, padding them, and writing one into a regular part of another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain.arrays import highest, lowest
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Size
from fxlint.ops.addressing import ends_on_axis
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert, fill_value
from fxlint.ops.logic import where
from fxlint.ops.positions import (
    Position,
    along,
    axis_of,
    either,
    fits,
    joined,
    keep_axes,
    known,
    overlaid,
    placed,
    propose_if_lost,
    resized,
    size_of,
    taken,
    zeros,
)
from fxlint.ops.table import model
from fxlint.ops.traits import Trait
from fxlint.ops.views import sliced


def _end_to_end(op: Call, pieces: Sequence[Range], axis: int) -> Range:
    result = joined(op, pieces, axis)
    if not isinstance(op.shape[axis], int):
        result = result.merged([axis])
    for piece in pieces:
        if piece.shape[axis] != 0:
            propose_if_lost(op, result, piece, "one of the joined parts is all {value}", [axis])
    return result


@model("cat", Trait.JOIN, complex=True, saturates=True)
def cat(op: Call, tensors: Sequence[Range], dim: int = 0) -> Range:
    # An empty 1-D tensor may be joined to one of any rank.
    present = [x for x in tensors if x.shape != (0,)] or tensors
    for x in present:
        keep_axes(op, x)
    return _end_to_end(op, [convert(op, x) for x in present], axis_of(dim, op.shape))


@model("stack", Trait.JOIN, complex=True, saturates=True)
def stack(op: Call, tensors: Sequence[Range], dim: int = 0) -> Range:
    axis = axis_of(dim, op.shape)
    return _end_to_end(op, [_with_new_axis(op, x, axis) for x in tensors], axis)


def _with_new_axis(op: Call, x: Range, axis: int) -> Range:
    targets = [each + (each >= axis) for each in range(len(x.shape))]
    op.map_axes(x, [(target,) for target in targets])
    return placed(convert(op, x), targets, resized(op.shape, axis, 1))


@model("constant_pad_nd", Trait.LINEAR, complex=True, saturates=True)
def constant_pad(op: Call, x: Range, pad: Sequence[Position], value: Operand = 0) -> Range:
    keep_axes(op, x)
    fill = fill_value(op, value, operand=2)
    padded_axes, by_position = [], True
    result = x
    for pair in range(len(pad) // 2):
        axis = len(x.shape) - 1 - pair
        amounts = pad[2 * pair : 2 * pair + 2]
        before, after = map(known, amounts)
        shape = resized(result.shape, axis, op.shape[axis])
        grows = any(as_range(amount).max > 0 for amount in amounts)
        # A traced amount can be pinned to a special value while the result's length stays symbolic.
        if before is None or after is None or x.shape[axis] + before + after != op.shape[axis]:
            result = result.merged([axis])
            result = (either(op, result, fill) if grows else result).but(shape=shape)
        else:
            result = _padded(op, result, axis, before, after, fill)
        if grows:
            padded_axes.append(axis)
            by_position = by_position and len(result.layout) >= len(shape) - axis
            by_position = by_position and result.layout[axis - len(shape)] > 1
    if not by_position and fill.value is not None and result.value is None:
        op.propose(fill.value, "the padding is {value}", padded_axes)
    return result


def _padded(op: Call, x: Range, axis: int, before: int, after: int, fill: Range) -> Range:
    kept = x.shape[axis] + min(before, 0) + min(after, 0)
    if isinstance(kept, int) and kept <= 0:
        return fill.but(shape=resized(x.shape, axis, op.shape[axis]))
    first, last = (fill.but(shape=resized(x.shape, axis, max(amount, 0))) for amount in (before, after))
    return joined(op, [first, sliced(op, x, axis, max(-before, 0), kept), last], axis)


def _somewhere_along(op: Call, base: Range, new: Range, axis: int) -> Range:
    """`new` written to a part of an axis that bounds cannot tell from the rest."""
    result = either(op, base, new.merged([axis]))
    propose_if_lost(op, result, base, "the part that is not written here stays {value}", [axis])
    propose_if_lost(op, result, new, "this writes {value} to a part of the tensor", [axis])
    return result


def _written_to_slice(
    op: Call, base: Range, new: Range, axis: int, start: Size | None, step: int | None
) -> Range:
    length, count = op.shape[axis], new.shape[axis]
    if count == length:
        return new
    if count == 0:
        return base
    if not (fits(length) and isinstance(count, int) and isinstance(start, int) and step):
        return _somewhere_along(op, base, new, axis)
    first = slice(start, None).indices(length)[0]
    region = np.zeros(length, bool)
    region[first : first + count * step : step] = True
    spread = taken(new, axis, length, lambda positions: np.clip((positions - first) // step, 0, count - 1))
    return overlaid(op, base, spread, along(region, axis, len(op.shape)))


@model("slice_scatter", Trait.PARTIAL, complex=True, saturates=True)
def slice_scatter(
    op: Call,
    base: Range,
    new: Range,
    dim: int = 0,
    start: Position | None = None,
    _: Any = None,
    step: Position = 1,
) -> Range:
    keep_axes(op, base)
    keep_axes(op, new)
    first = 0 if start is None else size_of(start)
    return _written_to_slice(op, base, convert(op, new), axis_of(dim, op.shape), first, known(step))


@model("select_scatter", Trait.PARTIAL, complex=True, saturates=True)
def select_scatter(op: Call, base: Range, new: Range, dim: int, index: Position) -> Range:
    keep_axes(op, base)
    axis = axis_of(dim, op.shape)
    new, length = _with_new_axis(op, new, axis), op.shape[axis]
    if known(index) is not None or length == 1 or not fits(length):
        return _written_to_slice(op, base, new, axis, known(index), 1)
    lo, hi = ends_on_axis(as_range(index), length)
    positions = along(np.arange(length), axis, len(op.shape))
    region = (positions >= lowest(lo)) & (positions <= highest(hi))
    return overlaid(op, base, _somewhere_along(op, base, new, axis), region)


@model("slice_backward", complex=True, saturates=True)
def slice_backward(op: Call, grad: Range, _: Any, *part: Any) -> Range:
    return slice_scatter(op, zeros(op), grad, *part)


@model("select_backward", complex=True, saturates=True)
def select_backward(op: Call, grad: Range, _: Any, dim: int, index: Position) -> Range:
    return select_scatter(op, zeros(op), grad, dim, index)


@model("fxlint::overwrite_part", Trait.PARTIAL, Trait.UNDETERMINED, complex=True, saturates=True)
def overwrite_part(op: Call, base: Range, new: Range) -> Range:
    """Some unknown part of `base` replaced by elements of `new`."""
    keep_axes(op, base)
    op.map_axes(new, [None] * len(new.shape))
    return base if 0 in new.shape else either(op, base, convert(op, new).merged())


@model("as_strided_scatter", Trait.PARTIAL, Trait.UNDETERMINED, complex=True, saturates=True)
def as_strided_scatter(op: Call, base: Range, new: Range, *_: Any) -> Range:
    return overwrite_part(op, base, new)


@model("masked_scatter", Trait.PARTIAL, complex=True, saturates=True)
def masked_scatter(op: Call, base: Range, mask: Range, new: Range) -> Range:
    for each in (base, mask):
        keep_axes(op, each, len(op.shape) - len(each.shape))
    op.map_axes(new, [None] * len(new.shape))
    if mask.is_constant and new.layout and fits(*op.shape) and fits(*new.shape):
        used = np.broadcast_to(mask.has_nonzero, op.shape).cumsum().reshape(op.shape)
        order, lengths = np.clip(used - 1, 0, np.prod(new.shape) - 1), new.shape
        return where(
            op, mask, new.rearranged(lambda field: np.broadcast_to(field, lengths).flat[order]), base
        )
    return where(op, mask, new.merged(), base)


@model("masked_scatter_backward", Trait.PARTIAL, complex=True, saturates=True)
def masked_scatter_backward(op: Call, grad: Range, *_: Any) -> Range:
    op.map_axes(grad, [None] * len(grad.shape))
    return either(op, grad.merged(), zeros(op))
