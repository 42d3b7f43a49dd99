"""Copies that reorder or repeat elements in a fixed pattern, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fxlint.domain.arrays import Array
from fxlint.domain.ranges import Range, union
from fxlint.domain.sizes import Size, Span
from fxlint.ops.accumulation import evenly, summed
from fxlint.ops.call import Call
from fxlint.ops.positions import (
    Position,
    axis_of,
    fits,
    keep_axes,
    known,
    layout_of,
    placed,
    resized,
    taken,
    zeros,
)
from fxlint.ops.table import model, movement
from fxlint.ops.traits import Trait
from fxlint.ops.views import reshaped

_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
_NEAREST = [
    f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)
]


@movement("flip")
def flip(op: Call, x: Range, dims: Sequence[int]) -> Range:
    keep_axes(op, x)
    return x.rearranged(lambda field: np.flip(field, tuple(dims)))


@movement("roll")
def roll(op: Call, x: Range, shifts: Sequence[Position], dims: Sequence[int] = ()) -> Range:
    if dims or len(x.shape) < 2:
        keep_axes(op, x)
    else:
        op.map_axes(x, [tuple(range(len(x.shape)))] * len(x.shape))
    if not x.layout:
        return x
    rolled = x if dims else reshaped(x, (math.prod(x.shape),))
    for shift, dim in zip(map(known, shifts), dims or [0], strict=True):
        if shift is None:
            rolled = rolled.merged([dim])
        else:
            rolled = rolled.rearranged(partial(np.roll, shift=shift, axis=dim))
    return reshaped(rolled, x.shape)


@movement("repeat", Trait.BROADCAST, Trait.VIEW)
def repeat(op: Call, x: Range, _: Any) -> Range:
    offset = len(op.shape) - len(x.shape)
    op.map_axes(x, [() if length == 1 else (axis + offset,) for axis, length in enumerate(x.shape)])
    for axis, length in enumerate(layout_of(x)):
        if length > 1:
            x = taken(x, axis, op.shape[axis + offset], partial(_wrapped, length=length))
    return x


def _wrapped(positions: Array, length: int) -> Array:
    return positions % length


def _shuffled(x: Range, split: Sequence[Size], order: Sequence[int], op: Call) -> Range:
    """Split the last three axes, put the parts in another order, and join them again."""
    if not x.layout:
        return x
    batch = len(x.shape) - 3
    parts = reshaped(x, (*x.shape[:batch], *split))
    targets = [*range(batch), *(batch + order.index(part) for part in range(len(order)))]
    return reshaped(placed(parts, targets, (*x.shape[:batch], *(split[part] for part in order))), op.shape)


@movement("pixel_shuffle")
def pixel_shuffle(op: Call, x: Range, factor: int) -> Range:
    channels, height, width = range(len(x.shape))[-3:]
    op.map_axes(x, [*((axis,) for axis in range(channels)), (channels, height, width), (height,), (width,)])
    return _shuffled(x, (op.shape[-3], factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2), op)


@movement("pixel_unshuffle")
def pixel_unshuffle(op: Call, x: Range, factor: int) -> Range:
    channels, height, width = range(len(x.shape))[-3:]
    op.map_axes(x, [*((axis,) for axis in range(height)), (channels, height), (channels, width)])
    return _shuffled(x, (x.shape[-3], op.shape[-2], factor, op.shape[-1], factor), (0, 2, 4, 1, 3), op)


@movement("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(op: Call, x: Range, groups: Position) -> Range:
    keep_axes(op, x)
    if (count := known(groups)) is None:
        return x.merged([1])
    return taken(x, 1, x.shape[1], lambda channels: channels.reshape(count, -1).T.ravel())


def _padding_sources(positions: Array, op: Call, before: int, length: int) -> Array:
    inner = positions - before
    if op.name.startswith("reflection"):
        inner = length - 1 - abs(length - 1 - abs(inner))
    return np.clip(inner, 0, length - 1)


@movement(*_PADS)
def pad_with_own_elements(op: Call, x: Range, pad: Sequence[Position]) -> Range:
    keep_axes(op, x)
    for axis, before in zip(reversed(range(len(x.shape))), map(known, pad[::2]), strict=False):
        if before is None:
            x = x.merged([axis])
        x = taken(
            x,
            axis,
            op.shape[axis],
            partial(_padding_sources, op=op, before=before or 0, length=x.shape[axis]),
        )
    return x


def _gathered_back(op: Call, grad: Range, copies: dict[int, Span]) -> Range:
    """The gradient of an op that made this many copies of each element, along each of some axes."""
    op.map_axes(grad, [None if axis in copies else (axis,) for axis in range(len(grad.shape))])
    total = math.prod(low for low, _ in copies.values()), math.prod(high for _, high in copies.values())
    writes = evenly(op, zeros(op), grad, copies, total)
    return summed(op, writes, writes.start, stalls=False)


@model(*(f"{name}_backward" for name in _PADS), complex=True)
def pad_backward(op: Call, grad: Range, _: Range, pad: Sequence[Position]) -> Range:
    copies = {}
    for pair in range(len(pad) // 2):
        axis = len(op.shape) - 1 - pair
        before, after = map(known, pad[2 * pair : 2 * pair + 2])
        if before is None or after is None:
            copies[axis] = 0, op.span(grad.shape[axis])[1]
        elif before or after:
            extra = max(before, 0), max(after, 0)
            most = 1 + (sum(map(bool, extra)) if op.name.startswith("reflection") else sum(extra))
            copies[axis] = int(min(before, after) >= 0), most
    return _gathered_back(op, grad, copies)


def _nearest_sources(op: Call, old: Size, new: Size, scale: Any) -> tuple[Array, Array] | None:
    """The first and the last element that each new one can be a copy of, as kernels find it in float32."""
    if isinstance(scale, Range) or not (fits(old) and fits(new)):
        return None
    ratio = 1 / scale if scale and scale > 0 else old / new
    if new in (old, 2 * old) and ratio != old / new:
        return None  # Some kernels take a shortcut here that ignores the scale.
    exact = (np.arange(new) + 0.5 * ("exact" in op.name)) * ratio
    slip = 0.0 if math.frexp(ratio)[0] == 0.5 or not op.proving else exact * 2.0**-20
    first, last = (np.minimum(end.astype(np.int64), old - 1) for end in (exact - slip, exact + slip))
    return first, last


def _scales_by_axis(op: Call, scales: Sequence[Any]) -> dict[int, Any]:
    return {axis: scales[axis - 2] if axis - 2 < len(scales) else None for axis in range(2, len(op.shape))}


@movement(*(f"{name}.default" for name in _NEAREST))
def upsample_nearest(op: Call, x: Range, _: Any, *scales: Any) -> Range:
    keep_axes(op, x)
    for axis, scale in _scales_by_axis(op, scales).items():
        length = op.shape[axis]
        sources = _nearest_sources(op, x.shape[axis], length, scale) if layout_of(x)[axis] > 1 else None
        if sources is None:
            x = x.merged([axis]).but(shape=resized(x.shape, axis, length))
        else:
            x = union(*(taken(x, axis, length, each.take) for each in sources))
    return x


@model(*(f"{name}_backward" for name in _NEAREST))
def upsample_nearest_backward(op: Call, grad: Range, _: Any, __: Any, *scales: Any) -> Range:
    copies = {}
    for axis, scale in _scales_by_axis(op, scales).items():
        old, new = op.shape[axis], grad.shape[axis]
        if sources := _nearest_sources(op, old, new, scale):
            first, last = sources
            sure = np.bincount(first[first == last], minlength=old)
            unsure = np.bincount(np.concatenate([first, last])[np.tile(first != last, 2)], minlength=old)
            copies[axis] = int(sure.min()), int((sure + unsure).max())
        else:
            ratios = [ratio for ratio in (1, 2, 4, 8) if new == ratio * old and scale in (None, ratio)]
            copies[axis] = (ratios[0], ratios[0]) if ratios else (0, op.span(new)[1])
    return _gathered_back(op, grad, copies)


@model("unfold_backward", complex=True)
def unfold_backward(op: Call, grad: Range, _: Any, dim: int, size: int, step: int) -> Range:
    axis, rank = axis_of(dim, op.shape), len(op.shape)
    op.map_axes(grad, [None if each in (axis, rank) else (each,) for each in range(len(grad.shape))])
    if 0 in grad.shape:
        return zeros(op)
    windows = placed(grad, [*range(rank), None], grad.shape[:rank])
    is_covered = bool(rank) and step <= size and (windows.shape[axis] - 1) * step + size == op.shape[axis]
    writes = evenly(op, zeros(op), windows, [axis], (int(is_covered), -(-size // step)))
    return summed(op, writes, writes.start, stalls=False)
