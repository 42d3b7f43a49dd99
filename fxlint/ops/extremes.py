"""The largest and the smallest element along axes, and where they are."""

from __future__ import annotations

import math

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import greatest, pick
from fxlint.domain.dtypes import INT64
from fxlint.domain.ranges import INF, Range
from fxlint.ops.arithmetic import negated
from fxlint.ops.call import Call
from fxlint.ops.folds import Dims, Fold
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


def largest_of(x: Range, fold: Fold) -> Range:
    """The maximum of at least one element. NaN wins."""
    floor, hi = fold.max(x.bottom), fold.max(x.hi)
    if not x.dtype.is_float:
        return Range(x.dtype, floor, hi, nonzero=x.nonzero, symbolic=x.symbolic)
    lo = greatest(floor, fold.min(x.lo))
    return Range(
        x.dtype, pick(lo <= hi, lo, INF), pick(lo <= hi, hi, -INF),
        nan=fold.any(x.nan), pinf=fold.any(x.pinf) & fold.all(x.has_finite | x.inf), ninf=fold.all(x.ninf),
        nonzero=x.nonzero, whole=x.whole,
    )  # fmt: skip


def smallest_of(x: Range, fold: Fold) -> Range:
    return negated(largest_of(negated(x), fold))


def _extreme(op: Call, x: Range, fold: Fold) -> Range:
    result = (smallest_of if "min" in op.name else largest_of)(x, fold)
    if op.relational_bound is None:
        return result
    if not x.dtype.is_float:
        return op.integers(result.lo, result.hi, result.symbolic)
    return op.floats(
        result.lo,
        result.hi,
        nan=result.nan,
        pinf=result.pinf,
        ninf=result.ninf,
        whole=x.whole,
        nonzero=x.nonzero,
    )


def _place(op: Call, x: Range, fold: Fold) -> Range:
    """The index of the extreme. Of equal values, torch gives the first."""
    if x.is_constant and fold.width == 1:
        return Range.exactly(INT64, 0)
    if x.is_constant and len(fold.axes) == 1:
        find = np.argmin if "min" in op.name else np.argmax
        values = arrays.with_rank(x.values, len(x.shape))
        return Range.exactly(INT64, find(values, axis=fold.axes[0], keepdims=fold.keepdim))
    return op.positions(math.prod(x.shape[axis] for axis in fold.axes), INT64)


def _nonempty(op: Call, x: Range, dim: Dims, keepdim: bool) -> Fold:
    fold = Fold.reducing(op, x, dim, keepdim)
    fold.require(op, raises=True)
    return fold


@model("amax", "max.default", Trait.REDUCTION, Trait.ORDER_STATISTIC, Trait.MAXIMUM, saturates=True)
@model("amin", "min.default", Trait.REDUCTION, Trait.ORDER_STATISTIC, Trait.MINIMUM, saturates=True)
def extreme(op: Call, x: Range, dim: Dims = None, keepdim: bool = False) -> Range:
    return _extreme(op, x, _nonempty(op, x, dim, keepdim))


@model("max.dim", Trait.REDUCTION, Trait.ORDER_STATISTIC, Trait.MAXIMUM, saturates=True)
@model("min.dim", Trait.REDUCTION, Trait.ORDER_STATISTIC, Trait.MINIMUM, saturates=True)
def extreme_and_place(op: Call, x: Range, dim: int, keepdim: bool = False) -> tuple[Range, Range]:
    fold = _nonempty(op, x, dim, keepdim)
    return _extreme(op, x, fold), _place(op, x, fold)


@model("argmax", "argmin", Trait.POSITIONS, saturates=True)
def place_of_extreme(op: Call, x: Range, dim: int | None = None, keepdim: bool = False) -> Range:
    return _place(op, x, _nonempty(op, x, dim, keepdim))


@model("aminmax", "_aminmax", Trait.REDUCTION, Trait.ORDER_STATISTIC, saturates=True)
def aminmax(op: Call, x: Range, dim: int | None = None, keepdim: bool = False) -> tuple[Range, Range]:
    fold = _nonempty(op, x, dim, keepdim)
    return smallest_of(x, fold), largest_of(x, fold)


@model("cummax", "cummin", Trait.ORDERED, saturates=True)
def running_extreme(op: Call, x: Range, dim: int) -> tuple[Range, Range]:
    return _extreme(op, x, Fold.scanning(op, x, dim)), op.positions(x.shape[dim] if x.shape else 1, INT64)
