"""Trigonometric functions and their inverses."""

from __future__ import annotations

import math

import numpy as np

from fxlint.domain.arrays import NO, Array
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, aligned
from fxlint.ops.call import Call
from fxlint.ops.curves import hull, image, not_crossing
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait

_STEEPEST_TANGENT = {8: 2.0**17, 11: 2.0**17, 24: 2.0**31, 53: 2.0**62}
"""By the digits of a dtype: no float lies close enough to a pole for its tangent to pass this."""


def _undefined_at_infinity(op: Call, x: Range) -> Array:
    if not x.is_finite:
        op.flag(Hazard.INVALID, x.inf, ~x.has_finite)
    return x.has_nonfinite


@pointwise("sin", "cos", Trait.PERIODIC)
def wave(op: Call, x: Range) -> Range:
    return sine(op, x) if op.name == "sin" else cosine(op, x)


def sine(op: Call, x: Range) -> Range:
    return _wave(op, x, [np.sin(x.lo), np.sin(x.hi)], [np.cos(point) for point in _ends_and_middle(x)])


def cosine(op: Call, x: Range) -> Range:
    return _wave(op, x, [np.cos(x.lo), np.cos(x.hi)], [-np.sin(point) for point in _ends_and_middle(x)])


def _ends_and_middle(x: Range) -> tuple[Array, Array, Array]:
    return x.lo, x.lo / 2 + x.hi / 2, x.hi


def _wave(op: Call, x: Range, ends: list[Array], slopes: list[Array]) -> Range:
    # Over less than half a period, the wave turns only if its slope changes sign.
    points = _ends_and_middle(x)
    crest = trough = NO
    for half in (0, 1):
        wide = points[half + 1] - points[half] >= math.pi
        crest = crest | wide | ((slopes[half] > 0) & (slopes[half + 1] <= 0))
        trough = trough | wide | ((slopes[half] < 0) & (slopes[half + 1] >= 0))
    lo, hi = hull((x.has_finite, ends), (crest & x.has_finite, [1.0]), (trough & x.has_finite, [-1.0]))
    limits = not_crossing(lo, hi, (1,) if x.value == 0 else (), (-1, 1))
    return op.floats(lo, hi, nan=_undefined_at_infinity(op, x), ulps=8, limits=limits)


@pointwise("tan")
def tan(op: Call, x: Range) -> Range:
    pole = (x.hi - x.lo >= math.pi) | (np.cos(x.lo) * np.cos(x.hi) < 0)
    steepest = _STEEPEST_TANGENT[op.dtype.digits]
    lo, hi = hull((x.has_finite, [np.tan(x.lo), np.tan(x.hi)]), (pole, [-steepest, steepest]))
    return op.floats(lo, hi, nan=_undefined_at_infinity(op, x), ulps=8)


def _angles(op: Call, turn: float) -> tuple[float, float]:
    """Limits of plus and minus an angle, as the kernel's constant for it rounds."""
    largest = max(turn, op.dtype.opmath.round(turn))
    return -largest, largest


@pointwise("asin", Trait.ENDS_AT_ONE)
def asin(op: Call, x: Range) -> Range:
    return image(op, x, np.arcsin, domain=(-1, 1), limits=_angles(op, math.pi / 2))


@pointwise("acos", Trait.ENDS_AT_ONE)
def acos(op: Call, x: Range) -> Range:
    return image(op, x, np.arccos, domain=(-1, 1), limits=_angles(op, math.pi))


@pointwise("atan", saturates=True)
def atan(op: Call, x: Range) -> Range:
    return image(op, x, np.arctan, limits=_angles(op, math.pi / 2))


@pointwise("atan2", operands=2, saturates=True)
def atan2(op: Call, y: Range, x: Range) -> Range:
    y, x = aligned(y, x)
    ordered = (y.has_finite | y.inf) & (x.has_finite | x.inf)
    # The angle jumps from pi to -pi across the negative x axis. For a proof, -0.0 is on that axis too.
    if op.proving:
        jumps = (y.bottom <= 0) & (y.top >= 0) & (x.bottom <= 0)
    else:
        jumps = (y.bottom < 0) & (y.top >= 0) & (x.bottom < 0)
    corners = [np.arctan2(rise + 0.0, run + 0.0) for rise in (y.bottom, y.top) for run in (x.bottom, x.top)]
    lo, hi = hull((ordered, corners), (jumps, [-math.pi, math.pi]))
    return op.floats(lo, hi, nan=y.nan | x.nan, ulps=8, limits=_angles(op, math.pi))
