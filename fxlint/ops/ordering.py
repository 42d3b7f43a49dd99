"""Sorting, and picking elements by their rank."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fxlint.domain.arrays import Array, greatest, least, pick
from fxlint.domain.dtypes import INT64
from fxlint.domain.ranges import INF, Range
from fxlint.ops.call import Call
from fxlint.ops.casts import as_size
from fxlint.ops.folds import Fold
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


def _one_of(x: Range, fold: Fold) -> Range:
    """Any of the elements."""
    return Range(
        x.dtype, fold.min(x.lo), fold.max(x.hi),
        nan=fold.any(x.nan), pinf=fold.any(x.pinf), ninf=fold.any(x.ninf),
        nonzero=x.nonzero, whole=x.whole, symbolic=x.symbolic,
    )  # fmt: skip


def _ranked(x: Range, fold: Fold, ranks: slice | None) -> Range:
    """The elements at some ranks of the ascending order, in which NaN comes last, or at unknown ranks."""
    pool = _one_of(x, fold)
    if ranks is None or fold.width == 1 or len(fold.axes) > 1:
        return pool
    at_ranks = _order_statistic(fold, ranks)
    if not x.dtype.is_float:
        return pool.but(lo=at_ranks(x.lo), hi=at_ranks(x.hi))
    # The element at a rank never falls when any element rises.
    bottom, top = at_ranks(x.bottom), at_ranks(pick(x.nan, INF, x.top))
    lo, hi = greatest(bottom, pool.lo), least(top, pool.hi)
    return pool.but(
        lo=pick(lo <= hi, lo, INF), hi=pick(lo <= hi, hi, -INF), nan=at_ranks(x.nan),
        pinf=at_ranks(x.pinf | x.nan) & pool.pinf & ~at_ranks(x.is_only(np.nan)), ninf=bottom == -INF,
    )  # fmt: skip


def _order_statistic(fold: Fold, ranks: slice) -> Callable[[Array], Array]:
    (axis,) = fold.axes

    def at_ranks(field: Array) -> Array:
        if type(field) is not np.ndarray:
            return field
        ordered = np.sort(np.broadcast_to(field, np.broadcast_shapes(field.shape, fold.lengths)), axis)
        chosen = ordered[(slice(None),) * axis + (ranks,)]
        return chosen if fold.keepdim else chosen.squeeze(axis)

    return at_ranks


def _places(op: Call, x: Range, dim: int) -> Range:
    return op.positions(x.shape[dim] if x.shape else 1, INT64)


@model("sort", Trait.ORDERED, saturates=True)
def sort(
    op: Call, x: Range, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Range, Range]:
    fold = Fold.reducing(op, x, dim, keepdim=True)
    return _ranked(x, fold, slice(None, None, -1 if descending else 1)), _places(op, x, dim)


def _required(op: Call, fold: Fold, k: Range | int) -> int | None:
    """The rank `k` if it is known, with a flag if the axis can be shorter than that."""
    size = as_size(k)
    if not isinstance(size, int):
        return None
    return None if fold.require(op, size, raises=True) else size


@model("topk", Trait.PARTIAL, Trait.ORDERED, saturates=True)
def topk(
    op: Call, x: Range, k: Range | int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Range, Range]:
    fold = Fold.reducing(op, x, dim, keepdim=True)
    count = _required(op, fold, k)
    ranks = None if count is None else slice(-1, -count - 1, -1) if largest else slice(count)
    values = _ranked(x, fold, ranks)
    return values if is_sorted else values.but(shape=op.shape).merged(fold.axes), _places(op, x, dim)


@model("kthvalue", Trait.PARTIAL, saturates=True)
def kthvalue(op: Call, x: Range, k: Range | int, dim: int = -1, keepdim: bool = False) -> tuple[Range, Range]:
    fold = Fold.reducing(op, x, dim, keepdim)
    rank = _required(op, fold, k)
    return _ranked(x, fold, None if rank is None else slice(rank - 1, rank)), _places(op, x, dim)


@model("median", Trait.REDUCTION, Trait.ORDER_STATISTIC, saturates=True)
@model("nanmedian", Trait.PARTIAL, Trait.REDUCTION, Trait.ORDER_STATISTIC, Trait.EXPECTS_NAN, saturates=True)
def median(op: Call, x: Range, dim: int | None = None, keepdim: bool = False) -> Range | tuple[Range, Range]:
    fold = Fold.reducing(op, x, dim, keepdim)
    # The median of an empty tensor is NaN, but along an empty axis it raises.
    can_be_empty = fold.require(op, raises=dim is not None)
    middle = (fold.width - 1) // 2
    skips_nan = op.name == "nanmedian" and bool(np.any(x.nan))
    values = _ranked(x, fold, None if skips_nan else slice(middle, middle + 1))
    if x.dtype.is_float:
        nan = fold.all(x.nan) if skips_nan else fold.any(x.nan)
        has_number = fold.count[1] > 0 and (skips_nan | ~fold.any(x.is_only(np.nan)))
        values = values.only_where(has_number).but(nan=nan | (can_be_empty and dim is None))
    elif can_be_empty and dim is None:
        values = Range.anything(x.dtype)
    return values if dim is None else (values, _places(op, x, dim))


@model("mode", saturates=True)
def mode(op: Call, x: Range, dim: int = -1, keepdim: bool = False) -> tuple[Range, Range]:
    fold = Fold.reducing(op, x, dim, keepdim)
    fold.require(op, raises=True)
    return _one_of(x, fold), _places(op, x, dim)
