"""Making complex tensors, taking them apart, and the ops whose real models do not hold for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, anywhere, greatest, least, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, union
from fxlint.ops.arithmetic import negated
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range
from fxlint.ops.estimates import product, within
from fxlint.ops.table import Family, complex_model, model, pointwise

_ROOT_2 = math.sqrt(2)


def _modulus(x: Range) -> Array:
    """The largest absolute value at each position."""
    return arrays.floats(x.magnitude) * (_ROOT_2 if x.dtype.kind == "complex" else 1)


@model("view_as_real", "view_as_real_copy", complex=True, saturates=True)
def view_as_real(op: Call, x: Range) -> Range:
    op.route(x, ((axis,) for axis in range(len(x.shape))))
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


@pointwise("_conj", "_conj_copy", "conj_physical", "_conj_physical", operands=0, complex=True)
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


@complex_model("div", "true_divide", family=Family.POINTWISE)
def divide(
    op: Call, dividend: Operand, divisor: Operand, *, rounding_mode: None = None, operand: int = 1
) -> Range:
    a, b = as_range(dividend), as_range(abs(divisor) if isinstance(divisor, complex) else divisor)
    op.flag(Hazard.ZERO_DIVISOR, b.has_zero, b.is_only(0), operand)
    nearest = arrays.floats(greatest(b.lo, -b.hi, 1 if b.whole else b.dtype.smallest))
    top = _modulus(a) * (_ROOT_2 if isinstance(dividend, complex) else 1)
    # Kernels multiply by the reciprocal of a sum of the divisor's parts.
    peak = greatest(2 * top, 2 / nearest, 2 * _modulus(b))
    return within(op, top / nearest, a, b, peak=peak, wild=b.has_zero)


@complex_model("reciprocal", family=Family.POINTWISE)
def reciprocal(op: Call, x: Range) -> Range:
    return divide(op, 1.0, x, operand=0)


@complex_model("exp", family=Family.POINTWISE)
def exp(op: Call, x: Range) -> Range:
    # A range cannot tell a rate of growth from an angle, and in ordinary use the large part is the angle.
    size = np.exp(x.hi if op.proving else least(x.hi, 1.0))
    result = op.floats(-size, size, ulps=8, error=op.dtype.smallest_normal, explosive=True)
    wild = x.has_nonfinite | result.inf
    return union(result, Range.anything(op.dtype).only_where(wild)) if anywhere(wild) else result


@complex_model("log", family=Family.POINTWISE)
def log(op: Call, x: Range) -> Range:
    op.flag(Hazard.POLE, x.has_zero, x.is_only(0), limit=0)
    lo = least(np.log(greatest(x.lo, -x.hi, x.dtype.smallest)), -math.pi)
    hi = greatest(np.log(x.magnitude) + math.log(_ROOT_2), math.pi)
    return op.floats(lo, hi, nan=x.nan, pinf=x.inf, ninf=x.has_zero, ulps=8)


@complex_model("sqrt", family=Family.POINTWISE)
def sqrt(op: Call, x: Range) -> Range:
    return within(op, np.sqrt(x.magnitude) * _ROOT_2, x)


@complex_model("pow", family=Family.POINTWISE)
def power(op: Call, base: Operand, exponent: Operand) -> Any:
    if not isinstance(base, Range) or isinstance(exponent, Range | complex) or exponent <= 0:
        return (
            op.anything()
            if op.proving
            else within(op, 1 + _modulus(as_range(base)), as_range(base), as_range(exponent))
        )
    # The kernel takes the exponential of a multiple of the logarithm, which magnifies its error.
    count = math.ceil(1024 * max(exponent, 1))
    return within(op, _modulus(base) ** exponent, base, count=count, peak=2 * _modulus(base))


@complex_model("sgn", family=Family.POINTWISE)
def direction(op: Call, x: Range) -> Range:
    # The kernel multiplies by the reciprocal of the modulus, which overflows for subnormal numbers.
    is_tiny = (greatest(x.lo, -x.hi) < x.dtype.smallest_normal) & (x.magnitude > 0)
    return within(
        op, pick(x.is_only(0), 0.0, 1.0), x, peak=_modulus(x), wild=is_tiny & (op.proving and op.may_overflow)
    )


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
