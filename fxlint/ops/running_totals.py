"""Cumulative sums, and products both cumulative and whole."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, Array, anywhere, greatest, least, pick
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, symbolic_bounds
from fxlint.ops.arithmetic import absolute
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.curves import hull
from fxlint.ops.folds import Fold
from fxlint.ops.summation import float_sum, integer_sum
from fxlint.ops.table import model
from fxlint.ops.traits import Trait

_BEYOND_EVERY_INTEGER = 2.0**600


@model("cumsum", Trait.LINEAR, Trait.ORDERED)
def cumsum(op: Call, x: Range, dim: int, *, dtype: Any = None) -> Range:
    terms = convert(op, x)
    fold = Fold.scanning(op, x, dim)
    length = x.shape[dim] if x.shape else 1
    if not op.dtype.is_float:
        symbolic = None
        if terms.min >= 0 and (terms.symbolic or not isinstance(length, int)):
            symbolic = (terms.min, length * symbolic_bounds(terms)[1])
        return integer_sum(op, terms, fold, symbolic)
    if terms.whole and terms.min >= 0 and terms.max == 1:
        # The running count of a mask numbers its positions.
        reach, limit = arrays.highest(fold.sum(terms.hi)) * fold.rounds[1], op.dtype.exact_integers
        symbolic_reach = None if isinstance(length, int) else length
        op.flag(Hazard.INEXACT, reach > limit, reach=reach, limit=limit, symbolic_reach=symbolic_reach)
    return float_sum(op, terms, fold)


@model("prod", Trait.REDUCTION)
def prod(op: Call, x: Range, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Range:
    return _product(op, convert(op, x), Fold.reducing(op, x, dim, keepdim))


@model("cumprod", Trait.ORDERED)
def cumprod(op: Call, x: Range, dim: int, *, dtype: Any = None) -> Range:
    return _product(op, convert(op, x), Fold.scanning(op, x, dim))


def _product(op: Call, x: Range, fold: Fold) -> Range:
    if fold.count[1] == 0:
        return Range.exactly(op.dtype, 1)
    return (_float_product if op.dtype.is_float else _integer_product)(op, x, fold)


def _signs(x: Range, fold: Fold) -> tuple[Array, Array]:
    """Where a product that is not 0 can be positive, and where negative."""
    either = fold.any(x.has_negative & x.has_positive)
    odd_round = fold.sum(x.has_negative * 1) % 2 == 1
    fewest, most = fold.rounds
    odd_rounds, even_rounds = fewest < most or fewest % 2 == 1, fewest < most or fewest % 2 == 0
    return either | arrays.negate(odd_round) | even_rounds, either | (odd_round & odd_rounds)


def _growth_and_decay(size: Array, fold: Fold) -> tuple[Array, Array]:
    """The products of one round's factors above 1 and below 1, which bound its partial products."""
    return fold.product(greatest(size, np.float64(1))), fold.product(least(size, np.float64(1)))


def _magnitudes(low: Array, high: Array, fold: Fold) -> tuple[Array, Array]:
    """Bounds on the size of a product of at least one round, from those on its factors."""
    rounds = (float(max(fold.rounds[0], 1)), float(fold.rounds[1]))
    growth, decay = _growth_and_decay(low, fold)
    smallest = pick(decay == 1, growth, least(growth, FLOAT64.max) * decay)
    growth, decay = _growth_and_decay(high, fold)
    largest = pick(fold.any(high == 0), np.float64(0), least(growth * decay, INF))
    return least(*(smallest**n for n in rounds)), greatest(*(largest**n for n in rounds))


def _signed(x: Range, fold: Fold, smallest: Array, largest: Array) -> tuple[Array, Array]:
    positive, negative = _signs(x, fold)
    finite = fold.all(x.has_finite)
    return hull(
        (finite & positive, [smallest, largest]),
        (finite & negative, [-smallest, -largest]),
        (fold.count[0] == 0, [np.float64(1)]),
    )


def _integer_product(op: Call, x: Range, fold: Fold) -> Range:
    size = absolute(x)
    smallest, largest = _magnitudes(arrays.floats(size.lo), arrays.floats(size.hi), fold)
    # Floats hold these products exactly up to 2**53, and nearly from there on.
    slip = (fold.width + 64) * FLOAT64.eps
    smallest = least(
        pick(smallest < FLOAT64.exact_integers, smallest, smallest * (1 - slip)), _BEYOND_EVERY_INTEGER
    )
    largest = least(
        pick(largest < FLOAT64.exact_integers, largest, largest * (1 + slip)), _BEYOND_EVERY_INTEGER
    )
    lo, hi = _signed(x, fold, smallest, largest)
    return op.integers(arrays.integers(lo), arrays.integers(hi))


def _float_product(op: Call, x: Range, fold: Fold) -> Range:
    dtype, size, count = op.dtype, absolute(x), fold.count[1]
    low, high = least(size.lo, dtype.max), x.magnitude
    smallest, largest = _magnitudes(low, high, fold)
    peak = _growth_and_decay(high, fold)[0] ** float(fold.rounds[1])
    trough = _growth_and_decay(low, fold)[1] ** float(fold.rounds[1])
    overflows = NO
    underflows = dtype.round(trough) == 0
    if count > 1 and not x.whole and anywhere(underflows & fold.all(high > 0)):
        # The first result of a running product is a single factor.
        unfillable = fold.axes if op.name == "cumprod" else ()
        op.propose_underflow("a product of small factors underflows to exactly 0", unfillable)
    if op.proving and count > 1:
        # Every partial product may be rounded to the dtype, and the factors come in any order.
        slip = (
            1.0
            if x.whole and arrays.highest(peak) <= dtype.exact_integers
            else math.exp(min(count * dtype.eps, 700))
        )
        underflows = trough / slip < dtype.smallest_normal
        overflows = (peak > 1) & (peak * slip > dtype.max) & fold.all(x.has_finite)
        lost = pick(underflows & (fold.min(high) > 0), count * dtype.smallest * peak, 0.0)
        largest = pick(largest + lost > 0, least((largest + lost) * slip, pick(peak == 1, 1.0, INF)), 0.0)
        smallest = pick(underflows, 0.0, greatest(smallest / slip, pick(trough == 1, 1.0, 0.0)))
        if anywhere(overflows):
            op.flag(Hazard.OVERFLOW, overflows, reach=np.max(peak), limit=dtype.max)
    lo, hi = _signed(x, fold, smallest, largest)
    positive, negative = _signs(x, fold)
    infinite = fold.any(x.inf) | overflows
    invalid = infinite & (fold.any(x.has_zero) | (underflows & op.proving)) & (count > 1)
    if anywhere(x.inf):
        always = fold.any(x.inf & ~x.has_finite) & fold.any(x.is_only(0))
        op.flag(Hazard.INVALID, invalid & fold.any(x.inf), always)
    infinite = infinite & fold.all(x.has_nonzero & ~x.is_only(np.nan))
    return op.floats(
        lo, hi, nan=fold.any(x.nan) | invalid, pinf=infinite & positive, ninf=infinite & negative,
        whole=x.whole, explosive=True,
    )  # fmt: skip
