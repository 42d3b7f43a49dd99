"""Fake quantization: rounding to a grid of levels, in floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from fxlint.domain.arrays import NO, anywhere, clip, floats, greatest, least
from fxlint.domain.dtypes import FLOAT32
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, union
from fxlint.ops.arithmetic import absolute, mul, reround
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert
from fxlint.ops.estimates import or_zero, output, product, size_of, within
from fxlint.ops.table import model
from fxlint.ops.traits import Trait

_PER_TENSOR = "fake_quantize_per_tensor_affine_cachemask"
_PER_CHANNEL = "fake_quantize_per_channel_affine_cachemask"
_SWITCHED = "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams"
_LEARNABLE = ("_fake_quantize_learnable_per_tensor_affine", "_fake_quantize_learnable_per_channel_affine")
_OBSERVING = ("_fused_moving_avg_obs_fq_helper", "_fused_moving_avg_obs_fq_helper_functional")


_FALLBACK_SCALE = 0.1
"""What the fused observer takes for a scale that would be 0."""


def _on_grid(op: Call, x: Range, scale: Operand, zero_point: Operand, low: int, high: int) -> Range:
    """`(clamp(round(x / scale) + zero_point, low, high) - zero_point) * scale`."""
    op.map_axes(x, ((axis,) for axis in range(len(x.shape))))
    step = op.step(FLOAT32)
    spacing, zero = convert(step, as_range(scale).merged()), as_range(zero_point).merged()
    if not zero.is_finite:
        return Range.anything(op.dtype)
    # On the way, NaN and huge values are cast to integers, so a proof allows for any level.
    levels = Range(FLOAT32, low - floats(zero.max), high - floats(zero.min))
    grid = reround(op.step(FLOAT32, quiet=True), mul(step, levels, spacing), ulps=4)
    has_level_for_zero = zero.whole and low <= zero.min and zero.max <= high
    if op.proving or not (has_level_for_zero and x.is_finite and grid.is_finite):
        return reround(op, grid)
    op.propose(0, "fake quantization gives exactly 0 for a small value")
    # A value moves by at most half a step and at most its own size, or else towards 0.
    half_step = size_of(spacing) / 2
    lo = least(x.lo - least(half_step, -x.lo), 0.0) * (x.lo < 0)
    hi = greatest(x.hi + least(half_step, x.hi), 0.0) * (x.hi > 0)
    return op.floats(clip(lo, grid.min, grid.max), clip(hi, grid.min, grid.max))


def _switched(enabled: Range, if_on: Range, if_off: Range) -> Range:
    if not anywhere(enabled.has_nonzero):
        return if_off
    return union(if_on, if_off) if anywhere(enabled.has_zero) else if_on


def _mask(op: Call) -> Range:
    """Where the value was not clamped, which is where its gradient passes."""
    return output(op, 1).truth(True, True)


@model(_PER_TENSOR, _PER_CHANNEL, Trait.FAKE_QUANTIZER, saturates=True)
def fake_quantize(op: Call, x: Range, scale: Operand, zero_point: Operand, *rest: int) -> list[Range]:
    low, high = rest[-2:]
    return [_on_grid(op, x, scale, zero_point, low, high), _mask(op)]


@model(_SWITCHED, Trait.FAKE_QUANTIZER, saturates=True)
def fake_quantize_if_enabled(
    op: Call, x: Range, scale: Range, zero_point: Range, enabled: Range, low: int, high: int
) -> list[Range]:
    return [_switched(enabled, _on_grid(op, x, scale, zero_point, low, high), x), _mask(op)]


def _learnable_levels(op: Call, rest: tuple[Any, ...]) -> tuple[int, int, float]:
    """The least level, the greatest, and the factor on the gradients of the scale and the zero point."""
    low, high, *factor = rest[1:] if "per_channel" in op.name else rest
    return low, high, factor[0] if factor else 1.0


@model(*_LEARNABLE, Trait.FAKE_QUANTIZER, saturates=True)
def learnable_fake_quantize(op: Call, x: Range, scale: Range, zero_point: Range, *rest: Any) -> Range:
    low, high, _ = _learnable_levels(op, rest)
    ends = (clip(np.rint(end), low, high) for end in (zero_point.min, zero_point.max))
    zero = Range(FLOAT32, *ends, nan=anywhere(zero_point.has_nonfinite), whole=True)
    return _on_grid(op, x, scale, zero, low, high)


@model(*(f"{name}_backward" for name in _LEARNABLE))
def learnable_fake_quantize_backward(
    op: Call, gradient: Range, x: Range, scale: Range, zero_point: Range, *rest: Any
) -> list[Range]:
    low, high, factor = _learnable_levels(op, rest)
    count, spacing = op.count(x)[1], absolute(scale.merged())
    pull = product(count, size_of(gradient), abs(factor))
    # The slope for the scale is the rounding error over the scale, or a level where the value is clamped.
    op.flag(Hazard.ZERO_DIVISOR, spacing.has_zero, NO, operand=2)
    has_no_inverse = op.proving and spacing.min < FLOAT32.smallest_normal
    sources, levels = (gradient, x, scale, zero_point), high - low + 1
    peak = product(greatest(size_of(gradient), 1.0), levels, greatest(size_of(scale), 1.0))
    return [
        reround(output(op, 0), or_zero(gradient).but(nan=gradient.has_nonfinite)),
        within(output(op, 1), product(pull, levels), *sources, count=count, peak=peak, wild=has_no_inverse),
        within(output(op, 2), product(pull, size_of(scale)), *sources, count=count, peak=peak),
    ]


def _observed(op: Call, running: Range, x: Range, share: float) -> Range:
    """A moving average of the extremes of `x`, which starts afresh from an infinite value."""
    running, x = (x if 0 in running.shape else running).merged(), x.merged()
    if not x.is_finite or anywhere(running.nan) or not 0 <= share <= 1:
        return Range.anything(op.dtype)
    lo, hi = least(running.lo, x.lo), greatest(running.hi, x.hi)
    if op.may_overflow and hi - lo > op.dtype.max:
        return Range.anything(op.dtype)
    # A step of at most half the gap cannot round past either end.
    return op.floats(lo, hi, error=(share > 0.5) * 2 * op.dtype.eps * greatest(-lo, hi))


@model("fxlint::observe", saturates=True)
def observe(op: Call, x: Range, share: float, _: Range, *statistics: Range) -> list[Range]:
    """An observer's least and greatest value after a batch, and its histogram if it has one."""
    batch = convert(op, x)
    extremes = [_observed(op.step(op.dtype, quiet=True), each, batch, share) for each in statistics[:2]]
    return [*extremes, *(Range(each.dtype, 0, each.dtype.max) for each in statistics[2:])]


@model("fxlint::choose_grid", saturates=True)
def choose_grid(
    op: Call, eps: Range, smallest: Range, largest: Range, *_: Range, low: int, high: int, centre: int
) -> list[Range]:
    """An observer's scale and zero point. They are 1 and 0 until it has seen a batch."""
    zero = output(op, 1).dtype
    width = 2 * max(size_of(smallest), size_of(largest))
    overflows = op.may_overflow and width > op.dtype.max
    if overflows or _is_unbounded(smallest, largest) or not eps.is_finite or high <= low:
        return list(op.anything())
    finest = min(eps.min, 1.0)
    scale = op.floats(finest, max(width / (high - low), eps.max, 1.0), ulps=8, limits=(finest, INF))
    if zero.is_float:  # It is the least value over the scale, which is wide enough to tell two floats apart.
        return [scale, Range.finite(zero)]
    return [scale, Range(zero, min(low, 0), max(high, centre))]


def _is_unbounded(smallest: Range, largest: Range) -> bool:
    """The start values, +inf for the least and -inf for the greatest, do not count."""
    return anywhere(smallest.nan | smallest.ninf) or anywhere(largest.nan | largest.pinf)


@model(*_OBSERVING, Trait.FAKE_QUANTIZER, saturates=True)
def observe_and_fake_quantize(
    op: Call,
    x: Range,
    observes: Range,
    quantizes: Range,
    running_min: Range,
    running_max: Range,
    scale: Range,
    zero_point: Range,
    share: float,
    low: int,
    high: int,
    *_: Any,
) -> list[Range]:
    """The result and its mask; then, if the call has them, the four tensors that it updates."""
    smallest, largest = (
        _switched(observes, _observed(op.step(each.dtype, quiet=True), each, x, share), each.merged())
        for each in (running_min, running_max)
    )
    is_unbounded = _is_unbounded(smallest, largest) or high - low < 2
    if is_unbounded:
        spacing = Range.anything(scale.dtype)
    else:
        widest = max(size_of(smallest), size_of(largest)) / ((high - low) // 2)
        spacing = op.step(scale.dtype, quiet=True).floats(
            scale.dtype.smallest, max(widest, _FALLBACK_SCALE), ulps=8
        )
    zero = Range(zero_point.dtype, low, high, whole=True)
    results = [_switched(quantizes, _on_grid(op, x, spacing, zero, low, high), x), _mask(op)]
    zero = Range.anything(zero.dtype) if is_unbounded else zero
    updated = [_switched(quantizes, new, old.merged()) for new, old in ((spacing, scale), (zero, zero_point))]
    return [*results, smallest, largest, *updated][: len(op.results)]
