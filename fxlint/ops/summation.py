"""Sums of many terms, in whatever order a kernel adds them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, Array, anywhere, exactly, greatest, least, pick
from fxlint.domain.dtypes import DType
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, Symbolic, symbolic_bounds
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.folds import Fold

_PARALLEL_FROM = 1 << 15
"""From this many terms a CPU sum is split between threads, which round their parts to the result's dtype."""


def total(op: Call, x: Range, axes: Iterable[int], keepdim: bool = False) -> Range:
    """The sum of `x` along some axes of its shape, in the call's dtype. It declares no route."""
    fold = Fold.of(op, x, axes, keepdim)
    if op.dtype.is_float:
        return float_sum(op, x, fold)
    count = math.prod(x.shape[axis] for axis in fold.axes)
    terms = convert(op, x) if x.dtype.is_float else x
    symbolic = None
    if terms.symbolic or not isinstance(count, int):
        low, high = symbolic_bounds(terms)
        symbolic = (count * low, count * high)
    return integer_sum(op, terms, fold, symbolic)


def integer_sum(op: Call, x: Range, fold: Fold, symbolic: Symbolic | None) -> Range:
    lo, hi = (fold.sum(arrays.unbounded(end)) for end in (x.lo, x.hi))
    lows, highs = ([exactly(operator.mul, end, rounds) for rounds in fold.rounds] for end in (lo, hi))
    return op.integers(least(*lows), greatest(*highs), symbolic)


def float_sum(op: Call, x: Range, fold: Fold) -> Range:
    if fold.count[1] == 0:
        return Range.exactly(op.dtype, 0)
    x = x if x.dtype.is_float else convert(op, x)
    fewest, most = float(max(fold.rounds[0], 1)), float(fold.rounds[1])
    lo, hi = round_bounds(op, x, fold)
    lo, hi = least(lo * fewest, lo * most), greatest(hi * fewest, hi * most)
    # Adding terms of one sign never rounds back past any of them.
    lo = pick(fold.all(x.lo >= 0), greatest(lo, fold.max(x.lo)), lo)
    hi = pick(fold.all(x.hi <= 0), least(hi, fold.min(x.hi)), hi)
    finite = fold.all(x.has_finite)
    lo, hi = pick(finite, lo, INF), pick(finite, hi, -INF)
    if fold.count[0] == 0:
        lo, hi = least(lo, 0.0), greatest(hi, 0.0)
    nan, pinf, ninf = nonfinite_sums(op, x, fold)
    return op.floats(lo, hi, nan=nan, pinf=pinf, ninf=ninf, whole=x.whole)


def round_bounds(op: Call, x: Range, fold: Fold) -> tuple[Array, Array]:
    """Bounds on the sum of one round of finite terms, with its share of the whole sum's rounding error."""
    if not op.proving or fold.count[1] == 1:
        return fold.sum(x.lo), fold.sum(x.hi)
    narrowest = _narrowest_accumulator(op, fold)
    return -_upper_bound(-x.lo, fold, op.dtype, narrowest), _upper_bound(x.hi, fold, op.dtype, narrowest)


def _narrowest_accumulator(op: Call, fold: Fold) -> DType:
    return op.dtype if fold.count[1] >= _PARALLEL_FROM else op.dtype.opmath


def _upper_bound(hi: Array, fold: Fold, dtype: DType, narrowest: DType) -> Array:
    """A rounded sum grows with each of its terms, so it is enough to bound the sum of the `hi`s."""
    mass = fold.sum(abs(hi))
    # n - 1 half-ulps of the mass hold for any n and any order (Jeannerod and Rump). The other half
    # covers the arithmetic here.
    slack = fold.count[1] * dtype.opmath.eps + (narrowest.eps if narrowest is not dtype.opmath else 0)
    bound = least(fold.sum(hi) + slack * mass, INF)
    # Terms on a coarse enough grid add up without any error, which keeps counts and the like exact.
    reach = arrays.highest(pick(np.isfinite(mass), mass, 0.0)) * float(fold.rounds[1])
    step = narrowest.spacing(reach)
    on_grid = np.ceil(hi / step) * step
    is_exact = fold.all(on_grid >= hi) & (
        fold.sum(abs(on_grid)) * float(fold.rounds[1]) <= step * narrowest.exact_integers
    )
    return pick(is_exact & np.isfinite(mass + 2 * reach), least(bound, fold.sum(on_grid)), bound)


def nonfinite_sums(op: Call, x: Range, fold: Fold) -> tuple[Array, Array, Array]:
    """Where a sum can be NaN, +inf and -inf, because a term is or because a partial sum overflows."""
    nan = pinf = ninf = rises = falls = NO
    several = fold.count[1] > 1
    if not x.is_finite:
        rises, falls = fold.any(x.pinf), fold.any(x.ninf)
        pinf, ninf = rises & fold.all(x.has_finite | x.pinf), falls & fold.all(x.has_finite | x.ninf)
        always = fold.any(x.is_only(INF)) & fold.any(x.is_only(-INF)) & (fold.count[0] > 0)
        op.flag(Hazard.INVALID, rises & falls & several, always)
        nan = fold.any(x.nan)
    narrowest = _narrowest_accumulator(op, fold)
    if op.proving and several and (op.may_overflow or narrowest.is_narrow):
        scale = fold.rounds[1] * (1 + fold.count[1] * op.dtype.opmath.eps)
        over, under = (fold.sum(greatest(end, 0.0)) * scale > narrowest.max for end in (x.hi, -x.lo))
        if anywhere(over | under):
            op.flag(
                Hazard.OVERFLOW, over | under, limit=narrowest.max, reach=np.max(x.magnitude) * fold.count[1]
            )
            pinf, ninf, rises, falls = pinf | over, ninf | under, rises | over, falls | under
    return nan | (rises & falls & several), pinf, ninf
