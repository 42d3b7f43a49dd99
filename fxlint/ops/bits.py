"""Bitwise logic, shifts, and common divisors and multiples."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from fxlint.domain.arrays import (
    Array,
    anywhere,
    clip,
    exactly,
    greatest,
    integers,
    least,
    pick,
    unbounded,
    varies,
)
from fxlint.domain.ranges import Range, aligned, choose, symbolic_bounds, union
from fxlint.ops.arithmetic import absolute, mul
from fxlint.ops.call import Call
from fxlint.ops.logic import logical_not
from fxlint.ops.table import model, pointwise
from fxlint.ops.traits import Trait


def _each(function: Callable[..., int], *bounds: Array) -> Array:
    """Apply a function of Python ints at each position."""
    if not any(map(varies, bounds)):
        return function(*bounds)
    return integers(
        np.frompyfunc(function, len(bounds), 1)(*(np.asarray(each, dtype=object) for each in bounds))
    )


def _all_ones(*ranges: Range) -> Array:
    """The least 2**k - 1 such that all the values lie between its complement and itself."""
    reach = greatest(*(end for x in ranges for end in (x.hi, ~x.lo)))
    return _each(lambda value: (1 << value.bit_length()) - 1, reach)


def _exact_where_known(
    function: Callable[[Array, Array], Array], a: Range, b: Range, lo: Array, hi: Array
) -> tuple[Array, Array]:
    is_known = (a.lo == a.hi) & (b.lo == b.hi)
    if not anywhere(is_known):
        return lo, hi
    value = function(a.lo, b.lo)
    return pick(is_known, value, lo), pick(is_known, value, hi)


@pointwise("bitwise_not")
def bitwise_not(op: Call, x: Range) -> Range:
    if op.dtype.kind == "bool":
        return logical_not(op, x)
    mirror = op.dtype.max + op.dtype.min
    symbolic = (mirror - x.symbolic[1], mirror - x.symbolic[0]) if x.symbolic else None
    return Range(
        op.dtype, exactly(operator.sub, mirror, x.hi), exactly(operator.sub, mirror, x.lo), symbolic=symbolic
    )


@pointwise("bitwise_and", "__and__", Trait.HASHING, operands=2)
def bitwise_and(op: Call, a: Range, b: Range) -> Range:
    a, b = aligned(a, b)
    if op.dtype.kind == "bool":
        return Range(op.dtype, a.lo & b.lo, a.hi & b.hi)
    # Clearing bits lowers a number, unless it clears the sign.
    hi = least(pick(b.hi < 0, a.hi, greatest(a.hi, b.hi)), pick(a.hi < 0, b.hi, greatest(a.hi, b.hi)))
    hi = least(pick(a.lo >= 0, a.hi, hi), pick(b.lo >= 0, b.hi, hi))
    hi = pick((a.hi < 0) != (b.hi < 0), greatest(a.hi, b.hi), hi)
    lo = pick((a.lo >= 0) | (b.lo >= 0), 0, ~_all_ones(a, b))
    limiting = [x.symbolic[1] for x in (a, b) if x.symbolic and x.min >= 0]
    symbolic = (0, limiting[0]) if limiting else None
    return op.integers(*_exact_where_known(operator.and_, a, b, lo, hi), symbolic)


@pointwise("bitwise_or", "__or__", operands=2)
@pointwise("bitwise_xor", "__xor__", Trait.HASHING, operands=2)
def bitwise_or(op: Call, a: Range, b: Range) -> Range:
    a, b = aligned(a, b)
    is_exclusive = "xor" in op.name
    if op.dtype.kind == "bool" and not is_exclusive:
        return Range(op.dtype, a.lo | b.lo, a.hi | b.hi)
    ones, unsigned = _all_ones(a, b), (a.lo >= 0) & (b.lo >= 0)
    hi = pick(unsigned, least(ones, exactly(operator.add, a.hi, b.hi)), ones)
    if is_exclusive:
        lo = pick(unsigned, 0, ~ones)
    else:
        lo = pick(unsigned, greatest(a.lo, b.lo), least(a.lo, b.lo))
        hi = pick((a.hi < 0) | (b.hi < 0), -1, hi)
    symbolic = None
    if (a.symbolic or b.symbolic) and a.min >= 0 and b.min >= 0:
        symbolic = 0, symbolic_bounds(a)[1] + symbolic_bounds(b)[1]
    return op.integers(
        *_exact_where_known(operator.xor if is_exclusive else operator.or_, a, b, lo, hi), symbolic
    )


def _width(op: Call) -> int:
    return int(op.dtype.max - op.dtype.min).bit_length()


@pointwise("bitwise_left_shift", "__lshift__", operands=2)
def left_shift(op: Call, x: Range, shift: Range) -> Range:
    """A shift that is negative, or as wide as the dtype, gives 0."""
    x, shift = aligned(x, shift)
    width = _width(op)
    lo, hi = (_each(lambda bits: 1 << bits, clip(end, 0, width)) for end in (shift.lo, shift.hi))
    result = mul(op, x, Range(op.dtype, lo, hi))
    clears = (shift.lo < 0) | (shift.hi >= width)
    return choose(clears, union(result, Range.exactly(op.dtype, 0)), result) if anywhere(clears) else result


@pointwise("bitwise_right_shift", "__rshift__", operands=2)
def right_shift(op: Call, x: Range, shift: Range) -> Range:
    """A negative shift counts as the widest."""
    x, shift = aligned(x, shift)
    width = _width(op)
    fewest = pick(shift.hi < 0, width, clip(shift.lo, 0, width))
    most = pick(shift.lo < 0, width, clip(shift.hi, 0, width))
    corners = [_each(operator.rshift, end, bits) for end in (x.lo, x.hi) for bits in (fewest, most)]
    symbolic = (0, x.symbolic[1]) if x.symbolic and x.min >= 0 else None
    return op.integers(least(*corners), greatest(*corners), symbolic)


@pointwise("gcd", "lcm", operands=2)
def common_factor(op: Call, a: Range, b: Range) -> Range:
    a, b = aligned(a, b)
    first, second = absolute(a), absolute(b)
    if op.name == "gcd":
        lo = ((first.lo > 0) | (second.lo > 0)) * 1
        hi = greatest(first.hi, second.hi)
        hi = least(pick(first.lo > 0, first.hi, hi), pick(second.lo > 0, second.hi, hi))
    else:
        lo = pick((first.lo > 0) & (second.lo > 0), greatest(first.lo, second.lo), 0)
        hi = exactly(operator.mul, unbounded(first.hi), second.hi)
    function = math.gcd if op.name == "gcd" else math.lcm
    result = op.integers(*_exact_where_known(lambda x, y: _each(function, x, y), a, b, lo, hi))
    # The most negative number has no absolute value, and takes its sign into the result.
    return choose((first.hi > op.dtype.max) | (second.hi > op.dtype.max), Range.anything(op.dtype), result)


@model("hash_tensor")
def hash_tensor(
    op: Call, x: Range, dim: list[int] | None = None, *, keepdim: bool = False, mode: int = 0
) -> Range:
    op.reduces(x, dim, keepdim)
    return Range.finite(op.dtype)
