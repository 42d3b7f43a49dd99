"""Triangles and diagonals of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.positions import (
    Position,
    along,
    axis_of,
    either,
    fits,
    keep_axes,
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


def _distance_from_diagonal(op: Call, row_axis: int, column_axis: int) -> Any:
    rows, columns = (
        along(np.arange(op.shape[axis]), axis, len(op.shape)) for axis in (row_axis, column_axis)
    )
    return columns - rows


@model("tril", "triu", Trait.PARTIAL, complex=True, saturates=True)
def triangle(op: Call, x: Range, diagonal: Position = 0) -> Range:
    keep_axes(op, x)
    row_axis, column_axis = len(op.shape) - 2, len(op.shape) - 1
    rows, columns = op.shape[-2:]
    offset, is_lower = size_of(diagonal), op.name == "tril"
    if isinstance(offset, int) and fits(rows, columns):
        distance = _distance_from_diagonal(op, row_axis, column_axis)
        result = overlaid(op, zeros(op), x, distance <= offset if is_lower else distance >= offset)
    else:
        result = either(op, x, zeros(op))
    # The lower part ends at this diagonal, and the upper part starts at the next.
    edge = None if offset is None else offset - (not is_lower)

    def axes_where(in_every_row: tuple[Any, Any], in_every_column: tuple[Any, Any]) -> list[int]:
        tests = {column_axis: in_every_row, row_axis: in_every_column}
        return [axis for axis, (small, large) in tests.items() if op.is_at_most(small, large)]

    # One part cannot fill an axis if every line along it meets the other.
    lower_gaps = upper_gaps = [row_axis, column_axis]
    if edge is not None:
        upper_gaps = axes_where((0, edge), (columns - rows, edge))
        lower_gaps = axes_where((edge + 1, columns - rows), (edge + 1, 0))
    kept_gaps, zero_gaps = (lower_gaps, upper_gaps) if is_lower else (upper_gaps, lower_gaps)
    propose_if_lost(op, result, zeros(op), f"{op.name} gives 0 outside the triangle", zero_gaps)
    propose_if_lost(op, result, x, f"{op.name} keeps {{value}} inside the triangle", kept_gaps)
    return result


@model("diagonal_scatter", Trait.PARTIAL, complex=True, saturates=True)
def diagonal_scatter(
    op: Call, base: Range, new: Range, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Range:
    axes = row_axis, column_axis = axis_of(dim1, op.shape), axis_of(dim2, op.shape)
    others = [axis for axis in range(len(op.shape)) if axis not in axes]
    keep_axes(op, base)
    op.map_axes(new, [*((axis,) for axis in others), axes])
    count, rows = new.shape[-1], op.shape[row_axis]
    if count == 0:
        return base
    spread = placed(convert(op, new), [*others, row_axis], resized(op.shape, row_axis, count))
    if isinstance(count, int) and fits(rows, op.shape[column_axis]):
        spread = taken(spread, row_axis, rows, lambda row: np.clip(row + min(offset, 0), 0, count - 1))
        result = overlaid(op, base, spread, _distance_from_diagonal(op, *axes) == offset)
    else:
        result = either(op, base, spread.merged([row_axis]))
    propose_if_lost(op, result, base, "everything off the diagonal is {value}", axes)
    propose_if_lost(op, result, spread, "the diagonal is {value}", axes)
    return result


@model("diag_embed", complex=True, saturates=True)
def diag_embed(op: Call, x: Range, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Range:
    return diagonal_scatter(op, zeros(op), x, offset, dim1, dim2)


@model("diagonal_backward", complex=True, saturates=True)
def diagonal_backward(op: Call, grad: Range, _: Any, offset: int, dim1: int, dim2: int) -> Range:
    return diagonal_scatter(op, zeros(op), grad, offset, dim1, dim2)


@model("eye", complex=True)
def eye(op: Call, *_: Any, **__: Any) -> Range:
    count = min(op.shape) if fits(*op.shape) else op.shape[0]
    return diagonal_scatter(op, zeros(op), convert(op, 1).but(shape=(count,)))


@model("tril_indices", "triu_indices")
def triangle_indices(op: Call, rows: int, columns: int, offset: int = 0, **_: Any) -> Range:
    if fits(*op.shape) and fits(rows, columns):
        indices = np.tril_indices if op.name == "tril_indices" else np.triu_indices
        return Range.exactly(op.dtype, np.stack(indices(rows, offset, columns)))
    return op.integers(0, np.array([[rows - 1], [columns - 1]]))
