"""Changes of dtype: explicit casts, and the promotion of operands."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, anywhere, clip, floats, greatest, least, pick
from fxlint.domain.dtypes import BOOL, FLOAT64, PYTHON_INT, DType
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, union
from fxlint.ops.call import Call
from fxlint.ops.float8 import saturates, storable
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait

Operand = Range | float | complex
"""An argument that may be a tensor, a traced Python number, or a plain one."""

_ADDITIONS = {"add", "sub", "rsub"}
_LARGEST_ID = 1 << 48
"""Whole floats beyond this are sentinels such as `finfo.max`, not positions or ids."""


def as_range(x: Operand) -> Range:
    """A Python number as the range that holds exactly it."""
    if isinstance(x, Range):
        return x
    if isinstance(x, complex):
        return union(Range.exactly(FLOAT64, x.real), Range.exactly(FLOAT64, x.imag))
    return Range.exactly(BOOL if isinstance(x, bool) else PYTHON_INT if isinstance(x, int) else FLOAT64, x)


def as_size(x: Range | int | sympy.Expr) -> Any:
    """An argument that is a size or a position, as an int or an expression; None if it is neither."""
    if not isinstance(x, Range):
        return x
    if x.symbolic and x.symbolic[0] == x.symbolic[1]:
        return x.symbolic[0]
    return x.value


@pointwise("_to_copy", "fxlint::cast", Trait.CAST, operands=0, complex=True)
def cast(op: Call, x: Range, *_: Any, **__: Any) -> Range:
    """`x` in the call's dtype."""
    x, source, target = storable(x), x.dtype, op.dtype
    if target.kind == "complex" and source.kind != "complex":
        x = union(x, Range.exactly(source, 0))
    if source is target:
        return x
    if target.kind == "bool":
        return op.truth(x.has_nonzero, x.has_zero)
    if not target.is_float:
        return _truncate(op, x) if source.is_float else op.integers(x.lo, x.hi, x.symbolic)
    if target.holds(source):
        return x.but(dtype=target, symbolic=None)
    if x.whole:
        _check_exact(op, x)
    if not (target.has_inf or saturates(target) or x.is_finite):
        op.flag(Hazard.INVALID, x.inf, ~x.has_finite)
    # Going through float64 rounds twice, which can differ from the kernel for integers past 2**53.
    ulps = 1 if not source.is_float and anywhere(x.magnitude > FLOAT64.exact_integers) else 0
    rounded = op.floats(
        x.lo, x.hi, nan=x.nan, pinf=x.pinf, ninf=x.ninf, ulps=ulps, whole=x.whole,
        nonzero=x.nonzero and x.whole, explosive=source is FLOAT64 and op.may_overflow,
    )  # fmt: skip
    return storable(rounded)


def _check_exact(op: Call, x: Range) -> None:
    limit = op.dtype.exact_integers
    reach = arrays.highest(x.magnitude)
    counts_up = x.min != x.max and (not x.dtype.is_float or (x.min >= 0 and reach < _LARGEST_ID))
    if counts_up and not (x.is_constant and arrays.everywhere(op.dtype.round(floats(x.lo)) == x.lo)):
        symbolic = x.symbolic[1] if x.symbolic else None
        op.flag(Hazard.INEXACT, reach > limit, reach=reach, limit=limit, symbolic_reach=symbolic)


def _truncate(op: Call, x: Range) -> Range:
    dtype = op.dtype
    # Twice the limit is exact as a float, where the limit itself may round.
    lo, hi = (
        arrays.integers(np.trunc(clip(end, -2.0 * dtype.max - 4, 2.0 * dtype.max + 4)))
        for end in (x.lo, x.hi)
    )
    outside = x.has_finite & ((lo < dtype.min) | (hi > dtype.max))
    bad = outside | x.has_nonfinite
    reach = (x.max if anywhere(hi > dtype.max) else x.min) if anywhere(outside) else None
    op.flag(
        Hazard.BAD_CAST,
        bad,
        ~x.has_finite | (lo > dtype.max) | (hi < dtype.min),
        reach=reach,
        limit=dtype.max,
    )
    # What a bad cast gives differs between devices.
    bad = bad | ~x.has_finite
    return Range(dtype, pick(bad, dtype.min, lo), pick(bad, dtype.max, hi))


def convert(op: Call, x: Operand, dtype: DType | None = None) -> Range:
    """A tensor or a number cast to a dtype, by default the call's."""
    x = as_range(x)
    dtype = dtype or op.dtype
    return x if x.dtype is dtype else cast(op.step(dtype), x).but(shape=x.shape)


def fill_value(op: Call, value: Operand, operand: int = 0) -> Range:
    """A number that an op writes into its result. Torch raises if it does not fit."""
    x = as_range(value)
    if not isinstance(value, Range) and op.dtype.is_float and (x.is_finite or not op.dtype.has_inf):
        too_large = (x.magnitude > op.dtype.max) | x.inf
        op.flag(Hazard.OVERFLOW, too_large, too_large, operand, raises=True, reach=value, limit=op.dtype.max)
    return convert(op, x)


def promote(op: Call, operand: Operand, dtype: DType | None = None) -> Range:
    """An operand as a pointwise kernel sees it."""
    x = as_range(operand)
    dtype = dtype or op.dtype
    if x.dtype is dtype or x.shape or dtype.opmath is dtype or dtype.holds(x.dtype):
        return convert(op, x, dtype)
    # Beside a 16-bit tensor, some kernels keep a scalar in float32 and others round it first.
    wide = convert(op, x, dtype.opmath).but(dtype=dtype)
    if not op.proving:
        # The CPU rounds a term first, which is how `1.0001 - x` can be 0. Every device keeps a factor.
        return (
            convert(op.step(quiet=True), x, dtype)
            if op.name in _ADDITIONS and wide.magnitude < dtype.max
            else wide
        )
    lo, hi = dtype.round(wide.lo), dtype.round(wide.hi)
    over, under = (hi > dtype.max) & wide.has_finite, (lo < dtype.min) & wide.has_finite
    if op.name in ("mul", "div") and not isinstance(operand, Range):
        over = under = NO
    return wide.but(
        lo=least(wide.lo, greatest(lo, dtype.min)), hi=greatest(wide.hi, least(hi, dtype.max)),
        pinf=wide.pinf | over, ninf=wide.ninf | under, nonzero=False,
    )  # fmt: skip


def common_dtype(a: Operand, b: Operand, default_float: DType) -> DType:
    """The dtype in which torch compares two operands."""
    kinds = ["bool", "int", "float", "complex"]

    def priority(x: Operand) -> int:
        return 0 if not isinstance(x, Range) or x.dtype is PYTHON_INT else 2 if x.shape else 1

    strong, weak = sorted((a, b), key=priority, reverse=True)
    first, second = as_range(strong).dtype, as_range(weak).dtype
    if first.kind != second.kind:
        if kinds.index(first.kind) > kinds.index(second.kind):
            return first
        return default_float if second.is_float and not isinstance(weak, Range) else second
    if priority(strong) > priority(weak) or first.holds(second):
        return first
    if second.holds(first):
        return second
    return first.opmath if first.is_float else PYTHON_INT


@pointwise("prims::copy_to", operands=0, complex=True, shape_only=True)
def copy_to(op: Call, _: Range, source: Range) -> Range:
    return cast(op, source)
