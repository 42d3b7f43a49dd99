"""Batch normalisation, by the statistics of the batch or by running ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from fxlint.domain.arrays import anywhere, greatest, pick
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, union
from fxlint.ops.arithmetic import negated
from fxlint.ops.call import Call, Result
from fxlint.ops.curves import or_anything
from fxlint.ops.estimates import (
    keeps_axes,
    output,
    per_channel,
    product,
    silent_output,
    size_of,
    with_rest_unknown,
    within,
)
from fxlint.ops.normalization import Standardized, gradients, standardize
from fxlint.ops.table import model
from fxlint.ops.terms import Terms
from fxlint.ops.traits import Trait


def _other_axes(x: Range) -> list[int]:
    return [0, *range(2, len(x.shape))]


def _channels(op: Call, x: Range, eps: float) -> Standardized:
    axes = _other_axes(x)
    count = op.count(x, axes)
    return standardize(op, x, keeps_axes(op, x, 1), axes, count, eps, (count[1] + 8) * op.dtype.opmath.eps)


def _as_vector(x: Range, like: Range) -> Range:
    return x.but(shape=like.shape).rearranged(np.ravel)


def _running_scale(op: Call, variance: Range, eps: float, operand: int) -> Range:
    """1 / sqrt(variance + eps)."""
    floor = op.dtype.opmath.round(np.float64(eps))
    lo, hi = variance.lo + floor, variance.hi + floor
    if op.proving:
        lo = lo - pick(variance.lo < 0, floor * op.dtype.eps, 0.0)
    negative, zero = (lo < 0) | variance.ninf, (lo <= 0) & (hi >= 0)
    op.flag(Hazard.OUT_OF_DOMAIN, negative, hi < 0, operand, reach=np.min(lo), limit=0)
    op.flag(Hazard.ZERO_DIVISOR, zero, (lo == 0) & (hi == 0), operand)
    least_scale = pick(variance.pinf, 0.0, pick(hi > 0, 1 / np.sqrt(hi), INF))
    most_scale = pick(
        hi > 0, 1 / np.sqrt(greatest(lo, op.dtype.opmath.smallest)), pick(variance.pinf, 0.0, -INF)
    )
    share = 4 * op.dtype.eps * op.proving
    return Range(
        FLOAT64, least_scale * (1 - share), most_scale * (1 + share), nan=variance.nan | negative, pinf=zero
    )


def _by_running_statistics(
    op: Call, x: Range, weight: Range | None, bias: Range | None, mean: Range, variance: Range, eps: float
) -> Range:
    op.map_axes(x, ((axis,) for axis in range(len(x.shape))))
    trailing = len(x.shape) - 2
    mean, variance = per_channel(mean, trailing), per_channel(variance, trailing)
    reciprocal = scale = _running_scale(op, variance, eps, operand=4)
    if weight is not None:
        scale = Terms.of_products(op, reciprocal, weight).rounded(op.step())
    if not op.proving:
        centred = Terms.of(op, x).plus(op, negated(mean)).rounded(op.step(FLOAT64))
        return Terms.of_products(op, centred, scale).plus(op, bias).rounded(op)
    # Kernels scale the input and the mean apart, so that the error grows with each of them.
    terms = Terms.of_products(op, x, scale).plus(op, Terms.of_products(op, negated(mean), scale))
    terms.peak = (size_of(x) + size_of(mean)) * max(size_of(reciprocal), size_of(scale), 1)
    terms.leverage = size_of(weight)
    result = terms.plus(op, bias).rounded(op)
    if scale.is_finite:
        return result
    return union(result, Range.anything(op.dtype).only_where(scale.has_nonfinite))


def _unused(op: Call, result: Result) -> Range:
    is_unknown = op.proving and 0 not in result.shape
    return Range.anything(result.dtype) if is_unknown else Range.exactly(result.dtype, 0)


def _batch_norm(
    op: Call,
    x: Range,
    weight: Range | None,
    bias: Range | None,
    mean: Range | None,
    variance: Range | None,
    training: bool,
    eps: float,
) -> list[Range | None]:
    for parameter in (weight, bias, mean, variance):
        if parameter is not None:
            op.map_axes(parameter, [(1,)])
    weight, bias = (each and per_channel(each, len(x.shape) - 2) for each in (weight, bias))
    if not training and mean is not None and variance is not None:
        result = _by_running_statistics(op, x, weight, bias, mean, variance, eps)
        # The saved statistics are empty or unused.
        return [result, *(_unused(op, each) if each else None for each in op.results[1:])]
    channels = _channels(op, x, eps)
    saved = channels.mean(silent_output(op, 1)), channels.reciprocal_deviation(silent_output(op, 2))
    result = channels.result(op, weight, bias, folds_scale=True)
    # The CPU kernel reads back the scale that it saves, which a tiny epsilon takes past float16.
    result = or_anything(result, op.proving & (channels.scale[1] > saved[1].dtype.max))
    return with_rest_unknown(op, result, *(_as_vector(each, x) for each in saved))


@model(
    "native_batch_norm",
    "_native_batch_norm_legit",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    Trait.NORMALIZATION,
)
def batch_norm(
    op: Call,
    x: Range,
    weight: Range | None,
    bias: Range | None,
    mean: Range | None,
    variance: Range | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Range | None]:
    return _batch_norm(op, x, weight, bias, mean, variance, training, eps)


@model("_native_batch_norm_legit.no_stats", Trait.NORMALIZATION)
def batch_norm_without_statistics(
    op: Call, x: Range, weight: Range | None, bias: Range | None, training: bool, momentum: float, eps: float
) -> list[Range | None]:
    return _batch_norm(op, x, weight, bias, None, None, training, eps)


@model(
    "_native_batch_norm_legit_no_training",
    "_batch_norm_no_update",
    "_batch_norm_with_update",
    Trait.NORMALIZATION,
)
def batch_norm_in_one_mode(
    op: Call,
    x: Range,
    weight: Range | None,
    bias: Range | None,
    mean: Range | None,
    variance: Range | None,
    momentum: float,
    eps: float,
) -> list[Range | None]:
    return _batch_norm(op, x, weight, bias, mean, variance, "with_update" in op.name, eps)


@model("_native_batch_norm_legit_functional", Trait.NORMALIZATION)
def functional_batch_norm(
    op: Call,
    x: Range,
    weight: Range | None,
    bias: Range | None,
    mean: Range,
    variance: Range,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Range | None]:
    """The last two results are the new running statistics."""
    results = _batch_norm(op, x, weight, bias, mean, variance, training, eps)
    if not training:
        return [*results[:-2], mean, variance]
    channels = _channels(op.step(quiet=True), x, eps)
    wild = anywhere(channels.wild)
    # The unbiased variance is at most twice the plain one.
    fresh_variance = Range(
        FLOAT64,
        0.0,
        min(2 * np.max(channels.variance), FLOAT64.max),
        nan=wild or channels.count[0] < 2,
        pinf=wild,
    )
    fresh = channels.mean(op.step(quiet=True)).merged(), fresh_variance
    updated = []
    for position, old, new in zip((-2, -1), (mean, variance), fresh, strict=True):
        step = output(op, len(results) + position)
        kept = Terms.of(step, old).times(Range.exactly(FLOAT64, 1 - momentum))
        updated.append(
            kept.plus(step, Terms.of(step, new).times(Range.exactly(FLOAT64, momentum))).rounded(step)
        )
    return [*results[:-2], *updated]


@model("_batch_norm_with_update_functional", Trait.NORMALIZATION)
def functional_training_batch_norm(
    op: Call,
    x: Range,
    weight: Range | None,
    bias: Range | None,
    mean: Range,
    variance: Range,
    momentum: float,
    eps: float,
) -> list[Range | None]:
    return functional_batch_norm(op, x, weight, bias, mean, variance, True, momentum, eps)


@model("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    op: Call,
    grad: Range,
    x: Range,
    weight: Range | None,
    running_mean: Range | None,
    running_variance: Range | None,
    mean: Range | None,
    scale: Range | None,
    training: bool,
    eps: float,
    *_: Any,
) -> Any:
    count = op.count(x, _other_axes(x))[1]
    if training and scale is not None:
        keeps_axes(op, grad, 1)
        return gradients(op, grad, x, mean, scale, weight, count, count)
    if running_variance is None:
        return op.anything()
    op.map_axes(grad, ((axis,) for axis in range(len(x.shape))))
    scale = _running_scale(op.step(quiet=True), running_variance.merged(), eps, operand=4)
    incoming, largest = size_of(grad), size_of(scale)
    moment = product(count, incoming, size_of(x) + size_of(running_mean, 0))
    peak = max(incoming, size_of(weight)) * largest
    return [
        within(output(op, 0), product(incoming, largest, size_of(weight)), grad, scale, weight, peak=peak),
        within(
            output(op, 1), product(moment, largest), grad, x, running_mean, scale,
            count=count, peak=max(moment, size_of(x) + size_of(running_mean, 0)),
        ),
        within(output(op, 2), product(count, incoming), grad, count=count),
    ]  # fmt: skip


@model("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def cudnn_batch_norm_backward(
    op: Call,
    x: Range,
    grad: Range,
    weight: Range,
    running_mean: Range | None,
    running_variance: Range | None,
    mean: Range | None,
    scale: Range | None,
    eps: float,
    *_: Any,
) -> Any:
    return batch_norm_backward(op, grad, x, weight, running_mean, running_variance, mean, scale, True, eps)
