"""Searches, and ops whose result has a size that depends on the data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain.arrays import NO, YES, Array, anywhere, pick, with_rank
from fxlint.domain.dtypes import FLOAT32, INT64
from fxlint.domain.ranges import Range, overlap
from fxlint.domain.sizes import Size
from fxlint.ops.addressing import true_positions
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, common_dtype, promote
from fxlint.ops.positions import axis_of, either, fits, joined, keep_axes, placed
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


def _constant(x: Range) -> Any | None:
    """All elements of a constant that has no NaN and is small enough to spell out."""
    if fits(*x.shape) and x.is_constant and not anywhere(x.nan):
        return np.broadcast_to(with_rank(x.values, len(x.shape)), x.shape)
    return None


def _up_to(op: Call, fewest: int, most: Size) -> Range:
    symbolic = None if isinstance(most, int) else (fewest, most)
    return Range(op.dtype, fewest, max(op.span(most)[1], fewest), symbolic=symbolic)


def _coordinates(op: Call, x: Range) -> Range:
    """For each axis, as one column, the first and the last position at which `x` can be true."""
    possible, columns = with_rank(x.has_nonzero, len(x.shape)), []
    for axis, length in enumerate(x.shape):
        column = op.positions(length)
        if possible.shape[axis] > 1 and possible.any():
            found = np.nonzero(possible)[axis]
            column = Range(op.dtype, found.min(), found.max())
        columns.append(column.but(shape=(op.shape[0], 1)))
    return joined(op, columns, 1)


@model("nonzero", Trait.POSITIONS, complex=True, saturates=True)
def nonzero(op: Call, x: Range) -> Range:
    op.map_axes(x, [None] * len(x.shape))
    columns = true_positions(x)
    if columns and columns[0].shape[0] == op.shape[0]:
        return joined(op, [placed(column, [0], (op.shape[0], 1)) for column in columns], 1)
    return _coordinates(op, x)


@model("nonzero_static", complex=True, saturates=True)
def nonzero_static(op: Call, x: Range, *, fill_value: int = -1, **_: Any) -> Range:
    op.map_axes(x, [None] * len(x.shape))
    fill, rows = Range.exactly(op.dtype, fill_value), op.shape[0]
    columns = true_positions(x)
    if not (columns and isinstance(rows, int)):
        op.propose(fill_value, "the rows past the last true element are {value}")
        return either(op, _coordinates(op, x), fill)
    found = np.stack([np.broadcast_to(column.lo, column.shape) for column in columns], 1)[:rows]
    listed = Range.exactly(op.dtype, found).but(shape=found.shape)
    return joined(op, [listed, fill.but(shape=(rows - len(found), len(columns)))], 0)


def _distinct(op: Call, x: Range, dim: int | None, *, is_sorted: bool) -> list[Range]:
    """The distinct elements or slices, the group that each belongs to, and the size of each group."""
    axis = 0 if dim is None else axis_of(dim, x.shape)
    op.map_axes(x, [(0,) if dim is None else (each,) for each in range(len(x.shape))])
    groups = op.shape[axis] if op.shape else 1
    if is_sorted and dim is None and (constant := _constant(x)) is not None:
        values, inverse, counts = np.unique(constant, return_inverse=True, return_counts=True)
        if len(values) == groups:
            exact = [
                Range.exactly(x.dtype, values),
                Range.exactly(INT64, inverse.reshape(np.shape(constant))),  # NumPy 1 gives it flat.
                Range.exactly(INT64, counts),
            ]
            # The results that were not asked for are empty.
            return [
                each.merged() if result and 0 in result.shape else each
                for each, result in zip(exact, op.results, strict=False)
            ]
    total = math.prod(x.shape) if dim is None else x.shape[axis]
    results = [
        x.merged(None if dim is None else [axis]),
        op.positions(groups, INT64),
        _up_to(op.step(INT64), 1, total),
    ]
    return results[: len(op.results)]


@model("_unique", "_unique2", saturates=True)
def unique(op: Call, x: Range, is_sorted: bool = True, *_: Any) -> list[Range]:
    return _distinct(op, x, None, is_sorted=is_sorted)


@model("unique_dim", "unique_dim_consecutive", saturates=True)
def unique_slices(op: Call, x: Range, dim: int, *_: Any) -> list[Range]:
    return _distinct(op, x, dim, is_sorted=False)


@model("unique_consecutive", saturates=True)
def unique_consecutive(
    op: Call, x: Range, _: bool = False, __: bool = False, dim: int | None = None
) -> list[Range]:
    constant = _constant(x)
    ascends = constant is not None and bool((constant.ravel()[1:] >= constant.ravel()[:-1]).all())
    return _distinct(op, x, dim, is_sorted=ascends)


@model("repeat_interleave.Tensor")
def repeat_interleave(op: Call, repeats: Range, **_: Any) -> Range:
    keep_axes(op, repeats)
    counts = _constant(repeats)
    if counts is not None and fits(*op.shape) and counts.min() >= 0 and sum(counts.tolist()) == op.shape[0]:
        return Range.exactly(op.dtype, np.repeat(np.arange(len(counts)), counts))
    return op.positions(repeats.shape[0])


def _comparable(op: Call, a: Operand, b: Operand) -> tuple[Range, Range]:
    """Two operands in the dtype that they are compared in. Their shapes need not match."""
    quiet = op.step(common_dtype(a, b, FLOAT32), quiet=True)
    quiet.may_overflow = True
    return promote(quiet, a), promote(quiet, b)


@model("searchsorted", saturates=True)
def searchsorted(
    op: Call,
    boundaries: Range,
    needles: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Range | None = None,
    **_: Any,
) -> Range:
    op.map_axes(boundaries, [*((axis,) for axis in range(len(boundaries.shape) - 1)), None])
    if isinstance(needles, Range):
        keep_axes(op, needles)
    haystack, x = _comparable(op, boundaries, needles)
    edges, length = _constant(haystack), boundaries.shape[-1]
    if edges is None or edges.ndim != 1 or sorter is not None or (edges[1:] < edges[:-1]).any():
        return _up_to(op, 0, length)
    towards: Any = "right" if right or side == "right" else "left"
    lo, hi = (np.searchsorted(edges, end, towards) for end in (x.bottom, x.top))
    # NaN is placed after everything.
    return Range(op.dtype, pick(x.is_only(math.nan), length, lo), pick(x.nan, length, hi))


@model("bucketize", saturates=True)
def bucketize(op: Call, needles: Operand, boundaries: Range, **options: Any) -> Range:
    return searchsorted(op, boundaries, needles, **options)


@model("isin", Trait.PREDICATE, saturates=True)
def isin(op: Call, elements: Operand, candidates: Operand, *, invert: bool = False, **options: Any) -> Range:
    if isinstance(elements, Range):
        keep_axes(op, elements)
    if isinstance(candidates, Range):
        op.map_axes(candidates, [None] * len(candidates.shape))
    x, table = _comparable(op, elements, candidates)
    # The sorting kernel also matches an element with its own duplicates, if told that there are none.
    trusts = options.get("assume_unique", False) and op.proving
    can_match: Array = YES if trusts else NO if 0 in table.shape else overlap(x.but(nan=NO), table.merged())
    can_miss: Array = YES
    if not trusts and (listed := _constant(table)) is not None:
        listed = np.unique(listed)
        inside = np.searchsorted(listed, x.top, "right") > np.searchsorted(listed, x.bottom, "left")
        can_match = can_match & inside
        can_miss = ~(inside & (x.bottom == x.top)) | x.nan
    return op.truth(can_miss, can_match) if invert else op.truth(can_match, can_miss)
