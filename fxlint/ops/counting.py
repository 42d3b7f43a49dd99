"""Counting labels and values into bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain.arrays import anywhere, highest, with_rank
from fxlint.domain.dtypes import INT64
from fxlint.domain.ranges import Range, aligned
from fxlint.ops.addressing import Addressing, check_index
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert
from fxlint.ops.positions import Position, counting_along, fits, keep_axes, known, placed, zeros
from fxlint.ops.scattering import scattered
from fxlint.ops.table import model
from fxlint.ops.traits import Trait

_ANY_LENGTH = INT64.max + 1
"""The length of an axis that grows to fit its index."""


@model("bincount", Trait.HISTOGRAM, Trait.POSITIONS)
def bincount(op: Call, index: Range, weights: Range | None = None, _: Position = 0) -> Range:
    check_index(op, index, _ANY_LENGTH, 0, negative_ok=False)
    for each in (index, weights):
        if each is not None:
            op.map_axes(each, [None])
    values = convert(op, 1 if weights is None else weights)
    return scattered(op, zeros(op), Addressing(index.shape, (index,)), values, index, "sum")


@model("histc", Trait.HISTOGRAM)
def histc(op: Call, x: Range, bins: int = 100, low: Operand = 0, high: Operand = 0) -> Range:
    op.map_axes(x, [None] * len(x.shape))
    edges: Any = as_range(low).value, as_range(high).value
    # Near an edge, rounding decides the bin.
    if (
        not op.proving
        and x.is_constant
        and x.is_finite
        and None not in edges
        and fits(*x.shape)
        and fits(bins)
    ):
        values = np.broadcast_to(with_rank(x.values, len(x.shape)), x.shape)
        counts, _ = np.histogram(values, bins, None if edges[0] == edges[1] else edges)
        return convert(op, Range.exactly(INT64, counts))
    # A value outside the edges is not counted.
    addressing = Addressing((math.prod(x.shape),), (op.positions(bins, INT64),), optional=True)
    return scattered(op, zeros(op), addressing, convert(op, 1), None, "sum")


@model("fxlint::one_hot", Trait.POSITIONS)
def one_hot(op: Call, labels: Range, num_classes: Position = -1) -> Range:
    class_axis = len(labels.shape)
    length = _ANY_LENGTH if known(num_classes) == -1 else op.shape[-1]
    check_index(op, labels, length, 0, negative_ok=False)
    keep_axes(op, labels)
    label, own = aligned(placed(labels, range(class_axis), op.shape), counting_along(op.shape, class_axis))
    can_match = (label.lo <= own.hi) & (label.hi >= own.lo)
    can_differ = ((label.lo != own.hi) | (label.hi != own.lo)) & (op.shape[-1] != 1)
    if anywhere(can_match & can_differ):
        op.propose(0, "a class that no label has is 0 everywhere", [class_axis])
        op.propose(1, "a class that every label has is 1 everywhere", [class_axis])
    return op.truth(can_match, can_differ)


def _bin_totals(op: Call, x: Range, weight: Range | None, density: bool) -> Range:
    op.map_axes(x, [None] * len(x.shape))
    if density:  # Bins can be empty, or without width.
        return Range.anything(op.dtype) if op.proving else Range(op.dtype, 0, op.dtype.max)
    values = convert(op, 1 if weight is None else weight.merged()).but(shape=())
    slots = tuple(op.positions(length, INT64) for length in op.shape)
    return scattered(
        op, zeros(op), Addressing((math.prod(x.shape),), slots, optional=True), values, None, "sum"
    )


def _bin_edges(op: Call, x: Range, ends: Sequence[float] | None) -> Range:
    """Evenly spaced edges. A range of one point is first widened, and no values at all give 0 to 1."""
    size = max(map(abs, ends)) if ends else highest(x.magnitude)
    return op.floats(-size - 1, size + 1, ulps=8) if size < op.dtype.max / 4 else Range.anything(op.dtype)


@model("histogram")
def histogram(
    op: Call,
    x: Range,
    bins: Range | int = 100,
    *,
    weight: Range | None = None,
    density: bool = False,
    **more: Any,
) -> list[Range]:
    edges = bins if isinstance(bins, Range) and bins.shape else _bin_edges(op, x, more.get("range"))
    return [_bin_totals(op, x, weight, density), edges]


@model("_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")
def histogramdd(
    op: Call, x: Range, _: Any, *, weight: Range | None = None, density: bool = False, **__: Any
) -> Range:
    return _bin_totals(op, x, weight, density)


@model("_histogramdd_bin_edges")
def histogramdd_edges(op: Call, x: Range, _: Any, **more: Any) -> list[Range]:
    return [_bin_edges(op, x, more.get("range"))] * len(op.results)
