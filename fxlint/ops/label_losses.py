"""Losses whose targets are class labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, anywhere, everywhere, floats, greatest, least, pick
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, union
from fxlint.domain.sizes import Size, Span
from fxlint.ops.addressing import check_index
from fxlint.ops.arithmetic import negated
from fxlint.ops.call import Call
from fxlint.ops.casts import as_range
from fxlint.ops.estimates import (
    or_zero,
    product,
    silent_output,
    size_of,
    with_rest_unknown,
    within,
)
from fxlint.ops.losses import MEAN, NONE, SUM, share_of_each
from fxlint.ops.table import model
from fxlint.ops.terms import Terms, between, blend
from fxlint.ops.traits import Trait


def _check_labels(op: Call, labels: Range, classes: Size, ignored: Any) -> None:
    """Check the labels other than the ignored one."""
    lo, hi = labels.lo, labels.hi
    last = op.span(classes)[1] - 1
    if op.proving:
        lo, hi = pick(lo == ignored, ignored + 1, lo), pick(hi == ignored, ignored - 1, hi)
    else:
        # The ends of [-100, 9] are evidence for -100 and for 9, and none for -99.
        lo, hi = (
            pick(lo == ignored, greatest(least(hi, 0), lo), lo),
            pick(hi == ignored, least(greatest(lo, last), hi), hi),
        )
    only_ignored = labels.is_only(ignored)
    lo, hi = pick(only_ignored, 0, lo), pick(only_ignored, 0, hi)
    symbolic = labels.symbolic and (arrays.lowest(lo), labels.symbolic[1])
    check_index(
        op, Range(labels.dtype, lo, hi, symbolic=symbolic, shape=labels.shape), classes, 1, negative_ok=False
    )


def _of_labelled_class(x: Range, labels: Range) -> Range:
    """For each label, what `x` holds for the classes that it can name."""
    if not x.layout:
        return x
    axis, rank = min(1, len(x.shape) - 1), len(x.shape)
    layout = (1,) * (rank - len(x.layout)) + x.layout
    if (
        layout[axis] > 1
        and rank > 1
        and math.prod(labels.layout) * math.prod(layout) <= arrays.MAX_POSITIONS << 6
    ):
        classes = np.arange(layout[axis]).reshape(-1, *(1,) * (rank - 2))
        lo, hi = (np.expand_dims(arrays.with_rank(end, rank - 1), 1) for end in (labels.lo, labels.hi))
        last = layout[axis] - 1
        x = x.only_where((classes >= np.clip(lo, 0, last)) & (classes <= np.clip(hi, 0, last)))
    return x.merged([axis]).rearranged(lambda bound: bound.squeeze(axis))


def _weights_of(labels: Range, weight: Range | None) -> Range:
    """The weights of the classes that the labels can name."""
    if weight is None:
        return Range.exactly(FLOAT64, 1.0)
    if not weight.layout:
        return weight
    first, last = (min(max(end, 0), weight.layout[0] - 1) for end in (labels.min, labels.max))
    return weight.rearranged(lambda bound: bound[first : last + 1]).merged()


def _total_weight(op: Call, weights: Range, counted: Span) -> Range:
    step = silent_output(op, 1)
    if not op.proving:
        # Only the backward pass reads it, and only a CPU kernel adds it up in 16 bits.
        step.relational_bound = (step.dtype.min, step.dtype.max)
    return Terms.of(step, weights, counted).rounded(step, narrow_sums=True)


@model("nll_loss_forward", "nll_loss2d_forward", Trait.PARTIAL, Trait.TOTAL, Trait.LOSS)
def nll_loss(
    op: Call, x: Range, labels: Range, weight: Range | None, reduction: int, ignore_index: Any
) -> list[Range]:
    rank, ignored = len(x.shape), as_range(ignore_index).min
    is_kept = reduction == NONE and rank > 1
    op.map_axes(x, ((max(axis - 1, 0),) if is_kept and axis != 1 else None for axis in range(rank)))
    op.map_axes(labels, ((axis,) if is_kept else None for axis in range(len(labels.shape))))
    _check_labels(op, labels, x.shape[min(1, rank - 1)], ignored)

    can_skip, can_count = labels.contains(ignored), ~labels.is_only(ignored)
    losses = negated(_of_labelled_class(x, labels)).only_where(can_count).but(shape=labels.shape)
    weights = _weights_of(labels, weight)
    fewest, most = op.count(labels)
    counted = (int(fewest * (1 - np.mean(can_skip)) + 0.5), int(most * np.mean(can_count) + 0.5))
    total_weight = _total_weight(op, weights, counted)

    if is_kept:
        each = Terms.of_products(op, losses, weights, operands=(0, 2)).rounded(op).only_where(can_count)
        if anywhere(can_skip):
            op.propose(0, "the loss for an ignored label is 0")
        return [union(each, Range.exactly(op.dtype, 0).only_where(can_skip)), or_zero(total_weight)]
    if reduction != MEAN:
        summed = Terms.of_products(op, losses.merged(), weights, counted, (0, 2))
        return [summed.rounded(op, narrow_sums=True), total_weight]
    op.flag(Hazard.EMPTY, counted[0] == 0, counted[1] == 0, operand=1, limit=1)
    if counted[1] == 0:
        return [Range.exactly(op.dtype, np.nan), total_weight]
    return [_weighted_mean(op, losses.merged(), weight and weights, counted), total_weight]


def _weighted_mean(op: Call, losses: Range, weights: Range | None, counted: Span) -> Range:
    share, nan, peak = (1.0, 1.0), counted[0] == 0, size_of(losses)
    if weights is not None:
        can_cancel = bool(weights.has_positive & weights.has_negative)
        op.flag(Hazard.ZERO_DIVISOR, weights.has_zero | can_cancel, weights.is_only(0), operand=2)
        if weights.is_only(0):
            return Range.exactly(op.dtype, np.nan)
        if op.proving and (can_cancel or not weights.is_finite):
            return Range.anything(op.dtype)
        if op.proving and max(weights.lo, -weights.hi) < op.dtype.eps:
            # A product with a tiny weight rounds to anything from 0 to twice itself.
            share = (0.0, 2.0)
        nan = nan or bool(weights.has_zero | weights.has_nonfinite)
    terms = blend(op, losses, 2 * counted[1], share)
    terms.nan, terms.peak = terms.nan | nan, product(counted[1], max(peak, 1), size_of(weights))
    terms.leverage = 0.0 if weights is None else 1 / op.dtype.eps
    return terms.rounded(op, narrow_sums=True)


@model("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    op: Call,
    grad: Range,
    x: Range,
    labels: Range,
    weight: Range | None,
    reduction: int,
    ignore_index: Any,
    total_weight: Range,
) -> Range:
    op.map_axes(grad, ((axis + (axis > 0),) for axis in range(len(grad.shape))))
    if everywhere(labels.is_only(as_range(ignore_index).min)):
        return Range.exactly(op.dtype, 0)
    weights = _weights_of(labels, weight)
    peak, nan = 0.0, NO
    if reduction == MEAN:
        # A label that counts has its own weight in the total.
        lightest = max(weights.lo, -weights.hi, 0.0)
        least_total = max(total_weight.lo, -total_weight.hi, lightest)
        if op.proving and not (lightest > 0 and weights.is_finite):
            return Range.anything(op.dtype)
        peak, nan = size_of(grad) / least_total, total_weight.nan | weights.has_nonfinite | weights.is_only(0)
        share = size_of(weights) / least_total if least_total else 1.0
        can_cancel = weights.has_positive & weights.has_negative
        weights = between(-share, share) if can_cancel else between(0.0, least(share, 1.0))
    terms = Terms.of_products(op, negated(grad.merged()), weights, (0, 1))
    terms.peak, terms.nan, terms.leverage = peak, terms.nan | nan, size_of(weight, 0)
    return terms.rounded(op, narrow_sums=True)


def _rows_reduced(op: Call, x: Range, size: Any, reduction: int, weight: Range | None = None) -> Range:
    """Means over the classes of each row, whose hinges add up to `size` at most."""
    fewest, most = op.count(x, range(len(x.shape) - 1))
    can_be_empty = reduction == MEAN and fewest == 0
    op.flag(Hazard.EMPTY, can_be_empty, most == 0, limit=1)
    classes = op.span(_classes(x))
    loss = size / max(classes[0], 1) * (most if reduction == SUM else 1)
    signed = weight is not None and not weight.is_nonnegative
    count = most * classes[1] ** 2
    return within(op, loss, x, weight, count=count, peak=size * most, signed=signed, wild=can_be_empty)


def _classes(x: Range) -> Size:
    return x.shape[-1] if x.shape else 1


def _widest_hinge(op: Call, x: Range, margin: float) -> Any:
    rounding = 4 * op.dtype.eps * (size_of(x) + abs(margin)) * op.proving
    return greatest(margin + x.max - x.min, np.float64(0)) + rounding


@model("multi_margin_loss", Trait.LOSS)
def multi_margin_loss(
    op: Call,
    x: Range,
    labels: Range,
    p: int = 1,
    margin: float = 1,
    weight: Range | None = None,
    reduction: int = MEAN,
) -> Range:
    check_index(op, labels, _classes(x), 1, negative_ok=False)
    size = product(op.span(_classes(x))[1], _widest_hinge(op, x, margin) ** p, max(size_of(weight), 1))
    return _rows_reduced(op, x, size, reduction, weight)


@model("multi_margin_loss_backward")
def multi_margin_loss_backward(
    op: Call,
    grad: Range,
    x: Range,
    labels: Range,
    p: int,
    margin: float,
    weight: Range | None = None,
    reduction: int = MEAN,
) -> Range:
    slope = 1.0 if p == 1 else 2 * _widest_hinge(op, x, margin)
    share = share_of_each(op.count(x, range(len(x.shape) - 1)), reduction)
    peak = product(slope, max(size_of(weight), 1))
    size = product(slope, size_of(weight), size_of(grad), share)
    return within(op, size, grad, x, weight, count=op.span(_classes(x))[1], peak=peak)


@model("multilabel_margin_loss_forward", Trait.LOSS)
def multilabel_margin_loss(op: Call, x: Range, labels: Range, reduction: int) -> list[Range]:
    _check_labels(op, labels, _classes(x), -1)
    size = product(op.span(_classes(x))[1] ** 2, _widest_hinge(op, x, 1))
    return [_rows_reduced(op, x, size, reduction), Range(op.dtype, 0.0, 1.0, whole=True)]


@model("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    op: Call, grad: Range, x: Range, labels: Range, reduction: int, is_target: Range
) -> Range:
    classes = op.span(_classes(x))[1]
    # A label that is listed many times is pushed up once for each.
    size = product(classes, size_of(grad), share_of_each(op.count(x, range(len(x.shape) - 1)), reduction))
    return within(op, size, grad, count=classes**2)


def _lengths(lengths: Range | Sequence[Any]) -> tuple[Any, Any]:
    if isinstance(lengths, Range):
        return floats(lengths.lo), floats(lengths.hi)
    each = [as_range(length) for length in lengths]
    return np.array([float(length.min) for length in each]), np.array([float(length.max) for length in each])


@model("_ctc_loss", Trait.LOSS)
def ctc_loss(
    op: Call,
    log_probs: Range,
    labels: Range,
    frames: Any,
    label_counts: Any,
    blank: int = 0,
    zero_infinity: bool = False,
) -> list[Range | None]:
    """The loss is inf where no alignment fits. `zero_infinity` is applied by a later `where`."""
    op.map_axes(log_probs, [None, (0,), None])
    (fewest_frames, most_frames), (fewest_labels, most_labels) = _lengths(frames), _lengths(label_counts)
    # A repeated label needs a blank before it, which ordinary data leaves room for.
    too_short = fewest_frames < (2 * most_labels - 1 if op.proving else most_labels)
    impossible = most_frames < fewest_labels
    infinite = too_short | anywhere(log_probs.ninf)
    if not zero_infinity:
        op.flag(Hazard.POLE, infinite, impossible, operand=0 if anywhere(log_probs.ninf) else 2)
    longest = op.span(log_probs.shape[0])[1]
    # Each frame has at most three ways on. Scores that are log-probabilities never add up to more than 1.
    lo = -longest * (max(log_probs.max, 0.0) + math.log(3) * op.proving)
    hi = longest * max(-log_probs.min, 0.0)
    overflows = op.proving and op.may_overflow and 2 * max(hi, -lo) > op.dtype.max
    wild = anywhere(log_probs.nan | log_probs.pinf) or overflows
    losses = op.floats(
        pick(impossible & (not op.proving), INF, lo),
        hi,
        nan=wild,
        pinf=infinite | wild,
        ninf=wild,
        ulps=4 * longest,
    )
    return with_rest_unknown(op, losses)


@model("_ctc_loss_backward")
def ctc_loss_backward(
    op: Call,
    grad: Range,
    log_probs: Range,
    labels: Range,
    frames: Any,
    label_counts: Any,
    losses: Range,
    log_alpha: Range,
    blank: int,
    zero_infinity: bool = False,
) -> Range:
    """A probability less the share of the alignments that pass through it."""
    longest = op.span(log_probs.shape[0])[1]
    # That share is the exponential of a difference of large sums.
    error = 8 * longest * longest * op.dtype.eps * (size_of(log_probs) + 2) * op.proving
    slope = np.exp(max(log_probs.max, 0.0)) + np.exp(error)
    wild = anywhere(losses.nan | losses.ninf | (losses.pinf & (not zero_infinity)))
    return within(op, product(slope, size_of(grad)), grad, log_probs, peak=slope, wild=wild)
