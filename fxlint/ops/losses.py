"""Losses that compare each element with a target of its own."""

from __future__ import annotations

import numpy as np

from fxlint.domain.arrays import Array, anywhere, clip, greatest, least, pick
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned
from fxlint.domain.sizes import Span
from fxlint.ops.arithmetic import absolute, mul, negated, reround, square, sub
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.estimates import product, size_of, within
from fxlint.ops.summation import total
from fxlint.ops.table import model
from fxlint.ops.terms import Terms, between, blend
from fxlint.ops.traits import Trait

NONE, MEAN, SUM = range(3)

_LOG_FLOOR = 100.0
"""Binary cross entropy clamps its logarithms to minus this."""
_VARIANCE_FLOOR = 1e-12
"""Its gradient clamps x * (1 - x) to this."""


def reduced(op: Call, losses: Range, like: Range, reduction: int) -> Range:
    """The losses for the elements of `like`, as they are or averaged or summed."""
    losses = losses.but(shape=like.shape)
    if reduction == NONE:
        return reround(op, losses)
    if reduction == SUM:
        return total(op, losses, range(len(like.shape)))
    count = op.count(like)
    op.flag(Hazard.EMPTY, count[0] == 0, count[1] == 0, limit=1)
    if count[1] == 0:
        return Range.exactly(op.dtype, np.nan)
    if losses.layout and not op.proving and count[0] == count[1]:
        summed = total(op.step(FLOAT64), losses, range(len(like.shape)))
        terms = Terms.of(op, summed).times(Range.exactly(FLOAT64, 1 / count[1]))
    else:
        terms = blend(op, losses.merged(), count[1])
    terms.count, terms.peak, terms.nan = count[1], size_of(losses) * count[1], terms.nan | (count[0] == 0)
    return terms.rounded(op)


def _map_axes(op: Call, reduction: int, *operands: Range | None) -> None:
    for x in operands:
        if x is not None:
            axes = range(len(op.shape) - len(x.shape), len(op.shape))
            op.map_axes(x, ((axis,) if reduction == NONE else None for axis in axes))


def share_of_each(count: Span, reduction: int) -> float:
    """The most of the incoming gradient that one element's loss gets."""
    return 1 / max(count[0], 1) if reduction == MEAN else 1.0


def _difference(op: Call, x: Range, target: Range) -> Range:
    """x - target. Kernels round it to 16 bits, or keep it in 32."""
    step = op.step(op.dtype if op.proving else None)
    gap = sub(step, convert(step, x), convert(step, target))
    return (
        reround(step, gap, ulps=op.dtype.eps / op.dtype.opmath.eps)
        if op.dtype is not op.dtype.opmath and op.proving
        else gap
    )


@model("mse_loss", Trait.ELEMENTWISE_LOSS, Trait.DISTANCE)
def mse_loss(op: Call, x: Range, target: Range, reduction: int = MEAN) -> Range:
    _map_axes(op, reduction, x, target)
    losses = square(op.step(op.dtype), _difference(op, x, target))
    return reduced(op, losses, _larger(x, target), reduction)


def _larger(x: Range, target: Range) -> Range:
    """Something of the shape that the two broadcast to."""
    rank = max(len(x.shape), len(target.shape))
    first, second = ((1,) * (rank - len(each.shape)) + each.shape for each in (x, target))
    return x.but(shape=tuple(b if a == 1 else a for a, b in zip(first, second, strict=True)))


@model("smooth_l1_loss", "huber_loss", Trait.ELEMENTWISE_LOSS, Trait.DISTANCE)
def huber_loss(op: Call, x: Range, target: Range, reduction: int = MEAN, knee: float = 1.0) -> Range:
    _map_axes(op, reduction, x, target)
    gap, slope = absolute(_difference(op, x, target)), knee if op.name == "huber_loss" else 1.0

    def loss(size: Array) -> Array:
        return slope * pick(size < knee, 0.5 * size * size / knee, size - 0.5 * knee)

    ulps = 8 * op.dtype.eps / op.dtype.opmath.eps
    lo, hi = pick(gap.has_finite, loss(gap.lo), INF), pick(gap.has_finite, loss(gap.hi), -INF)
    losses = op.step(op.dtype).floats(
        lo, hi, nan=gap.nan, pinf=gap.pinf, ulps=ulps, error=4 * op.dtype.smallest, limits=(0.0, np.inf)
    )
    return reduced(op, losses, _larger(x, target), reduction)


@model("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward")
def distance_loss_backward(
    op: Call, grad: Range, x: Range, target: Range, reduction: int, knee: float = 0.0
) -> Range:
    _map_axes(op, NONE, grad, x, target)
    gap = _difference(op, x, target)
    slope = 2 * gap.magnitude
    if op.name != "mse_loss_backward":
        steepest = knee if op.name == "huber_loss_backward" else 1.0
        slope = steepest * pick(gap.inf | (gap.magnitude >= knee), 1.0, gap.magnitude / (knee or 1))
        gap = gap.but(pinf=False, ninf=False) if not op.proving else gap
    size = product(slope, size_of(grad), share_of_each(op.count(x), reduction))
    if op.proving and knee:
        # What underflows on the way is then divided by the knee.
        size = size + (size > 0) * op.dtype.smallest * (1 + size_of(grad)) * (1 + 1 / knee)
    peak = (
        product(least(gap.magnitude * 2, op.dtype.max), size_of(grad))
        if op.name != "mse_loss_backward"
        else slope
    )
    return within(op, size, grad, gap, peak=peak, narrow_sums=True)


def _weighted(op: Call, losses: Range, weight: Range | None) -> Range:
    return losses if weight is None else mul(op.step(op.dtype), losses, convert(op, weight))


def _check_probability(op: Call, x: Range, operand: int) -> Range:
    """The part of `x` that does not raise."""
    below, above = x.bottom < 0, x.top > 1
    reach, limit = (np.min(x.bottom), 0) if anywhere(below) else (np.max(x.top), 1)
    certain = (x.top < 0) | (x.bottom > 1)
    op.flag(Hazard.OUT_OF_DOMAIN, below | above, certain, operand, raises=True, reach=reach, limit=limit)
    lo, hi = clip(x.lo, 0.0, 1.0), clip(x.hi, 0.0, 1.0)
    return Range(x.dtype, least(lo, hi), greatest(lo, hi), nan=x.nan)


@model("binary_cross_entropy", Trait.ELEMENTWISE_LOSS)
def binary_cross_entropy(
    op: Call, x: Range, target: Range, weight: Range | None = None, reduction: int = MEAN
) -> Range:
    _map_axes(op, reduction, x, target, weight)
    p, t = aligned(_check_probability(op, x, 0), _check_probability(op, target, 1))

    def loss(share: Array, if_one: Array, if_zero: Array) -> Array:
        return share * least(-np.log(if_one), _LOG_FLOOR) + (1 - share) * least(
            -np.log1p(-if_zero), _LOG_FLOOR
        )

    lo, hi = (
        least(loss(t.lo, p.hi, p.lo), loss(t.hi, p.hi, p.lo)),
        greatest(loss(t.lo, p.lo, p.hi), loss(t.hi, p.lo, p.hi)),
    )
    ulps = 8 * op.dtype.eps / op.dtype.opmath.eps
    losses = op.step(op.dtype).floats(
        lo, hi, nan=p.nan | t.nan, ulps=ulps, error=op.dtype.eps, limits=(0.0, np.inf)
    )
    return reduced(op, _weighted(op, losses, weight), x, reduction)


@model("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    op: Call, grad: Range, x: Range, target: Range, weight: Range | None = None, reduction: int = MEAN
) -> Range:
    _map_axes(op, NONE, grad, x, target, weight)
    # The forward op has raised for anything outside [0, 1].
    ends = [np.clip(end, 0.0, 1.0) for end in (x.min, x.max)]
    variance = op.dtype.round(max(min(end * (1 - end) for end in ends), _VARIANCE_FLOOR))
    unscaled = product(size_of(grad), 1 / max(variance, op.dtype.smallest), size_of(weight))
    size = unscaled * share_of_each(op.count(x), reduction)
    peak = max(unscaled, size_of(grad) / max(variance, op.dtype.smallest))
    return within(
        op, size, grad, x, target, weight, peak=peak, narrow_sums=True, wild=variance == 0 and op.proving
    )


def _softplus(x: Range) -> Range:
    lo, hi = np.logaddexp(0, x.lo), pick(x.has_finite, np.logaddexp(0, x.hi), -INF)
    lo, hi = pick(x.ninf, 0.0, lo), pick(x.ninf, greatest(hi, 0.0), hi)
    return Range(FLOAT64, lo, hi, nan=x.nan, pinf=x.pinf)


@model("binary_cross_entropy_with_logits", Trait.ELEMENTWISE_LOSS, Trait.TAKES_LOGITS)
def binary_cross_entropy_with_logits(
    op: Call,
    x: Range,
    target: Range,
    weight: Range | None = None,
    pos_weight: Range | None = None,
    reduction: int = MEAN,
) -> Range:
    _map_axes(op, reduction, x, target, weight, pos_weight)
    exact, step = op.step(FLOAT64), op.step(op.dtype)
    t = convert(exact, target)
    positive = t if pos_weight is None else mul(exact, t, convert(exact, pos_weight))
    negative = sub(exact, between(1.0, 1.0), t)
    terms = Terms.of_products(op, _softplus(x), negative).plus(
        op, Terms.of_products(op, _softplus(negated(x)), positive)
    )
    is_mix = pos_weight is None and target.min >= 0 and target.max <= 1 and target.is_finite
    if is_mix:
        terms.gain_hi = least(terms.gain_hi, np.logaddexp(0, size_of(x)))
    # The kernel subtracts the log-sigmoid from (1 - target) * x, which cancels for negative x.
    if anywhere(x.inf):
        op.flag(Hazard.INVALID, x.inf, x.is_only(-np.inf))
    scale = (size_of(x) + 1) * (1 if is_mix else (size_of(target) + 1) * (size_of(pos_weight) + 1))
    terms.peak, terms.nan = 0.0 if is_mix else scale, terms.nan | anywhere(x.inf)
    if op.proving and not (x.is_finite and positive.is_finite):
        terms.nan = terms.pinf = terms.ninf = np.True_
    losses = terms.rounded(step, narrow_sums=True, error=4 * op.dtype.eps * scale)
    if is_mix:
        losses = losses.but(lo=greatest(losses.lo, 0.0))
    return reduced(op, _weighted(op, losses, weight), _larger(x, target), reduction)


@model("soft_margin_loss", Trait.ELEMENTWISE_LOSS)
def soft_margin_loss(op: Call, x: Range, target: Range, reduction: int = MEAN) -> Range:
    """The kernel computes log(1 + exp(-x * target)) just so, and overflows with the exponential."""
    _map_axes(op, reduction, x, target)
    step = op.step(op.dtype)
    margin = mul(step, negated(x), convert(op, target))
    ulps = 4 * op.dtype.eps / op.dtype.opmath.eps
    grown = step.floats(
        pick(margin.ninf, 0.0, np.exp(margin.lo)),
        np.exp(margin.hi),
        nan=margin.nan,
        pinf=margin.pinf,
        ulps=ulps,
        explosive=True,
    )
    lo, hi = np.log1p(grown.lo), pick(grown.has_finite, np.log1p(grown.hi), -INF)
    losses = step.floats(lo, hi, nan=grown.nan, pinf=grown.pinf, ulps=ulps)
    return reduced(op, losses, _larger(x, target), reduction)


@model("soft_margin_loss_backward")
def soft_margin_loss_backward(op: Call, grad: Range, x: Range, target: Range, reduction: int) -> Range:
    _map_axes(op, NONE, grad, x, target)
    margin = mul(op.step(FLOAT64, quiet=True), negated(x), target)
    overflows = np.exp(margin.max * (1 + op.dtype.eps)) * max(size_of(target), 1) * 1.1 > op.dtype.max
    size = product(size_of(grad), size_of(target), share_of_each(op.count(x), reduction))
    return within(op, size, grad, margin, narrow_sums=True, wild=overflows)
