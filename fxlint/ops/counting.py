"""Counting labels and values into bins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain.arrays import anywhere, with_rank
from fxlint.domain.dtypes import INT64
from fxlint.domain.ranges import Range, aligned
from fxlint.ops.addressing import Addressing
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert
from fxlint.ops.indices import check_index
from fxlint.ops.positions import Position, counting_along, fits, keep_axes, known, placed, zeros
from fxlint.ops.scattering import scattered
from fxlint.ops.table import model

_ANY_LENGTH = INT64.max + 1
"""The length of an axis that grows to fit its index."""


@model("bincount")
def bincount(op: Call, index: Range, weights: Range | None = None, _: Position = 0) -> Range:
    check_index(op, index, _ANY_LENGTH, 0, negative_ok=False)
    for each in (index, weights):
        if each is not None:
            op.route(each, [None])
    values = convert(op, 1 if weights is None else weights)
    return scattered(op, zeros(op), Addressing(index.shape, (index,)), values, index, "sum")


@model("histc")
def histc(op: Call, x: Range, bins: int = 100, low: Operand = 0, high: Operand = 0) -> Range:
    op.route(x, [None] * len(x.shape))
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


@model("fxlint::one_hot")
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
