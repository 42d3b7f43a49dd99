"""Layers that normalise by statistics of their own input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, Array, anywhere, greatest, least, pick
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range
from fxlint.domain.sizes import Size, Span
from fxlint.ops.call import Call
from fxlint.ops.estimates import (
    keeps_axes,
    mixes_last,
    output,
    per_channel,
    product,
    silent_output,
    size_of,
    within,
)
from fxlint.ops.table import model
from fxlint.ops.terms import Terms, blend
from fxlint.ops.traits import Trait


@dataclass(frozen=True)
class Standardized:
    """Groups of values, less their mean and over their deviation."""

    values: Range
    """What each group holds."""
    count: Span
    scores: Range
    scale: tuple[Array, Array]
    """Bounds on the reciprocal of the deviation."""
    variance: Array
    wild: Array
    """Where the statistics can be NaN or inf."""

    def result(self, op: Call, weight: Range | None, bias: Range | None, folds_scale: bool = False) -> Range:
        """With `folds_scale`, a kernel multiplies the weight by the scale before it centres the values."""
        terms = Terms.of(op, self.scores) if weight is None else Terms.of_products(op, self.scores, weight)
        if folds_scale and op.proving:
            terms.peak = product(2 * size_of(self.values) + 1, arrays.highest(self.scale[1]), size_of(weight))
        return terms.plus(op, bias).rounded(op)

    def mean(self, op: Call) -> Range:
        centre = blend(op, self.values, self.count[1])
        centre.nan, centre.pinf, centre.ninf = (
            flag | self.wild for flag in (centre.nan, centre.pinf, centre.ninf)
        )
        return centre.rounded(op, error=self.values.magnitude * op.dtype.opmath.eps * 4)

    def reciprocal_deviation(self, op: Call) -> Range:
        lo, hi = self.scale
        if not op.proving:
            # Only CPU kernels save it in 16 bits, and only the backward pass reads it.
            lo, hi = least(lo, op.dtype.max), least(hi, op.dtype.max)
        return op.floats(pick(self.wild, 0.0, lo), hi, nan=self.wild, pinf=self.wild & op.proving, ulps=8)


def standardize(
    op: Call, x: Range, values: Range, axes: Sequence[int], count: Span, eps: float, drift: float
) -> Standardized:
    """Standardize groups that each lie along some axes of `x` and hold some of `values`.

    For nearly equal values, kernels compute a variance that is too small or a mean that is off, so that
    large ones give scores far past sqrt(n). `drift` bounds that error as a share of their size.
    """
    wide, most = op.dtype.opmath, max(count[1], 1)
    spread, size = greatest(values.hi - values.lo, np.float64(0)), values.magnitude
    floor = wide.round(np.float64(eps))
    if op.proving:
        spread = spread + (most + 8) * wide.eps * size
    variance = spread * spread / (1 if op.proving else 4) + (drift * size) ** 2 * op.proving
    largest_scale = 1 / np.sqrt(floor if floor > 0 else wide.smallest)
    score = np.sqrt(np.float64(most - 1))
    if op.proving:
        score = np.sqrt(np.float64(most)) * (1 + (most + 8) * wide.eps + product(drift, size, largest_scale))
        # Kernels scale the value and the mean before they subtract them.
        score = score + product(2 * wide.eps, size, largest_scale)
    score = least(score, spread * largest_scale)

    nan = values.has_nonfinite
    if anywhere(values.inf):
        op.flag(Hazard.INVALID, values.inf, _any_along(x, ~x.has_finite & ~x.nan, axes))
    if floor <= 0:
        can_be_equal = op.proving or bool(np.min(_gap_between(x, axes)) <= 0)
        op.flag(Hazard.ZERO_DIVISOR, can_be_equal, (spread == 0) & values.has_finite)
        nan = nan | can_be_equal
    overflows = NO
    if op.may_overflow:
        reach = (2 * size) ** 2 * most if op.proving else variance
        if anywhere(overflows := reach > wide.max):
            op.flag(Hazard.OVERFLOW, overflows, reach=np.max(reach), limit=wide.max)
    wild = nan | overflows

    lo, hi = -score, score
    if not op.proving and anywhere(nan):
        spoilt = _any_along(x, ~x.has_finite, axes) | ((spread == 0) & (floor <= 0))
        lo, hi = pick(spoilt, INF, lo), pick(spoilt, -INF, hi)
    infinite = wild & op.proving
    scores = Range(
        FLOAT64, greatest(lo, FLOAT64.min), least(hi, FLOAT64.max), nan=wild, pinf=infinite, ninf=infinite
    )
    scale = (least(1 / np.sqrt(variance + floor), largest_scale), largest_scale)
    return Standardized(values, count, scores, scale, variance, wild)


def _any_along(x: Range, flag: Array, axes: Sequence[int]) -> Array:
    """Whether a flag holds somewhere in each group; without axes, whether it holds in all of `x`."""
    if not arrays.varies(flag):
        return flag
    return arrays.with_rank(flag, len(x.shape)).any(tuple(axes), keepdims=True) if axes else flag.all()


def _gap_between(x: Range, axes: Sequence[int]) -> Array:
    """How far apart the values of each group must be."""
    lo, hi = (arrays.with_rank(end, len(x.shape)) for end in (x.lo, x.hi))
    return lo.max(tuple(axes), keepdims=True) - hi.min(tuple(axes), keepdims=True)


def _map_parameters(op: Call, axes: Sequence[int], *parameters: Range | None) -> None:
    for parameter in parameters:
        if parameter is not None:
            op.map_axes(parameter, ((axis,) for axis in axes))


def layer_standardized(op: Call, x: Range, rank: int, eps: float) -> Standardized:
    axes = range(len(x.shape) - rank, len(x.shape))
    count = op.count(x, axes)
    # Running means are exact for equal values, and unequal 16-bit values lie far apart in float32.
    drift = (min(count[1], 64) + 8) * op.dtype.eps if x.dtype.opmath is x.dtype else 0.0
    return standardize(op, x, mixes_last(op, x, rank), axes, count, eps, drift)


@model("native_layer_norm", Trait.NORMALIZATION)
def layer_norm(
    op: Call, x: Range, shape: Sequence[Size], weight: Range | None, bias: Range | None, eps: float
) -> list[Range]:
    _map_parameters(op, range(len(x.shape) - len(shape), len(x.shape)), weight, bias)
    rows = layer_standardized(op, x, len(shape), eps)
    mean, scale = rows.mean(silent_output(op, 1)), rows.reciprocal_deviation(silent_output(op, 2))
    return [rows.result(op, weight, bias), mean, scale]


@model("native_group_norm", Trait.NORMALIZATION)
def group_norm(
    op: Call,
    x: Range,
    weight: Range | None,
    bias: Range | None,
    n: Any,
    c: Any,
    area: Any,
    groups: Any,
    eps: float,
) -> list[Range]:
    _map_parameters(op, [1], weight, bias)
    fewest, most = op.count(x, range(1, len(x.shape)))
    count = (fewest // groups, most // groups) if isinstance(groups, int) else (1, most)
    # The channels-last kernel subtracts the squared mean from the mean square.
    drift = math.sqrt((count[1] + 8) * op.dtype.opmath.eps)
    sets = standardize(op, x, keeps_axes(op, x, 0), (), count, eps, drift)
    weight, bias = (each and per_channel(each, len(x.shape) - 2) for each in (weight, bias))
    statistics = sets.mean(silent_output(op, 1)), sets.reciprocal_deviation(silent_output(op, 2))
    return [sets.result(op, weight, bias, folds_scale=True), *(each.merged() for each in statistics)]


@model("_fused_rms_norm", Trait.NORMALIZATION)
def rms_norm(
    op: Call, x: Range, shape: Sequence[Size], weight: Range | None, eps: float | None
) -> list[Range]:
    axes = range(len(x.shape) - len(shape), len(x.shape))
    _map_parameters(op, axes, weight)
    floor = op.dtype.opmath.round(np.float64(op.dtype.opmath.eps if eps is None else eps))
    most, rows = op.count(x, axes)[1], mixes_last(op, x, len(shape))
    scores, scale = _over_norm(op, x, rows, most, floor, math.sqrt(most), operand=0)
    terms = Terms.of(op, scores) if weight is None else Terms.of_products(op, scores, weight)
    wild = anywhere(scores.nan)
    return [terms.rounded(op), silent_output(op, 1).floats(0.0, scale, nan=wild, pinf=wild, ulps=8)]


def _over_norm(
    op: Call, x: Range, rows: Range, count: int, floor: Any, most: float, operand: int
) -> tuple[Range, Any]:
    """`x` over a root of its squares and a floor, which is at most `most`; and the largest such scale."""
    wide = op.dtype.opmath
    scale = 1 / np.sqrt(floor if floor > 0 else wide.smallest / max(count, 1))
    nan = rows.has_nonfinite
    if anywhere(rows.inf):
        op.flag(Hazard.INVALID, rows.inf, ~rows.has_finite & ~rows.nan, operand)
    vanishes = NO
    if floor <= 0:
        tiny = math.sqrt(wide.smallest_normal * count) * op.proving
        vanishes = ((rows.lo <= tiny) & (rows.hi >= -tiny)) & bool(np.min(np.maximum(x.lo, -x.hi)) <= tiny)
        op.flag(Hazard.ZERO_DIVISOR, vanishes, rows.is_only(0), operand)
    if op.proving:
        # Squares that underflow are missing from the norm.
        most *= (1 + (count + 8) * wide.eps + 2 * op.dtype.eps) * (1 if floor >= wide.smallest_normal else 2)
    lo, hi = (
        pick(x.has_negative, -least(most, x.magnitude * scale), 0.0),
        pick(x.has_positive, least(most, x.magnitude * scale), 0.0),
    )
    if not op.proving and anywhere(empty := ~x.has_finite | (rows.is_only(0) & vanishes)):
        lo, hi = pick(empty, INF, lo), pick(empty, -INF, hi)
    infinite = vanishes & op.proving
    return Range(FLOAT64, lo, hi, nan=nan | vanishes, pinf=infinite, ninf=infinite), scale


@model("_weight_norm_interface", Trait.NORMALIZATION)
def weight_norm(op: Call, direction: Range, length: Range, dim: int = 0) -> list[Range]:
    dim %= len(direction.shape)
    rows = keeps_axes(op, direction, dim)
    count = op.count(direction, [axis for axis in range(len(direction.shape)) if axis != dim])[1]
    unit, scale = _over_norm(op, direction, rows, count, 0.0, 1.0, operand=0)
    terms = Terms.of_products(op, unit, length)
    nearest = np.min(np.maximum(rows.lo, -rows.hi))
    terms.peak = product(size_of(length), max(1 / nearest if nearest > 0 else scale, size_of(rows)))
    norm = size_of(rows) * math.sqrt(count)
    norms = within(silent_output(op, 1), norm, direction, count=count, peak=norm * norm, signed=False)
    return [terms.rounded(op), norms]


@model("_weight_norm_interface_backward")
def weight_norm_backward(
    op: Call, grad: Range, direction: Range, length: Range, norms: Range, dim: int
) -> list[Range]:
    dim %= len(direction.shape)
    count = op.count(direction, [axis for axis in range(len(direction.shape)) if axis != dim])[1]
    nearest, size = np.float64(norms.min), size_of(direction)
    if not op.proving and nearest <= 0:
        # The forward op answers for a direction of 0; an ordinary one is about as long as its largest part.
        nearest = size or np.float64(1)
    nearest = max(nearest, np.float64(0))
    unit = size / nearest if op.proving else 1 / math.sqrt(max(count, 1))
    to_length = product(count, size_of(grad), unit)
    to_direction = product(size_of(length), 1 / nearest, size_of(grad) + product(to_length, unit))
    peak = product(max(count * size_of(grad), 1), max(size, 1), max(size_of(length), 1), max(nearest**-3, 1))
    sources = grad, direction, length, norms
    return [
        within(output(op, position), bound, *sources, count=count, peak=peak, wild=nearest == 0)
        for position, bound in enumerate((to_direction, to_length))
    ]


def gradients(
    op: Call,
    grad: Range,
    x: Range,
    mean: Range | None,
    scale: Range,
    weight: Range | None,
    group: int,
    shared: int,
) -> list[Range]:
    """The gradients of input, weight and bias, for groups of one size and parameters shared by another."""
    incoming, largest, deviation = size_of(grad), size_of(scale), size_of(x) + size_of(mean, 0)
    score = product(deviation, largest)
    # With true statistics the scores have a mean square of 1, but a proof cannot count on those.
    pull = score * score
    if not op.proving:
        score = pull = min(score, math.sqrt(group))
    weighted = product(incoming, size_of(weight))
    peak: float = (
        max(group, shared)
        * max(incoming, weighted, 1)
        * max(deviation, 1) ** 2
        * max(largest, size_of(weight), 1) ** 3
    )
    if not op.proving:
        # The scale is large only for nearly equal values, whose deviation is then a rounding error.
        peak = peak * op.dtype.opmath.eps / max(group, shared, 1)
    sources = grad, x, mean, scale, weight
    sizes = product(weighted, largest, 2 + pull), product(shared, incoming, score)
    results = [
        within(output(op, 0), sizes[0], *sources, count=group, peak=peak),
        within(output(op, 1), sizes[1], *sources[:4], count=shared, peak=peak),
        Terms.of(op, grad.merged(), (0, shared)).rounded(output(op, 2), narrow_sums=True)
        if op.results[2:]
        else None,
    ]
    return [each for each in results if each is not None]


@model("native_layer_norm_backward")
def layer_norm_backward(
    op: Call,
    grad: Range,
    x: Range,
    shape: Sequence[Size],
    mean: Range | None,
    scale: Range,
    weight: Range | None,
    *_: Any,
) -> list[Range]:
    mixes_last(op, grad, len(shape))
    split = len(x.shape) - len(shape)
    group, shared = op.count(x, range(split, len(x.shape)))[1], op.count(x, range(split))[1]
    return gradients(op, grad, x, mean, scale, weight, group, shared)


@model("_fused_rms_norm_backward")
def rms_norm_backward(
    op: Call,
    grad: Range,
    x: Range,
    shape: Sequence[Size],
    scale: Range,
    weight: Range | None,
    output_mask: Any,
) -> list[Range]:
    return layer_norm_backward(op, grad, x, shape, None, scale, weight)


@model("native_group_norm_backward")
def group_norm_backward(
    op: Call,
    grad: Range,
    x: Range,
    mean: Range,
    scale: Range,
    weight: Range | None,
    n: Any,
    c: Any,
    area: Any,
    groups: Any,
    output_mask: Any,
) -> list[Range]:
    keeps_axes(op, grad, 0)
    group = op.count(x, range(1, len(x.shape)))[1] // (groups if isinstance(groups, int) else 1)
    return gradients(op, grad, x, mean, scale, weight, group, op.count(x, [0, *range(2, len(x.shape))])[1])
