"""Exponentials, logarithms, powers and trigonometric functions of complex numbers.

A range cannot tell a rate of growth from an angle. Where the graph can, the call has a relational bound.
Otherwise a proof allows for either, and a likely range takes the large part to be the angle.
"""

from __future__ import annotations

import math

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, anywhere, greatest, least, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned, choose, union
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range
from fxlint.ops.complex_numbers import at_pole, divide, has_subnormal, least_modulus, modulus
from fxlint.ops.estimates import product, within
from fxlint.ops.table import complex_model
from fxlint.ops.traits import Trait

GROWING_PART = {
    "exp": "real", "exp2": "real", "expm1": "real", "sinh": "real", "cosh": "real",
    "sin": "imaginary", "cos": "imaginary",
}  # fmt: skip
"""The functions that grow exponentially, each with the part of its argument that makes it."""

_POWER_STEPS = 1024
"""A power is the exponential of a multiple of a logarithm, which magnifies its error this much."""


def growth(name: str, lo: Array, hi: Array) -> Array:
    """A bound on the modulus of such a function, and of its terms, given bounds on that part."""
    if name == "exp2":
        return np.exp2(hi) * 1.01  # The kernel rounds the product with log(2).
    return np.exp(hi) + (name == "expm1") if name.startswith("exp") else np.exp(greatest(-lo, hi))


def _or_anything(op: Call, result: Range, wild: Array) -> Range:
    return union(result, Range.anything(op.dtype).only_where(wild)) if anywhere(wild) else result


def _exponential(op: Call, size: Array, wild: Array) -> Range:
    result = op.floats(-size, size, ulps=8, error=op.dtype.smallest_normal, explosive=True)
    # An overflow meets the 0 of a sine.
    return _or_anything(op, result, wild | result.inf)


@complex_model(*GROWING_PART, Trait.POINTWISE)
def exponential(op: Call, x: Range) -> Range:
    lo, hi = arrays.floats(x.lo), arrays.floats(x.hi)
    if not (op.proving or op.relational_bound):
        lo, hi = greatest(lo, -1.0), least(hi, 1.0)
    return _exponential(op, growth(op.name, lo, hi), x.has_nonfinite)


@complex_model("tan", "tanh", "sigmoid", Trait.POINTWISE)
def tangent(op: Call, x: Range) -> Range:
    """The poles lie at multiples of pi / 2, and no float comes nearer to one than its digits allow."""
    size = pick((x.magnitude <= 1) | (not op.proving), 2.0, 2.0 ** (3 * op.dtype.digits))
    result = _exponential(op, size, x.has_nonfinite)
    if op.name != "sigmoid" or not op.proving:
        return result
    # The kernel divides by `1 + exp(-x)`, which is NaN where that overflows.
    return _or_anything(op, result, _exponential(op, 2 * np.exp(-x.lo), x.has_nonfinite).has_nonfinite)


@complex_model("log", "log2", "log10", "log1p", Trait.POINTWISE)
def log(op: Call, x: Range) -> Range:
    if op.name == "log1p":
        # The kernel squares the parts, and no range pins one part to -1 and the other to 0.
        pole, size = x.contains(-1) & x.has_zero, modulus(x) + 1
        op.flag(Hazard.POLE, pole, limit=-1)
        reach = greatest(np.log(size), -math.log(op.dtype.smallest) if anywhere(x.lo < -0.5) else math.pi)
        # It also divides by what is left of `x` in `1 + x`, which can be a subnormal imaginary part.
        return within(op, reach, x, peak=size, wild=(pole | has_subnormal(x)) & op.proving)
    op.flag(Hazard.POLE, x.has_zero, x.is_only(0), limit=0)
    unit = math.log({"log": math.e, "log2": 2, "log10": 10}[op.name])
    lo = least(np.log(least_modulus(x)), -math.pi) / unit
    hi = greatest(np.log(x.magnitude) + math.log(2), math.pi) / unit
    # A change of base is a complex division, which turns an infinity into NaN.
    nan = x.nan | ((x.inf | x.has_zero) & (op.proving and op.name != "log"))
    result = op.floats(lo, hi, nan=nan, pinf=x.inf, ninf=x.has_zero, ulps=8)
    return result if op.proving else choose(x.is_only(0), Range.exactly(op.dtype, -INF), result)


@complex_model("asin", "acos", "asinh", "acosh", "atan", "atanh", Trait.POINTWISE)
def inverse(op: Call, x: Range) -> Range:
    """Each is a logarithm. The inverse tangents have poles where one part is ±1 and the other 0."""
    size = np.log(2 * modulus(x) + 1) + math.pi
    pole = (x.contains(1) | x.contains(-1)) & x.has_zero & op.name.startswith("atan")
    op.flag(Hazard.POLE, pole, limit=1)
    if op.name.startswith("atan"):
        size = size - math.log(op.dtype.smallest) * (x.magnitude > 0.5)
    # Vector kernels square the argument, and take the logarithm of a difference that can cancel to 0.
    return within(op, size, x, wild=op.proving & (pole | (x.magnitude > 100)))


@complex_model("sqrt", Trait.POINTWISE)
def sqrt(op: Call, x: Range) -> Range:
    return within(op, np.sqrt(x.magnitude) * math.sqrt(2), x)


@complex_model("rsqrt", Trait.POINTWISE)
def rsqrt(op: Call, x: Range) -> Range:
    return power(op, x, -0.5)


@complex_model("pow", Trait.POINTWISE)
def power(op: Call, base: Operand, exponent: Operand) -> Range:
    x = as_range(base)
    if not isinstance(base, Range) or isinstance(exponent, Range | complex) or not math.isfinite(exponent):
        return _general_power(op, *aligned(x, as_range(exponent)))
    if exponent == 0:
        return Range(op.dtype, 0, 1, whole=True)
    if exponent == -1:
        return divide(op, 1.0, x, operand=0)
    count = math.ceil(_POWER_STEPS * max(abs(exponent), 1))
    if exponent > 0:
        # As for real numbers, only a square or a cube is a product that may be assumed to stay finite.
        op.may_overflow |= exponent > 1 and exponent not in (2, 3)
        return within(op, modulus(x) ** exponent, x, count=count, peak=2 * modulus(x))
    op.flag(Hazard.ZERO_DIVISOR, x.has_zero, x.is_only(0), limit=0)
    size = least_modulus(x) ** exponent
    # The kernel may divide by the positive power, which can underflow and overflow.
    inverse = modulus(x) ** -exponent
    wild = x.has_zero | (op.proving & (4 * greatest(size, inverse if exponent == -2 else 0.0) > op.dtype.max))
    return at_pole(op, within(op, size, x, count=count, peak=2 * modulus(x), wild=wild), x.is_only(0))


def _general_power(op: Call, x: Range, y: Range) -> Range:
    """`exp(y * log(x))`, where the angle of `x` times the imaginary part of `y` adds to the growth."""
    op.flag(Hazard.ZERO_DIVISOR, x.has_zero, x.is_only(0) & (y.hi < 0), limit=0)
    if not op.proving:
        return at_pole(op, within(op, 1 + modulus(x), x, y), x.is_only(0) & (y.hi < 0))
    logarithm = greatest(abs(np.log(least_modulus(x))), abs(np.log(modulus(x)))) + math.pi
    size = 2 * np.exp(product(arrays.floats(y.magnitude), logarithm))
    return _exponential(op, size, x.has_zero | x.has_nonfinite | y.has_nonfinite)
