"""Softmax and log-sum-exp, which kernels keep finite by subtracting the largest logit first."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, anywhere, clip, greatest, least, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned
from fxlint.ops.arithmetic import mul, negated, reround, sub
from fxlint.ops.blends import fused_sum
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.curves import coarse_ulp, hull, or_anything
from fxlint.ops.exponentials import exp, saturation_gap, underflow_gap
from fxlint.ops.extremes import largest_of
from fxlint.ops.folds import Dims, Fold
from fxlint.ops.summation import total
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


@dataclass(frozen=True)
class _Shares:
    """What each position of a softmax can get, as logarithms."""

    lo: Array
    hi: Array
    finite: Array
    """Where the logit can be finite in a row that gives numbers."""
    masked: Array
    """Where the logit can be -inf in such a row."""
    all_masked: Array
    nan: Array
    """Where the row can hold NaN or +inf."""
    alone: Array
    """Where no other logit can be finite, so that a finite one gets exactly everything."""
    sum_error: float
    """A bound on the error in the logarithm of the kernel's denominator."""


def _rivals(logits: Array, fold: Fold, others: int) -> tuple[Array, Array]:
    """For each position, the largest of the other logits, and the log of their sum of exps relative to it.

    The two stay apart because their sum would lose the second beside a logit such as `finfo.min`.
    """
    if fold.width == 1 or not arrays.varies(logits):
        return (logits, math.log(others)) if others > 0 else (-INF, 0.0)
    axis = fold.axes[0]
    logits = np.broadcast_to(logits, np.broadcast_shapes(logits.shape, fold.lengths))
    leads = np.arange(fold.width).reshape(fold.lengths) == logits.argmax(axis, keepdims=True)
    rest = np.where(leads, -INF, logits)
    first, second = logits.max(axis, keepdims=True), rest.max(axis, keepdims=True)
    weights, rest_weights = np.nan_to_num(np.exp(logits - first)), np.nan_to_num(np.exp(rest - second))
    sums = np.where(leads, rest_weights.sum(axis, keepdims=True), weights.sum(axis, keepdims=True) - weights)
    return np.where(leads, second, first), np.log(np.maximum(sums, 1))


def _shares(op: Call, x: Range, fold: Fold) -> _Shares:
    fewest, most = fold.count
    usable = fold.all(x.has_finite | x.ninf)
    strongest, most_weight = _rivals(x.hi, fold, most - 1)
    weakest, least_weight = _rivals(x.bottom, fold, fewest - 1)
    all_masked = fold.all(x.ninf)
    if op.name != "_safe_softmax":
        op.flag(Hazard.ALL_MASKED, all_masked, fold.all(x.is_only(-INF)))
    if anywhere(x.pinf):
        op.flag(Hazard.INVALID, fold.any(x.pinf), fold.any(x.is_only(INF)))
    return _Shares(
        lo=-np.logaddexp(0, strongest - x.lo + most_weight),
        hi=-np.logaddexp(0, weakest - x.hi + least_weight),
        finite=usable & x.has_finite,
        masked=usable & x.ninf & (strongest > -INF),
        all_masked=all_masked,
        nan=fold.any(x.nan | x.pinf),
        alone=strongest == -INF,
        sum_error=_sum_error(op, most),
    )


def _sum_error(op: Call, count: int) -> float:
    """The sum of exps lies between 1 and about its count, however long it is."""
    eps = op.dtype.opmath.eps
    return min(count * eps, math.log(max(count, 1)) + 1) + 32 * eps


def _propose_winner(op: Call, shares: _Shares, fold: Fold, value: int) -> None:
    gap = saturation_gap(op.dtype) if value else math.log(2 / op.dtype.opmath.eps)
    if anywhere(shares.finite & ~shares.alone & (shares.hi > -math.exp(-gap))):
        name = "softmax" if value else "log_softmax"
        text = f"{name} gives exactly {value} once a logit leads the others by {math.ceil(gap)}"
        op.propose_saturation(value, gap, text, fold.axes)


@model("_softmax", "_safe_softmax", Trait.SOFTMAX, Trait.TAKES_LOGITS, saturates=True)
def softmax(op: Call, x: Range, dim: int, half_to_float: Any = None, dtype: Any = None) -> Range:
    axes = op.mixes(x, dim)
    x = convert(op, x)
    fold = Fold.of(op, x, axes, keepdim=True)
    shares = _shares(op, x, fold)
    if anywhere(shares.finite & (shares.lo < -(gap := underflow_gap(op.dtype)))):
        op.propose_saturation(
            0, gap, f"softmax gives exactly 0 once a logit trails the largest by {math.ceil(gap)}", axes
        )
    _propose_winner(op, shares, fold, 1)
    lo, hi = shares.lo, shares.hi
    if op.proving:
        slip = 2 * op.dtype.opmath.eps
        lo, hi = lo * (1 + slip) - shares.sum_error, hi * (1 - slip) + shares.sum_error
    is_safe = op.name == "_safe_softmax"
    zero = shares.masked | (shares.all_masked & is_safe)
    lo, hi = hull((shares.finite, [np.exp(lo), np.exp(hi)]), (zero, [np.float64(0)]))
    nan = shares.nan | (shares.all_masked & (not is_safe))
    # Along any axis but the last, the 16-bit kernels round each exp to their own dtype.
    error = pick(hi > 0, op.dtype.smallest, 0.0)
    floor = pick(shares.alone & shares.finite & ~zero, 1.0, 0.0)
    return op.floats(lo, hi, nan=nan, ulps=1 + coarse_ulp(op), error=error, limits=(floor, 1))


@model("_log_softmax", Trait.TAKES_LOGITS, saturates=True)
def log_softmax(op: Call, x: Range, dim: int, half_to_float: bool = False) -> Range:
    fold = Fold.of(op, x, op.mixes(x, dim), keepdim=True)
    shares = _shares(op, x, fold)
    _propose_winner(op, shares, fold, 0)
    log_count = math.log(max(fold.count[1], 1))
    # The 16-bit kernels round the sum, and its logarithm, to their own dtype.
    error = shares.sum_error + op.dtype.eps * (1 + log_count)
    # Subtracting the largest logit rounds monotonically, so widening alone never reaches -inf.
    trail = x.lo - fold.max(x.hi)
    floor = least(op.dtype.round(trail), op.dtype.opmath.round(trail), trail) - log_count - error
    lo, hi = hull((shares.finite, [shares.lo, shares.hi]))
    nan, limits = shares.nan | shares.all_masked, (pick(shares.alone, 0.0, least(floor, 0.0)), 0)
    result = op.floats(
        lo, hi, nan=nan, ninf=shares.masked, ulps=2 * coarse_ulp(op), error=error, limits=limits
    )
    if op.proving and fold.count[1] > op.dtype.max:
        op.flag(Hazard.OVERFLOW, shares.finite, reach=fold.count[1], limit=op.dtype.max)
        return result.but(ninf=result.ninf | shares.finite)
    return result


def _loosely(op: Call, x: Range) -> Range:
    """A step of a backward kernel, which may fuse it with the next or round it to 16 bits."""
    return reround(op.step(), x, ulps=2 * coarse_ulp(op))


@model("_softmax_backward_data")
def softmax_backward(op: Call, grad: Range, output: Range, dim: int, input_dtype: Any) -> Range:
    axes = op.mixes(grad, dim)
    op.mixes(output, dim)
    step = op.step()
    grad, output = aligned(grad, output)
    terms = _loosely(op, mul(step, grad, output)).but(shape=op.shape)
    weighted = total(step, terms, axes, keepdim=True)
    if op.proving:
        # A product that is fused with the sum does not overflow on its own.
        overflows = terms.inf & grad.has_finite & output.has_finite
        weighted = or_anything(weighted, Fold.of(op, terms, axes, keepdim=True).any(overflows))
    else:
        # The output of a real softmax sums to 1, or to 0. A proof cannot tell that this is one.
        row = grad.merged(axes)
        low, high = least(row.lo, 0.0), greatest(row.hi, 0.0)
        lo, hi = hull((weighted.has_finite, [clip(weighted.lo, low, high), clip(weighted.hi, low, high)]))
        weighted = weighted.but(lo=lo, hi=hi)
    return reround(op, mul(step, _loosely(op, sub(step, grad, _loosely(op, weighted))), output), ulps=2)


@model("_log_softmax_backward_data", saturates=True)
def log_softmax_backward(op: Call, grad: Range, output: Range, dim: int, input_dtype: Any) -> Range:
    op.mixes(output, dim)
    step = op.step()
    summed = _loosely(op, total(step, grad, op.mixes(grad, dim), keepdim=True))
    shares = exp(step, output)
    taken = negated(mul(step, shares, summed))
    return fused_sum(op, grad, taken, shares.has_finite & summed.has_finite, ulps=2 * coarse_ulp(op))


@model("logsumexp", Trait.REDUCTION, saturates=True)
def logsumexp(op: Call, x: Range, dim: Dims, keepdim: bool = False) -> Range:
    axes = op.reduces(x, dim, keepdim)
    x = convert(op, x)
    fold = Fold.of(op, x, axes, keepdim)
    can_be_empty = fold.require(op)
    if fold.count[1] == 0:
        return Range.exactly(op.dtype, -INF)
    result = _log_of_sum(op, x, fold)
    # The sum of exps is kept in the result's dtype.
    too_many = op.proving and fold.count[1] > op.dtype.max
    if too_many:
        op.flag(Hazard.OVERFLOW, result.has_finite, reach=fold.count[1], limit=op.dtype.max)
    return result.but(pinf=result.pinf | too_many, ninf=result.ninf | can_be_empty)


@model("logcumsumexp", "_logcumsumexp", Trait.ORDERED, saturates=True)
def logcumsumexp(op: Call, x: Range, dim: int) -> Range:
    return _log_of_sum(op, x, Fold.scanning(op, x, dim))


def _log_of_sum(op: Call, x: Range, fold: Fold) -> Range:
    peak = largest_of(x, fold)
    count = fold.count[1]
    lo = greatest(fold.logsumexp(x.bottom) + math.log(max(fold.rounds[0], 1)), peak.lo)
    hi = fold.logsumexp(x.hi) + math.log(fold.rounds[1])
    lo, hi = hull((peak.has_finite, [lo, hi]))
    # A running total rounds at every element, each time by less than twice the log(2) that it may add.
    drift = count * least(op.dtype.opmath.eps * (peak.magnitude + math.log(count)), 2.0)
    error = (
        _sum_error(op, count) + 4 * op.dtype.eps * (1 + math.log(count)) + (op.name != "logsumexp") * drift
    )
    if op.dtype.digits == 53:
        error = error + drift
    limits = (least(peak.lo, op.dtype.max), INF)
    return op.floats(
        lo, hi, nan=peak.nan, pinf=peak.pinf, ninf=peak.ninf, error=error * (count > 1), limits=limits
    )
