"""Sums, means, counts and truth tests over axes."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy

from fxlint.domain.arrays import NO, greatest, least, pick
from fxlint.domain.ranges import INF, Range, union
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.folds import Dims, Fold
from fxlint.ops.summation import float_sum, round_bounds, total
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


@model("sum", Trait.KEEPS_ZERO, Trait.REDUCTION, Trait.TOTAL, Trait.LINEAR, complex=True)
def sum_(op: Call, x: Range, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Range:
    return total(op, convert(op, x), op.reduces(x, dim, keepdim), keepdim)


@model("nansum", Trait.PARTIAL, Trait.REDUCTION, Trait.TOTAL, Trait.LINEAR, Trait.EXPECTS_NAN, saturates=True)
def nansum(op: Call, x: Range, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Range:
    axes = op.reduces(x, dim, keepdim)
    if x.dtype.is_float:
        x = union(x.but(nan=NO), Range.exactly(x.dtype, 0).only_where(x.nan))
    return total(op, convert(op, x), axes, keepdim)


@model("mean", Trait.REDUCTION, Trait.TOTAL, Trait.LINEAR)
def mean(op: Call, x: Range, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Range:
    fold = Fold.reducing(op, x, dim, keepdim)
    fold.require(op)
    terms = convert(op, x, op.dtype.opmath)
    if op.proving and not op.dtype.holds(x.dtype):
        terms = union(terms, convert(op, x))
    return average(op, terms, fold)


def average(op: Call, x: Range, fold: Fold) -> Range:
    """The mean as a sum, in the dtype that kernels compute in, divided by the count."""
    fewest, most = fold.count
    if most == 0:
        return Range.exactly(op.dtype, np.nan)
    summed = float_sum(op.step(), x, fold)
    lo, hi = (end / fold.width for end in round_bounds(op.step(), x, fold))
    lo = pick(fold.all(x.lo >= 0), greatest(lo, fold.max(x.lo) / most), lo)
    hi = pick(fold.all(x.hi <= 0), least(hi, fold.min(x.hi) / most), hi)
    finite = summed.has_finite & fold.all(x.has_finite)
    # Some kernels multiply by 1 / n. That never takes a sum of at most n past 1, or any sum to inf.
    largest = op.dtype.opmath.max
    limits = pick(lo >= -1, -1.0, -largest), pick(hi <= 1, 1.0, largest)
    return op.floats(
        pick(finite, lo, INF), pick(finite, hi, -INF), nan=summed.nan | (fewest == 0),
        pinf=summed.pinf, ninf=summed.ninf, ulps=2 * (most > 1), limits=limits,
    )  # fmt: skip


@model("trace")
def trace(op: Call, x: Range) -> Range:
    op.reduces(x, None)
    length = min(x.shape) if all(isinstance(size, int) for size in x.shape) else sympy.Min(*x.shape)
    if isinstance(length, int) and length > 0:
        diagonal = x.rearranged(
            lambda field: np.broadcast_to(field[:length, :length], (length, length)).diagonal()
        )
    else:
        diagonal = x.merged()
    return total(op, diagonal.but(shape=(length,)), (0,))


@model("count_nonzero", Trait.KEEPS_ZERO, Trait.REDUCTION, complex=True)
def count_nonzero(op: Call, x: Range, dim: Dims = None) -> Range:
    counted = op.truth(x.has_nonzero, x.has_zero).but(shape=x.shape)
    return total(op, counted, op.reduces(x, dim))


@model("any", "_is_any_true", Trait.KEEPS_ZERO, Trait.REDUCTION, complex=True)
@model("all", "_is_all_true", Trait.REDUCTION, complex=True)
def any_or_all(op: Call, x: Range, dim: Dims = None, keepdim: bool = False) -> Range:
    if isinstance(dim, list | tuple) and not dim:
        # Unlike other reductions, these take an empty list to mean no axes.
        op.map_axes(x, ((axis,) for axis in range(len(x.shape))))
        return op.truth(x.has_nonzero, x.has_zero)
    fold = Fold.reducing(op, x, dim, keepdim)
    can_be_empty, can_have_some = fold.count[0] == 0, fold.count[1] > 0
    if "any" in op.name:
        return op.truth(fold.any(x.has_nonzero) & can_have_some, fold.all(x.has_zero) | can_be_empty)
    return op.truth(fold.all(x.has_nonzero) | can_be_empty, fold.any(x.has_zero) & can_have_some)
