"""Distances between all pairs of rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.estimates import any_nonfinite, product, size_of, within
from fxlint.ops.table import model
from fxlint.ops.tf32 import product_error
from fxlint.ops.traits import Trait

_NEVER_EXPAND = 2
"""The mode in which cdist subtracts the rows, and does not expand the square into a matrix product."""


def _widest_gap(a: Range, b: Range) -> Any:
    return max(a.max - b.min, b.max - a.min, np.float64(0))


def _distances(op: Call, a: Range, b: Range, p: float, may_expand: bool) -> Range:
    depth, gap = op.span(a.shape[-1])[1], _widest_gap(a, b)
    if p == 0:
        return op.floats(0.0, depth, nan=any_nonfinite(a, b), whole=True)
    if p == math.inf:
        return within(op, gap, a, b, signed=False)
    power = product(depth, gap**p)
    size = product(np.float64(depth) ** (1 / p), gap)
    if op.proving and may_expand:
        # The squares and the product cancel, and leave their rounding errors.
        power = product(depth, (size_of(a) + size_of(b)) ** 2)
        error = (depth + 8) * (op.dtype.eps * power + op.dtype.smallest * (power > 0))
        if share := product_error(op):
            error = error + share * power + depth * op.dtype.smallest_normal * (1 + size_of(a) + size_of(b))
        size = np.sqrt(size * size + error)
    elif op.proving and gap > 0:
        # A power that is subnormal can round up to twice itself.
        size = max(size, np.float64(2 * depth * op.dtype.smallest_normal) ** (1 / p))
    count = math.ceil((depth + 128) * max(1 / p, 1)) if op.dtype.opmath is op.dtype else depth
    return within(op, size, a, b, count=count, peak=max(power, gap), narrow_sums=True, signed=False)


@model("_cdist_forward", "_euclidean_dist", Trait.NORM)
def cdist(op: Call, a: Range, b: Range, p: float = 2, compute_mode: int | None = None) -> Range:
    rank = len(op.shape)
    for x, lands_in in ((a, rank - 2), (b, rank - 1)):
        op.map_axes(x, [*((axis,) for axis in range(rank - len(x.shape), rank - 2)), (lands_in,), None])
    if a is b:
        op.map_axes(a, [*((axis,) for axis in range(rank - 2)), (rank - 2, rank - 1), None])
        op.propose(0, "the distance from a row to itself is 0", unfillable=(rank - 2, rank - 1))
    return _distances(op, a, b, p, may_expand=p == 2 and compute_mode != _NEVER_EXPAND)


@model("_pdist_forward", Trait.NORM)
def pdist(op: Call, x: Range, p: float = 2) -> Range:
    op.map_axes(x, [(0,), None])
    return _distances(op, x, x, p, may_expand=False)


def _gradient(op: Call, grad: Range, a: Range, b: Range, p: float, distances: Range) -> Range:
    """Each pair adds (difference / distance) ** (p - 1) of its gradient, and 0 at a distance of 0."""
    if p == 0:
        return Range.exactly(op.dtype, 0)
    pairs, gap = op.span(b.shape[-2])[1], _widest_gap(a, b)
    slope, peak, wild = 1.0, product(max(gap, 1) ** min(p, 64), max(size_of(grad), 1)), False
    if op.proving and p not in (1, math.inf):
        # The saved distance may be far too small, after cancellation or underflow.
        nearest = max(np.float64(distances.min), op.dtype.smallest)
        slope = (gap / nearest) ** (p - 1) if p > 1 else np.inf
        wild = op.may_overflow and p != 2 and nearest ** (p - 1) < op.dtype.smallest_normal
    size = product(pairs, size_of(grad), slope)
    return within(op, size, grad, a, b, distances, count=pairs + 128, peak=peak, wild=wild)


@model("_cdist_backward")
def cdist_backward(op: Call, grad: Range, a: Range, b: Range, p: float, distances: Range) -> Range:
    return _gradient(op, grad, a, b, p, distances)


@model("_pdist_backward")
def pdist_backward(op: Call, grad: Range, x: Range, p: float, distances: Range) -> Range:
    return _gradient(op, grad, x, x, p, distances)
