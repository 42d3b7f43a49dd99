"""Bessel functions of the second kind, Airy's function and Hurwitz's zeta, each bounded by an envelope."""

from __future__ import annotations

import math

import numpy as np

from fxlint.domain.arrays import Array, greatest, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, aligned
from fxlint.ops.call import Call
from fxlint.ops.curves import hull, or_anything
from fxlint.ops.table import pointwise

_ROOT_OF_HALF_PI = math.sqrt(math.pi / 2)


def _second_kind(op: Call, x: Range, lo: Array, hi: Array) -> Range:
    """A function of x > 0 that is infinite at 0. `lo` and `hi` bound it on the positive part of `x`."""
    op.flag(Hazard.OUT_OF_DOMAIN, x.has_negative, x.top < 0, reach=x.min, limit=0)
    op.flag(Hazard.POLE, x.has_zero, x.is_only(0), limit=0)
    is_y = "bessel_y" in op.name
    lo, hi = hull((x.hi > 0, [lo, hi]), (x.pinf & (not is_y), [0.0]))
    result = op.floats(
        lo, hi, nan=x.nan | x.has_negative | (x.pinf & is_y), pinf=x.has_zero & (not is_y),
        ninf=x.has_zero & is_y, ulps=64, explosive=True,
    )  # fmt: skip
    # The kernels halve their argument, and the least subnormal one becomes 0.
    return or_anything(result, op.proving & (x.hi > 0) & (x.lo < 2 * op.dtype.smallest))


@pointwise("special_bessel_y0", "special_bessel_y1")
def bessel_y(op: Call, x: Range) -> Range:
    nearest = greatest(x.lo, op.dtype.smallest)
    depth = 1 + greatest(-np.log(nearest), 0.0) if op.name.endswith("0") else 1 + 1 / nearest
    return _second_kind(op, x, -depth, 0.53)


@pointwise(*(f"special_{scaled}modified_bessel_k{order}" for scaled in ("", "scaled_") for order in (0, 1)))
def bessel_k(op: Call, x: Range) -> Range:
    # K grows with its order, and the orders 1/2 and 3/2 have closed forms.
    nearest = greatest(x.lo, op.dtype.smallest)
    height = _ROOT_OF_HALF_PI / np.sqrt(nearest) * (1 if op.name.endswith("0") else 1 + 1 / nearest)
    height = height if "scaled" in op.name else height * np.exp(-nearest) + op.dtype.smallest_normal
    return _second_kind(op, x, 0.0, height)


@pointwise("special_airy_ai")
def airy(op: Call, x: Range) -> Range:
    op.flag(Hazard.INVALID, x.inf, ~x.has_finite)
    lo, hi = hull((x.has_finite, [pick(x.lo >= -2, -1e-3, -0.42), 0.54]))
    # The kernel takes the sine of |x| ** 1.5, which may overflow.
    return op.floats(lo, hi, nan=x.has_nonfinite | (x.lo < -math.sqrt(op.dtype.max)))


@pointwise("special_zeta", operands=2)
def zeta(op: Call, power: Range, start: Range) -> Range:
    power, start = aligned(power, start)
    op.flag(Hazard.OUT_OF_DOMAIN, power.bottom < 1, power.top < 1, reach=power.min, limit=1)
    op.flag(Hazard.POLE, power.contains(1), power.is_only(1), limit=1)
    # The series is at most its first term plus the integral of the rest.
    first = greatest(start.lo**-power.lo, start.lo**-power.hi)
    size = first * (1 + start.lo / (power.lo - 1))
    is_plain = (power.lo > 1) & (start.lo > 0) & ~power.has_nonfinite & ~start.has_nonfinite
    # The kernel's correction terms overflow for huge arguments.
    is_plain = is_plain & (greatest(power.hi, start.hi) < 1e3)
    result = op.floats(0.0, pick(is_plain, size, 0.0), ulps=256, explosive=True)
    return or_anything(result, ~is_plain | (size > op.dtype.max / 1e3))
