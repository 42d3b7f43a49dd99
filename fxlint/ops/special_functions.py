"""The error, gamma and Bessel functions, and the rest of `torch.special`."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from fxlint.domain.arrays import Array, anywhere, greatest, least, pick
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned, union
from fxlint.ops.arithmetic import absolute
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.curves import between, coarse_ulp, elementwise, hull, image, or_anything
from fxlint.ops.table import pointwise

_NORMAL = NormalDist()
_LEAST_GAMMA_AT = 1.4616321449683623
_FIRST_TROUGH = 4.493409457909064
"""Where sin(x) / x is least."""


def _normal_quantile(p: float) -> float:
    if 0 < p < 1:
        return _NORMAL.inv_cdf(p)
    return -math.inf if p == 0 else math.inf if p == 1 else math.nan


def _inverse_erf(y: float) -> float:
    if abs(y) < 1e-8:
        return y * math.sqrt(math.pi) / 2
    root = -_normal_quantile((1 - abs(y)) / 2) / math.sqrt(2)
    if root < 1:
        # 1 - y lost the low digits of a small y. One Newton step brings them back.
        root -= (math.erf(root) - abs(y)) * math.sqrt(math.pi) / 2 * math.exp(root * root)
    return math.copysign(root, y)


def _scaled_erfc(x: float) -> float:
    if x > 26:
        # The asymptotic series, from where erfc underflows.
        terms = [1.0]
        for n in range(1, 8):
            terms.append(-terms[-1] * (2 * n - 1) / (2 * x * x))
        return sum(terms) / math.sqrt(math.pi) / x
    return float(np.exp(x * x)) * math.erfc(x)


def _log_normal_cdf(x: float) -> float:
    scaled = x / math.sqrt(2)
    if x < -1:
        return float(np.log(_scaled_erfc(-scaled) / 2)) - scaled * scaled
    return math.log1p(-math.erfc(scaled) / 2)


def _log_gamma(x: float) -> float:
    return math.lgamma(x) if 0 < x < 2.5e305 else math.inf


def _digamma(x: Array) -> Array:
    """For x > 0: the asymptotic series, after ten steps of the recurrence."""
    far = x + 10
    square = 1 / (far * far)
    series = np.polyval([1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12, 0], square)
    return np.log(far) - 0.5 / far - series - sum(1 / (x + step) for step in range(10))


@pointwise("erf", saturates=True)
def erf(op: Call, x: Range) -> Range:
    # The vector kernel is an approximation with an absolute error.
    error = 4 * op.dtype.opmath.eps * (x.magnitude > 0)
    return image(op, x, elementwise(math.erf), error=error, limits=(-1, 1), exact=(0,))


@pointwise("erfc", saturates=True)
def erfc(op: Call, x: Range) -> Range:
    return image(op, x, elementwise(math.erfc), limits=(0, 2), exact=(1,))


@pointwise("erfinv")
def erfinv(op: Call, x: Range) -> Range:
    # The scalar kernel refines its guess against erf, which is flat towards the ends.
    flatness = least(op.dtype.opmath.eps / (1 - least(x.magnitude, op.dtype.below(1))), 0.5)
    error = flatness * (x.magnitude > 0.5)
    return image(
        op, x, elementwise(_inverse_erf), domain=(-1, 1), poles=(-1, 1), ulps=32, error=error, exact=(0,)
    )


@pointwise("special_ndtri")
def ndtri(op: Call, x: Range) -> Range:
    return image(op, x, elementwise(_normal_quantile), domain=(0, 1), poles=(0, 1), ulps=32)


@pointwise("special_erfcx", saturates=True)
def erfcx(op: Call, x: Range) -> Range:
    return image(op, x, elementwise(_scaled_erfc), ulps=2048, explosive=True)


@pointwise("special_log_ndtr", saturates=True)
def log_ndtr(op: Call, x: Range) -> Range:
    return image(op, x, elementwise(_log_normal_cdf), ulps=4096)


def _at_gamma_poles(op: Call, x: Range) -> Array:
    """Flag the whole numbers up to 0, and say where there are any."""
    last = least(np.floor(x.hi), -1.0 if x.nonzero else 0.0)
    reached = x.lo <= last
    op.flag(Hazard.POLE, reached, (x.lo == x.hi) & ~x.has_nonfinite, limit=0)
    return reached


def _positive(x: Range) -> Range:
    return between(x, low=1.0 if x.whole else x.dtype.smallest)


@pointwise("lgamma")
def lgamma(op: Call, x: Range) -> Range:
    poles = _at_gamma_poles(op, x)
    error = 4 * op.dtype.opmath.eps + 16 * FLOAT64.eps
    result = image(op, _positive(x), elementwise(_log_gamma), turns=(_LEAST_GAMMA_AT,), error=error)
    # Between the poles: the reflection formula, with a sine no smaller than the least float.
    size = least(-x.lo, float(op.dtype.exact_integers))
    lowest = -elementwise(_log_gamma)(size + 2) - 1
    between_poles = (x.lo < 0) & (not x.whole) & ((x.lo < x.hi) | ~poles)
    lo, hi = hull((between_poles, [lowest, 1 - math.log(op.dtype.smallest)]))
    # The vector kernel overflows a little before the function does.
    early = op.proving & op.may_overflow & (x.hi > op.dtype.opmath.max / 1024)
    return union(result, op.floats(lo, hi, pinf=poles | x.ninf | early))


def _unknown_below_zero(op: Call, x: Range, result: Range) -> Range:
    """The derivatives of lgamma take every value between their poles, and NaN or inf at them."""
    poles = _at_gamma_poles(op, x)
    if not op.proving:
        at_zero = x.is_only(0)
        finite = Range.finite(op.dtype).only_where((x.lo < 0) & ((x.lo < x.hi) | ~poles))
        return union(result, finite).but(
            nan=result.nan | (poles & ~at_zero) | x.ninf, ninf=result.ninf | poles
        )
    return or_anything(result, poles | x.has_negative)


@pointwise("digamma")
def digamma(op: Call, x: Range) -> Range:
    # The kernel's recurrence cancels near the function's root.
    result = image(op, _positive(x), _digamma, error=32 * op.dtype.opmath.eps, ulps=16)
    return _unknown_below_zero(op, x, result)


@pointwise("polygamma", operands=0)
def polygamma(op: Call, order: int, x: Range) -> Range:
    x = convert(op, x)
    if order == 0:
        return digamma(op, x)
    # Its size is n! * sum(1 / (x + k) ** (n + 1)), which an integral bounds with and without the first term.
    positive = _positive(x)
    log_factorial = math.lgamma(order + 1)

    def term(value: Array, power: int) -> Array:
        return np.exp(log_factorial - power * np.log(value))

    smallest = greatest(term(positive.hi, order) / order, term(positive.hi, order + 1))
    largest = term(positive.lo, order) / order + term(positive.lo, order + 1)
    sign = 1 if order % 2 else -1
    slack = 2.0 if op.proving else 1.0
    smallest = pick(smallest < np.exp(log_factorial) * op.dtype.smallest_normal, 0.0, smallest)
    lo, hi = hull((positive.has_finite, [sign * smallest / slack, sign * largest * slack]), (x.pinf, [0.0]))
    result = op.floats(lo, hi, nan=x.nan | x.pinf, ulps=8, explosive=True)
    return _unknown_below_zero(op, x, or_anything(result, log_factorial > math.log(op.dtype.max)))


@pointwise("igamma", "igammac", operands=2, saturates=True)
def incomplete_gamma(op: Call, shape: Range, x: Range) -> Range:
    shape, x = aligned(shape, x)
    outside = shape.has_negative | x.has_negative | (shape.has_zero & x.has_zero)
    always = (shape.top < 0) | (x.top < 0)
    op.flag(Hazard.OUT_OF_DOMAIN, outside, always, reach=min(shape.min, x.min), limit=0)
    huge = greatest(shape.top, x.top) > math.sqrt(op.dtype.opmath.max)
    result = op.floats(0.0, 1.0, nan=outside | shape.nan | x.nan, ulps=1024, error=1024 * op.dtype.opmath.eps)
    return or_anything(result, huge & (op.may_overflow or anywhere(shape.inf | x.inf)))


@pointwise("sinc", "special_spherical_bessel_j0")
def sinc(op: Call, x: Range) -> Range:
    scale = math.pi if op.name == "sinc" else 1.0
    near, far = absolute(x).lo * np.float64(scale), x.magnitude * scale
    # It falls from 1 as far as its first trough, and stays within 1 / x of 0 from there.
    falling = [np.sinc(least(end, _FIRST_TROUGH) / math.pi) for end in (near, far)]
    ripple = least(1 / near, 0.13)
    lo, hi = hull((x.has_finite, falling), (far > _FIRST_TROUGH, [ripple]))
    lo = pick(near > _FIRST_TROUGH, greatest(lo, -1 / near), lo)
    single = x.lo == x.hi
    lo, hi = (pick(single, np.sinc(least(far, FLOAT64.max) / math.pi), end) for end in (lo, hi))
    overflows = (far > op.dtype.opmath.max) & op.may_overflow
    if op.name == "sinc":
        op.flag(Hazard.INVALID, x.inf, ~x.has_finite)
    else:
        lo, hi = least(lo, pick(x.inf, 0.0, INF)), greatest(hi, pick(x.inf, 0.0, -INF))
    nan = x.nan | ((x.inf | overflows) & (op.name == "sinc"))
    return op.floats(lo, hi, nan=nan, error=8 * op.dtype.opmath.eps * (far > 0), limits=(-1, 1))


def _scaled_bessel(order: int) -> Callable[[Array], Array]:
    """exp(-|x|) I(x), by the trapezoid rule on its integral near 0 and its asymptotic series beyond."""
    angles = (np.arange(48) + 0.5) * math.pi / 48

    def curve(x: Array) -> Array:
        size = abs(x)
        weights = np.sin(angles) ** (2 * order)
        near = (np.exp(np.multiply.outer(size, np.cos(angles) - 1)) * weights).mean(-1) * size**order
        term = series = np.ones_like(size)
        for k in range(1, 14):
            term = term * ((2 * k - 1) ** 2 - 4 * order * order) / (8 * k) / size
            series = series + term
        return pick(size < 40, near, series / math.sqrt(2 * math.pi) / np.sqrt(size)) * np.sign(x) ** order

    return curve


@pointwise("special_i0e", saturates=True)
def i0e(op: Call, x: Range) -> Range:
    return image(op, x, _scaled_bessel(0), turns=(0,), ulps=64 + 4 * coarse_ulp(op))


def _halved_subnormal(op: Call, x: Range) -> Array:
    """The error of a function that starts out as x / 2."""
    return pick(x.magnitude > 0, op.dtype.opmath.smallest, 0.0)


@pointwise("special_i1e", saturates=True)
def i1e(op: Call, x: Range) -> Range:
    crest = 1.5451272579928
    return image(op, x, _scaled_bessel(1), turns=(-crest, crest), ulps=64, error=_halved_subnormal(op, x))


@pointwise("i0", "special_modified_bessel_i0", "special_i1", "special_modified_bessel_i1")
def modified_bessel(op: Call, x: Range) -> Range:
    scaled = _scaled_bessel(int(op.name[-1]))

    def curve(value: Array) -> Array:
        # Kernels take exp(|x|) first, which overflows before the result does.
        return op.dtype.opmath.round(np.exp(abs(value))) * scaled(value)

    return image(
        op,
        x,
        curve,
        turns=(0,),
        at_infinity=(np.nan, np.nan),
        ulps=64,
        error=_halved_subnormal(op, x),
        explosive=True,
    )


@pointwise("special_bessel_j0", "special_bessel_j1")
def bessel(op: Call, x: Range) -> Range:
    op.flag(Hazard.INVALID, x.inf, ~x.has_finite)
    lo, hi = hull((x.has_finite, [-0.41, 1.0] if op.name.endswith("0") else [-0.59, 0.59]))
    return op.floats(lo, hi, nan=x.has_nonfinite, ulps=8)
