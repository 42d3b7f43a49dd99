"""Variance and standard deviation."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fxlint.domain.arrays import NO, Array, anywhere, greatest, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range
from fxlint.ops.call import Call
from fxlint.ops.curves import constant_options, hull, or_anything
from fxlint.ops.folds import Dims, Fold
from fxlint.ops.reductions import average
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


@model("var.correction", "std.correction", "var_mean.correction", "std_mean.correction", Trait.DEVIATION)
@constant_options()
def deviation(
    op: Call, x: Range, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Range | tuple[Range, Range]:
    fold = Fold.reducing(op, x, dim, keepdim)
    correction = 1 if correction is None else correction
    # Welford's running mean, or a plain sum, drifts by up to an ulp of the values for each element.
    drift = op.proving * (fold.count[1] + 4) * op.dtype.opmath.eps * fold.max(x.magnitude)
    spread = _spread(op, x, fold, correction, drift)
    return (spread, _mean(op, x, fold, drift)) if op.name.endswith("_mean") else spread


def _population_deviation(op: Call, x: Range, fold: Fold, drift: Array) -> tuple[Array, Array]:
    """Bounds on the root of the mean squared distance from the mean."""
    if x.is_constant and x.is_finite and fold.width > 1:
        centred = x.lo - replace(fold, keepdim=True).min(x.lo)
        centred = centred - replace(fold, keepdim=True).sum(centred) / fold.width
        lo = hi = np.sqrt(fold.sum(centred * centred) / fold.width)
    else:
        lo = greatest(fold.max(x.lo) - fold.min(x.hi), 0.0) / math.sqrt(2 * fold.width)
        hi = (fold.max(x.hi) / 2 - fold.min(x.lo) / 2) * (fold.count[1] > 1)
    if not op.proving:
        return lo, hi
    lo, hi = lo - 2 * drift, hi + drift
    # Squares that underflow lose their precision, upwards too.
    faint = math.sqrt(op.dtype.opmath.smallest_normal)
    return pick((lo > 2 * faint) & (lo < INF), lo - faint, 0.0), pick(hi > 0, hi + faint, 0.0)


def _spread(op: Call, x: Range, fold: Fold, correction: float, drift: Array) -> Range:
    needed = max(math.floor(correction) + 1, 1)
    too_few = fold.require(op, needed)
    fewest, most = max(fold.count[0], needed), fold.count[1]
    if anywhere(x.inf) and most > 0:
        op.flag(Hazard.INVALID, fold.any(x.inf), fold.any(x.inf & ~x.has_finite))
    finite = fold.all(x.has_finite)
    lo, hi = _population_deviation(op, x, fold, drift)
    # With too few elements the sum of squares is divided by 0.
    nan = fold.any(x.has_nonfinite) | (too_few & ((lo == 0) | (fold.count[0] <= 1)))
    pinf = finite & (hi > 0) & (too_few and most > 0 and (needed > 2 or op.proving))
    if most < needed:
        return Range(op.dtype, INF, -INF, nan=nan, pinf=pinf)
    overflows = finite & _overflows(op, x, fold, hi)
    factors = [math.sqrt(count / (count - correction)) for count in (fewest, most)]
    lo, hi = hull((finite, [lo * min(factors), hi * max(factors)]))
    if op.name.startswith("var"):
        lo, hi = hull((finite, [lo * lo, hi * hi]))
    return op.floats(lo, hi, nan=nan | overflows, pinf=pinf | overflows, ulps=8)


def _overflows(op: Call, x: Range, fold: Fold, deviation: Array) -> Array:
    """Where the sum of the values, or of their squared distances, can overflow inside the kernel."""
    if not op.may_overflow:
        return NO
    limit = op.dtype.opmath.max
    reach = fold.count[1] * (4 if op.proving else 1) * deviation * deviation
    if op.proving:
        reach = greatest(reach, 2 * fold.count[1] * fold.max(x.magnitude))
    if anywhere(reach > limit):
        op.flag(Hazard.OVERFLOW, reach > limit, reach=np.max(reach), limit=limit)
    return reach > limit


def _mean(op: Call, x: Range, fold: Fold, drift: Array) -> Range:
    step = op.step(op.dtype, quiet=True)
    mean = average(step, x, fold)
    if not op.proving:
        return mean
    lo, hi = hull((mean.has_finite, [mean.lo - drift, mean.hi + drift]))
    # A running mean stays among the values, up to one rounding.
    limits = (
        greatest(fold.min(x.lo) - drift, op.dtype.min),
        -greatest(-fold.max(x.hi) - drift, op.dtype.min),
    )
    mean = step.floats(lo, hi, nan=mean.nan | fold.any(x.inf), pinf=mean.pinf, ninf=mean.ninf, limits=limits)
    near_the_end = 2 * fold.count[1] * fold.max(x.magnitude) > op.dtype.opmath.max
    return or_anything(mean, (near_the_end & op.may_overflow) | (fold.count[0] == 0))
