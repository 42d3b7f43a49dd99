"""Making complex tensors, taking them apart, and the arithmetic whose real models do not hold for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import YES, Array, anywhere, greatest, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned, choose, union
from fxlint.ops.arithmetic import add, mul, negated, sub
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert
from fxlint.ops.estimates import product, within
from fxlint.ops.logic import nan_to_num
from fxlint.ops.table import complex_model, model, pointwise
from fxlint.ops.traits import Trait

_ROOT_2 = math.sqrt(2)


def modulus(x: Range) -> Array:
    """The largest absolute value at each position."""
    return arrays.floats(x.magnitude) * (_ROOT_2 if x.dtype.kind == "complex" else 1)


def least_modulus(x: Range) -> Array:
    """The least absolute value other than 0 at each position."""
    return arrays.floats(greatest(x.lo, -x.hi, 1 if x.whole else x.dtype.smallest))


def has_subnormal(x: Range) -> Array:
    return (least_modulus(x) < x.dtype.smallest_normal) & (x.magnitude > 0)


def at_pole(op: Call, result: Range, is_there: Array) -> Range:
    """Outside proofs, a result without its finite values where it is certain to be at a pole."""
    if op.proving or not anywhere(is_there):
        return result
    return choose(is_there, Range(op.dtype, INF, -INF, nan=True, pinf=True, ninf=True), result)


@model("view_as_real", "view_as_real_copy", complex=True, saturates=True)
def view_as_real(op: Call, x: Range) -> Range:
    op.map_axes(x, ((axis,) for axis in range(len(x.shape))))
    return x.rearranged(lambda bound: bound[..., None]).but(dtype=op.dtype)


@model("view_as_complex", "view_as_complex_copy", complex=True, saturates=True)
def view_as_complex(op: Call, x: Range) -> Range:
    op.reduces(x, -1)
    return x.merged([-1]).rearranged(lambda bound: bound[..., 0]).but(dtype=op.dtype)


@pointwise("real", "imag", operands=0, complex=True, saturates=True)
def part(op: Call, x: Range) -> Range:
    return x.but(dtype=op.dtype)


@pointwise("complex", operands=0, complex=True)
def from_parts(op: Call, real: Range, imaginary: Range) -> Range:
    return union(real, imaginary).but(dtype=op.dtype)


@pointwise("_conj", "_conj_copy", "conj_physical", "_conj_physical", complex=True)
def conjugate(op: Call, x: Range) -> Range:
    return union(x, negated(x)) if x.dtype.kind == "complex" else x


@pointwise("_neg_view", "_neg_view_copy", operands=0, complex=True)
def negative_view(op: Call, x: Range) -> Range:
    result = negated(x)
    return result if op.dtype.is_float else op.integers(result.lo, result.hi)


@pointwise("polar", operands=0, complex=True)
def polar(op: Call, length: Range, turn: Range) -> Range:
    op.flag(Hazard.INVALID, turn.inf, ~turn.has_finite, operand=1)
    size, nan = length.magnitude, length.has_nonfinite | turn.has_nonfinite
    return op.floats(-size, size, nan=nan, pinf=length.inf, ninf=length.inf)


@pointwise("angle", operands=0, complex=True, saturates=True)
def angle(op: Call, x: Range) -> Range:
    if x.dtype.kind != "complex":
        lo = pick(x.has_positive | x.has_zero, 0.0, math.pi)
        # Newer releases of torch give pi for -0.0, and older ones 0.
        has_sign = x.has_negative | (x.has_zero & op.proving & x.dtype.is_float)
        return op.floats(lo, greatest(pick(has_sign, math.pi, 0.0), lo), nan=x.nan)
    # The sign of a zero decides between 0 and pi, which only a proof needs to care about.
    size = pick(x.is_only(0) & (not op.proving), 0.0, math.pi)
    return op.floats(-size, size, nan=x.nan, ulps=2)


@complex_model("div", "true_divide", Trait.POINTWISE)
def divide(
    op: Call, dividend: Operand, divisor: Operand, *, rounding_mode: None = None, operand: int = 1
) -> Range:
    a, b = as_range(dividend), as_range(abs(divisor) if isinstance(divisor, complex) else divisor)
    op.flag(Hazard.ZERO_DIVISOR, b.has_zero, b.is_only(0), operand)
    a, b = aligned(a, b)
    nearest = least_modulus(b)
    top = modulus(a) * (_ROOT_2 if isinstance(dividend, complex) else 1)
    # Kernels multiply by the reciprocal of a sum of the divisor's parts, which no subnormal number has.
    peak = greatest(2 * top, 2 / nearest, 2 * modulus(b))
    wild = b.has_zero | (op.proving & (nearest < op.dtype.smallest_normal))
    return at_pole(op, within(op, top / nearest, a, b, peak=peak, wild=wild), b.is_only(0))


@complex_model("reciprocal", Trait.POINTWISE)
def reciprocal(op: Call, x: Range) -> Range:
    return divide(op, 1.0, x, operand=0)


@complex_model("sgn", Trait.POINTWISE)
def direction(op: Call, x: Range) -> Range:
    # The kernel multiplies by the reciprocal of the modulus, which overflows for subnormal numbers.
    is_tiny = has_subnormal(x) & op.proving
    op.flag(Hazard.OVERFLOW, is_tiny, reach=1 / x.dtype.smallest, limit=x.dtype.max)
    return within(op, pick(x.is_only(0), 0.0, 1.0), x, peak=modulus(x), wild=is_tiny)


@complex_model("eq", "ne", Trait.POINTWISE)
def equality(op: Call, left: Operand, right: Operand) -> Range:
    """Ranges pin down both parts of 0, and of no other number that matters."""
    a, b = aligned(as_range(left), as_range(right))
    may_differ = ~(a.is_only(0) & b.is_only(0))
    return op.truth(YES, may_differ) if op.name == "eq" else op.truth(may_differ, YES)


def _as_operands(op: Call, *operands: Operand) -> list[Range]:
    return [convert(op, each) for each in operands]


@complex_model("addcmul", "addcdiv", Trait.POINTWISE)
def add_scaled(op: Call, start: Range, a: Range, b: Range, *, value: Operand = 1) -> Range:
    start, a, factor = _as_operands(op, start, a, value)
    scaled = mul(op, a, factor)
    if op.name == "addcmul":
        # A kernel may scale either factor, or their product.
        terms = mul(op, scaled, convert(op, b)), mul(op, mul(op, a, convert(op, b)), factor)
    else:
        terms = divide(op, scaled, b, operand=2), mul(op, divide(op, a, b, operand=2), factor)
    return add(op, start, union(*terms))


@complex_model("lerp", Trait.POINTWISE)
def lerp(op: Call, start: Range, end: Range, weight: Operand) -> Range:
    """A kernel steps from the nearer end, so by the weight or by its distance from 1."""
    start, end, weight = _as_operands(op, start, end, weight)
    (one,) = _as_operands(op, 1.0)
    return add(op, union(start, end), mul(op, sub(op, end, start), union(weight, sub(op, weight, one))))


@complex_model("tanh_backward", "sigmoid_backward", Trait.POINTWISE)
def slope_from_result(op: Call, gradient: Range, result: Range) -> Range:
    """The slopes are `1 - y * y` and `y * (1 - y)`."""
    gradient, result = aligned(gradient, result)
    slope = (1 + modulus(result)) ** 2
    size = product(modulus(gradient), slope)
    return within(op, size, gradient, result, peak=2 * greatest(slope, size))


@complex_model("nan_to_num", Trait.POINTWISE, saturates=True)
def replace_non_finite(op: Call, x: Range, *replacements: Any, **named: Any) -> Range:
    """Each part is treated as a real number."""
    return nan_to_num(op, x, *replacements, **named)


@complex_model("var", "std")
def spread(op: Call, x: Range, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Range:
    """The variances of the two parts, added up."""
    fewest, most = op.count(x, op.reduces(x, dim, keepdim))
    lost = 1 if correction is None else correction
    op.flag(Hazard.EMPTY, fewest <= lost, most <= lost, limit=lost + 1)
    square = 4 * modulus(x.merged()) ** 2
    size = square * max(fewest / (fewest - lost) if fewest > lost else most, 1)
    size = np.sqrt(size) if op.name == "std" else size
    return within(op, size, x, count=most, peak=product(most, square), wild=fewest <= lost, signed=False)


@complex_model("trace")
def trace(op: Call, x: Range) -> Range:
    most = op.count(x, op.reduces(x, None)[:1])[1]
    return within(op, product(most, x.merged().magnitude), x, count=most)


@complex_model("prod", "cumprod")
def product_along(op: Call, x: Range, dim: int | None = None, keepdim: bool = False, **_: Any) -> Range:
    axes = op.mixes(x, dim) if op.name == "cumprod" else op.reduces(x, dim, keepdim)
    most = op.count(x, axes)[1]
    size = greatest(modulus(x.merged()), 1.0)
    # The bounds of the parts overstate the modulus, so a long product of them is no evidence.
    op.may_overflow = True
    # Unwatched, torch's derivative divides by each factor, which overflows for a subnormal one.
    wild = op.proving and anywhere(has_subnormal(x))
    return within(op, size ** float(most) if op.proving else size, x, count=4 * most, wild=wild)


@complex_model("mean")
def mean(op: Call, x: Range, dim: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Range:
    fewest, most = op.count(x, op.reduces(x, dim, keepdim))
    op.flag(Hazard.EMPTY, fewest == 0, most == 0, limit=1)
    size = arrays.floats(x.merged().magnitude)
    return within(op, size, x, count=most, peak=product(most, size), wild=fewest == 0)


@complex_model("cumsum")
def running_sum(op: Call, x: Range, dim: int, **_: Any) -> Range:
    axes = op.mixes(x, dim)
    most = op.count(x, axes)[1]
    return within(op, product(most, x.merged(axes).magnitude), x, count=most)
