"""Writing or accumulating elements through an index or a mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fxlint.domain.arrays import anywhere, highest
from fxlint.domain.ranges import Range, union
from fxlint.domain.sizes import Size
from fxlint.ops.accumulation import reduced, summed, weighted
from fxlint.ops.addressing import (
    Addressing,
    advanced,
    check_index,
    element_by_element,
    lone_mask,
    slice_by_slice,
    true_positions,
)
from fxlint.ops.arithmetic import add
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, convert, fill_value
from fxlint.ops.logic import where
from fxlint.ops.positions import Position, axis_of, keep_axes, known, placed, zeros
from fxlint.ops.table import model
from fxlint.ops.traits import Trait
from fxlint.ops.views import reshaped, sliced
from fxlint.ops.writes import Writes

_OUTCOMES = {
    "sum": "sum", "add": "sum", "mean": "mean", "prod": "product", "multiply": "product",
    "amax": "maximum", "amin": "minimum",
}  # fmt: skip


def scattered(
    op: Call,
    start: Range,
    addressing: Addressing,
    values: Range,
    index: Range | None,
    reduce: str | None = None,
    include_start: bool = True,
) -> Range:
    """`values` combined into `start` by a named reduction, or written over it."""
    if 0 in addressing.shape:
        return start
    writes = Writes(op, start, addressing, values)
    result = reduced(op, writes, reduce, include_start) if reduce else writes.or_untouched(writes.incoming)
    if not start.shape:
        return result
    axes = addressing.indexed_axes
    if start.value is not None and anywhere(writes.fewest == 0) and result.value is None:
        text = _why_untouched(op, writes, axes, reduce, index)
        op.propose(start.value, text, unfillable=axes, segments_of=index)
    if not reduce and values.value is not None and not anywhere(result.is_only(values.value)):
        op.propose(values.value, "this writes {value} wherever the index points", unfillable=axes)
    return result


def _why_untouched(
    op: Call, writes: Writes, axes: tuple[int, ...], reduce: str | None, index: Range | None
) -> str:
    if reduce is None:
        return "this stays {value} wherever the index does not point"
    start, total = writes.start, writes.total
    slots = math.prod(start.shape[axis] for axis in axes)
    number = f"{slots} " if _has_a_name(slots) else ""
    places = number + ("rows" if axes == (0,) else "slots")
    if index is None:
        reason = f"nothing makes the values reach all {number}bins"
    elif index.is_constant:
        reason = f"the index leaves out some of the {places}"
    elif _has_a_name(total) and op.is_at_most(total + 1, slots):
        reason = f"{total} {'index' if total == 1 else 'indices'} cannot reach all {places}"
    else:
        reason = f"nothing makes the index reach all {places}"
    if _OUTCOMES[reduce] == "sum" and writes.values.value == 1 and start.value == 0:
        most = highest(writes.most) if isinstance(total, int) else total
        return (
            f"a count in [0, {most}]: {reason}" if _has_a_name(most) else f"a count that can be 0: {reason}"
        )
    return f"a {_OUTCOMES[reduce]} that stays {{value}} where nothing arrives: {reason}"


def _has_a_name(size: Size) -> bool:
    """Whether a reader knows the size. Those that depend on the data are only numbered."""
    return "#" not in str(size)


def _map_axes(op: Call, start: Range, addressing: Addressing, *arriving: Operand) -> None:
    """Declare the axes of the table, and of arguments that broadcast to the scattered elements."""
    rank = len(addressing.shape)
    targets = {source: (axis,) for axis, source in enumerate(addressing.sources) if isinstance(source, int)}
    for each in arriving:
        if isinstance(each, Range):
            op.map_axes(each, [targets.get(axis) for axis in range(rank - len(each.shape), rank)])
    keep_axes(op, start)


@model("scatter.src", "scatter.value", Trait.SCATTER, Trait.INDEXED_BY_AXIS, complex=True, saturates=True)
def scatter(op: Call, x: Range, dim: int, index: Range, src: Operand) -> Range:
    return scatter_reduce(op, x, dim, index, src, None)


@model("scatter_add", Trait.SCATTER, Trait.INDEXED_BY_AXIS, Trait.LINEAR, complex=True)
def scatter_add(op: Call, x: Range, dim: int, index: Range, src: Range) -> Range:
    return scatter_reduce(op, x, dim, index, src, "sum")


@model("scatter_reduce", "scatter.reduce", "scatter.value_reduce", Trait.SCATTER, Trait.INDEXED_BY_AXIS)
def scatter_reduce(
    op: Call, x: Range, dim: int, index: Range, src: Operand, reduce: str | None, *, include_self: bool = True
) -> Range:
    if 0 in index.shape:
        keep_axes(op, x)
        return x
    addressing = element_by_element(op, x, dim, index)
    _map_axes(op, x, addressing, index, src)
    values = fill_value(op, src, operand=3)
    # Only the corner of `src` that the index covers is used.
    for axis, length in enumerate(addressing.shape if values.layout else ()):
        values = sliced(op, values, axis, 0, length)
    return scattered(op, x, addressing, values, index, reduce, include_self)


def _by_slices(
    op: Call, x: Range, dim: int, index: Range, source: Operand, negative_ok: bool = False
) -> Addressing:
    check_index(op, index, x.shape[axis_of(dim, x.shape)] if x.shape else 1, 2, negative_ok=negative_ok)
    addressing = slice_by_slice(x, dim, index, index.shape or (1,))
    op.map_axes(index, [None] * len(index.shape))
    _map_axes(op, x, addressing, source)
    return addressing


@model("index_add", Trait.SCATTER, Trait.INDEXED_BY_AXIS, Trait.LINEAR, complex=True)
def index_add(op: Call, x: Range, dim: int, index: Range, source: Range, *, alpha: Operand = 1) -> Range:
    addressing = _by_slices(op, x, dim, index, source)
    if isinstance(alpha, Range) or alpha != 1:
        source = weighted(op, source, alpha)
    return scattered(op, x, addressing, source, index, "sum")


@model("index_reduce", Trait.SCATTER, Trait.INDEXED_BY_AXIS)
def index_reduce(
    op: Call, x: Range, dim: int, index: Range, source: Range, reduce: str, *, include_self: bool = True
) -> Range:
    return scattered(op, x, _by_slices(op, x, dim, index, source), source, index, reduce, include_self)


@model("index_copy", Trait.SCATTER, Trait.INDEXED_BY_AXIS, complex=True, saturates=True)
def index_copy(op: Call, x: Range, dim: int, index: Range, source: Range) -> Range:
    return scattered(op, x, _by_slices(op, x, dim, index, source), source, index)


@model("index_fill", Trait.SCATTER, Trait.INDEXED_BY_AXIS, complex=True, saturates=True)
def index_fill(op: Call, x: Range, dim: int, index: Range, value: Operand) -> Range:
    addressing = _by_slices(op, x, dim, index, value, negative_ok=True)
    return scattered(op, x, addressing, fill_value(op, value, operand=3), index)


@model("index_put", "_index_put_impl", "_unsafe_index_put", Trait.SCATTER, complex=True, saturates=True)
def index_put(
    op: Call, x: Range, indices: Sequence[Range | None], values: Range, accumulate: bool = False, *_: Any
) -> Range:
    if masked := lone_mask(indices):
        start, mask = masked
        coordinates = true_positions(mask) if values.layout else None
        trailing = len(x.shape) - start - len(mask.shape)
        count = values.shape[-trailing - 1] if len(values.shape) > trailing else 1
        if not coordinates or count not in (1, coordinates[0].shape[0]):
            return _put_by_mask(op, x, start, mask, values, accumulate)
    addressing = advanced(op, x, indices)
    given = [index for index in indices if index is not None]
    for index in given:
        op.map_axes(index, [None] * len(index.shape))
    _map_axes(op, x, addressing, values)
    shape, new = addressing.shape, convert(op, values)
    targets = range(len(shape) - len(new.shape), len(shape))
    # The count of a mask is not known, or can differ from the recorded one.
    matching = [
        at if at >= 0 and shape[at] == length else None for at, length in zip(targets, new.shape, strict=True)
    ]
    new = new.merged() if addressing.optional else placed(new, matching, shape)
    return scattered(op, x, addressing, new, given[0], "sum" if accumulate else None)


def _put_by_mask(op: Call, x: Range, start: int, mask: Range, values: Range, accumulate: bool) -> Range:
    """Each element where the mask holds is written once, with a value from any row of `values`."""
    rank, count = len(x.shape), len(mask.shape)
    elements = [*range(start), None, *range(start + count, rank)]
    targets = ([None] * len(values.shape) + elements)[len(elements) :] if values.shape else []
    keep_axes(op, x)
    keep_axes(op, mask, start)
    covered = tuple(range(start, start + count))
    op.map_axes(values, [covered if target is None else (target,) for target in targets])
    new = placed(convert(op, values), targets, x.shape)
    return where(op, placed(mask, covered, x.shape), add(op, x, new) if accumulate else new, x)


@model("put", Trait.PARTIAL, complex=True, saturates=True)
def put(op: Call, x: Range, index: Range, source: Range, accumulate: bool = False) -> Range:
    flat, count = reshaped(x, (math.prod(x.shape),)), (math.prod(index.shape),)
    check_index(op, index, flat.shape[0], 1, negative_ok=True)
    keep_axes(op, x)
    addressing = Addressing(count, (reshaped(index, count),))
    flat_op = op if len(x.shape) == 1 else op.step(op.dtype)
    result = scattered(
        flat_op, flat, addressing, reshaped(source, count), index, "sum" if accumulate else None
    )
    return reshaped(result.but(shape=flat.shape), x.shape)


@model("embedding_dense_backward")
def embedding_backward(
    op: Call, grad: Range, index: Range, _: Any, padding_idx: Position, scale_grad_by_freq: bool
) -> Range:
    start = zeros(op)
    if 0 in index.shape:
        return start
    addressing = slice_by_slice(start, 0, index, index.shape)
    _map_axes(op, start, addressing, grad)
    if scale_grad_by_freq:
        grad = union(grad, start).but(whole=False)
    elif known(padding_idx) != -1:
        grad = union(grad, start)
    return summed(op, Writes(op, start, addressing, grad), start)
