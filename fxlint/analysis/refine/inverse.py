"""Inverse transfer functions: what one op's arguments must be, given its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fxlint.analysis import match
from fxlint.analysis.ir import Value, number_in
from fxlint.domain.arrays import anywhere
from fxlint.domain.dtypes import FLOAT32, DType
from fxlint.domain.ranges import INF, Range, intersection
from fxlint.ops.arithmetic import negated
from fxlint.ops.call import Call, Result
from fxlint.ops.casts import common_dtype
from fxlint.ops.logic import KINDS_THAT_PASS, MIRRORED, OPPOSITE, OUTCOMES, compared
from fxlint.ops.traits import Trait

Constraint = tuple[Value, Range]


def truth(dtype: DType, outcome: bool) -> Range:
    """The values of a dtype that count as true, or as false."""
    if not outcome:
        return Range.exactly(dtype, 0)
    return intersection(Range.anything(dtype), Range.anything(dtype).but(nonzero=True))


def between(dtype: DType, lo: Any, hi: Any, *, nan: bool = False) -> Range:
    """All values of a dtype from `lo` to `hi`. An infinite end is included."""
    if dtype.is_float:
        finite = (max(lo, dtype.min), min(hi, dtype.max)) if lo < INF and hi > -INF else (INF, -INF)
        return Range(dtype, *finite, nan=nan, pinf=hi == INF, ninf=lo == -INF)
    lo = dtype.min if lo <= dtype.min else dtype.max if lo >= dtype.max else -int(-lo // 1)
    hi = dtype.max if hi >= dtype.max else dtype.min if hi <= dtype.min else int(hi // 1)
    return Range(dtype, min(lo, hi), hi)


def outcome_of(allowed: Range) -> bool | None:
    return False if not anywhere(allowed.has_nonzero) else True if not anywhere(allowed.has_zero) else None


def implied(value: Value, allowed: Range) -> Iterator[Constraint]:
    """What the operands of a pointwise op must be, for its result to lie in `allowed`."""
    name = value.name
    outcome = outcome_of(allowed)
    source = value.first
    if any(each.dtype.kind == "complex" for each in (value, *value.inputs)):
        return
    if value.has(Trait.COMPARISON):
        yield from _compared(value, outcome) if outcome is not None else ()
    elif source is None:
        return
    elif name == "logical_not" or (value.is_cast and value.dtype.kind == "bool"):
        if outcome is not None:
            yield source, truth(source.dtype, outcome != (name == "logical_not"))
    elif (name == "logical_and" and outcome) or (name == "logical_or" and outcome is False):
        yield from (
            (each, truth(each.dtype, outcome))
            for each in value.inputs
            if each.dtype.kind == "bool" or outcome
        )
    elif name in KINDS_THAT_PASS:
        if outcome is not None and source.dtype.is_float:
            yield source, _tested(source.dtype, name, outcome)
    elif value.is_cast:
        yield from _uncast(value, source, allowed)
    elif source.dtype is value.dtype and _cannot_wrap(value):
        yield from _undone(value, name, source, allowed)


def _tested(dtype: DType, test: str, outcome: bool) -> Range:
    kinds = ("finite", "nan", "inf", "-inf")
    finite, nan, pinf, ninf = ((kind in KINDS_THAT_PASS[test]) == outcome for kind in kinds)
    return Range(
        dtype, dtype.min if finite else INF, dtype.max if finite else -INF, nan=nan, pinf=pinf, ninf=ninf
    )


def _cannot_wrap(value: Value) -> bool:
    return value.dtype.is_float or value.is_proven_safe


def _uncast(value: Value, source: Value, allowed: Range) -> Iterator[Constraint]:
    bottom, top, nan = allowed.bottom, allowed.top, bool(allowed.nan)
    if not anywhere(allowed.has_finite):
        return
    if not value.dtype.holds(source.dtype):
        if not value.dtype.is_float:
            return
        # Anything beyond the next float would have rounded to that one, or further.
        bottom = value.dtype.below(bottom) if bottom > value.dtype.min else -INF
        top = value.dtype.above(top) if top < value.dtype.max else INF
        bottom, top = (0 if allowed.bottom > 0 else bottom), (0 if allowed.top < 0 else top)
    before = between(source.dtype, bottom, top, nan=nan)
    yield source, before.but(nonzero=not anywhere(allowed.has_zero))


def _undone(value: Value, name: str, source: Value, allowed: Range) -> Iterator[Constraint]:
    dtype, nan = value.dtype, bool(allowed.nan)
    nonzero = not anywhere(allowed.has_zero)
    if not anywhere(allowed.has_finite):
        return
    if name == "neg":
        if dtype.min < 0:
            yield source, intersection(Range.anything(dtype), negated(allowed))
    elif name == "abs":
        yield source, between(dtype, -allowed.top, allowed.top, nan=nan).but(nonzero=nonzero)
    elif value.has(Trait.KEEPS_ZERO) or (match.exponent_of(value) or 0) > 0:
        if nonzero:
            yield source, truth(dtype, True)
    elif value.has(Trait.ARITHMETIC) and len(value.args) == 2 and not value.kwargs:
        constant = number_in(value.args[1])
        if constant is not None and np.isfinite(float(constant)) and constant != 0:
            yield source, _solved(name, dtype, allowed, constant)
        elif name == "mul" and nonzero and not nan:
            yield from ((each, truth(each.dtype, True)) for each in value.inputs)


def _solved(name: str, dtype: DType, allowed: Range, constant: Any) -> Range:
    """The `x` for which `x <op> constant` is allowed."""
    nan, nonzero = bool(allowed.nan), not anywhere(allowed.has_zero)
    if not dtype.is_float and (name in ("mul", "div") or not isinstance(constant, int)):
        if name != "mul" or not isinstance(constant, int):
            return Range.anything(dtype)
        lo, hi = sorted(end // constant for end in (allowed.lo, allowed.hi))
        return between(dtype, lo, hi).but(nonzero=nonzero)
    if dtype.is_float and not dtype.smallest_normal < abs(constant) < dtype.max:
        return Range.anything(dtype)
    inverses: dict[str, Callable[[Any], Any]] = {
        "add": lambda y: y - constant, "sub": lambda y: y + constant, "rsub": lambda y: constant - y,
        "mul": lambda y: y / constant, "div": lambda y: y * constant,
    }  # fmt: skip
    inverse = inverses[name]
    lo, hi = sorted(inverse(end) for end in (allowed.bottom, allowed.top))
    if dtype.is_float:
        is_shift = name not in ("mul", "div")
        blur = abs(constant) if is_shift else abs(inverse(dtype.smallest_normal))
        lo = lo - 4 * dtype.eps * (abs(lo) + blur) if np.isfinite(lo) else min(lo, dtype.max)
        hi = hi + 4 * dtype.eps * (abs(hi) + blur) if np.isfinite(hi) else max(hi, dtype.min)
    return between(dtype, lo, hi, nan=nan).but(nonzero=nonzero and name in ("mul", "div"))


def _compared(value: Value, outcome: bool) -> Iterator[Constraint]:
    left, right = value.args[:2]
    relation = value.name if outcome else OPPOSITE[value.name]
    # Every comparison with NaN is false, except `!=`.
    nan = outcome == (value.name == "ne")
    if left is right:
        if relation in ("eq", "ne") and left.dtype.is_float:
            yield left, _tested(left.dtype, "isnan", relation == "ne")
        return
    ranges = [
        each.fact.proven.merged().but(shape=each.shape) if isinstance(each, Value) else each
        for each in (left, right)
    ]
    dtype = common_dtype(ranges[0], ranges[1], FLOAT32)
    a, b, _ = compared(
        Call(value.name, [Result(dtype, ())], lambda _: (-(1 << 512), 1 << 512), True), *ranges
    )
    for operand, own, other, holds in ((left, a, b, relation), (right, b, a, MIRRORED[relation])):
        if not isinstance(operand, Value) or (nan and anywhere(other.nan)):
            continue
        is_exact = dtype.holds(operand.dtype) or (
            operand.fact.proven.whole and own.magnitude < dtype.exact_integers
        )
        if is_exact or (other.value == 0 and operand.dtype.kind == "int" and dtype.is_float):
            yield operand, _beside(operand, holds, other, nan)


def _beside(operand: Value, relation: str, other: Range, nan: bool) -> Range:
    """The values that stand in a relation to some value of `other`."""
    dtype = operand.dtype
    bottom, top = other.bottom, other.top
    if other.dtype.is_float and not anywhere(other.has_finite):
        bottom, top = (-INF if other.ninf else INF), (INF if other.pinf else -INF)
    if relation == "eq":
        return between(dtype, bottom, top, nan=nan)
    if relation == "ne":
        return _without(operand, other.value, nan)
    if relation in ("gt", "ge"):
        start = (
            bottom
            if relation == "ge" or bottom == INF
            else dtype.min
            if bottom == -INF
            else dtype.above(bottom)
        )
        return between(dtype, start, INF, nan=nan)
    end = top if relation == "le" or top == -INF else dtype.max if top == INF else dtype.below(top)
    return between(dtype, -INF, end, nan=nan)


def _without(operand: Value, excluded: Any, nan: bool) -> Range:
    """An operand's values but one. A range can leave out only 0, an infinity, or one of its ends."""
    dtype, known = operand.dtype, operand.fact.proven.merged()
    if excluded is None or excluded != excluded:
        return Range.anything(dtype)
    lo, hi = -INF, INF
    if excluded == known.bottom or excluded == -INF:
        lo = dtype.min if excluded == -INF else dtype.above(excluded)
    if excluded == known.top or excluded == INF:
        hi = dtype.max if excluded == INF else dtype.below(excluded)
    return between(dtype, lo, hi, nan=nan).but(nonzero=excluded == 0)


def implied_difference(value: Value, allowed: Range) -> Iterator[tuple[tuple[Value, Value], Range]]:
    """What a comparison of two tensors says about `a - b` and `b - a`."""
    outcome = outcome_of(allowed)
    if not value.has(Trait.COMPARISON) or outcome is None or len(value.inputs) != 2:
        return
    a, b = value.inputs
    if a.dtype is not b.dtype or a.dtype.kind not in ("float", "int"):
        return
    relation = value.name if outcome else OPPOSITE[value.name]
    dtype = a.dtype
    can_wrap = not dtype.is_float and (dtype.min == 0 or min(a.fact.proven.min, b.fact.proven.min) < 0)
    for pair, holds in (((a, b), relation), ((b, a), MIRRORED[relation])):
        below, equal, above = OUTCOMES[holds]
        lo, hi = -INF if below or can_wrap else 0, INF if above or can_wrap else 0
        signs = between(dtype, lo, hi, nan=True).but(nonzero=not equal)
        yield pair, intersection(signs, Range.anything(dtype))


def implied_for_all(value: Value, allowed: Range) -> Iterator[Constraint]:
    """What every element of a reduction's argument must be, for every result to lie in `allowed`."""
    name, source = value.name, value.first
    if source is None or value.position or source.dtype.kind == "complex":
        return
    outcome, nan = outcome_of(allowed), bool(allowed.nan)
    if (
        (name in ("all", "any") and outcome is not None and all(size == 1 for size in source.shape))
        or (name == "all" and outcome)
        or (name in ("any", "count_nonzero") and outcome is False)
    ):
        yield source, truth(source.dtype, outcome)
    elif (nan and anywhere(source.fact.proven.nan)) or not anywhere(allowed.has_finite):
        return  # One NaN would hide all the other elements.
    elif match.is_extreme(value, largest=True) or (
        name == "sum" and source.fact.proven.is_nonnegative and _adds_exactly(value)
    ):
        yield source, between(source.dtype, -INF, allowed.top)
    elif match.is_extreme(value, largest=False):
        yield source, between(source.dtype, allowed.bottom, INF)


def _adds_exactly(total: Value) -> bool:
    return total.dtype.holds(total.args[0].dtype) and _cannot_wrap(total)
