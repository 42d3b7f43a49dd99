"""Comparisons, boolean logic, and choosing between values."""

from __future__ import annotations

from typing import Any

from fxlint.domain.arrays import NO, YES, anywhere, greatest, least, pick
from fxlint.domain.dtypes import FLOAT32, DType
from fxlint.domain.ranges import INF, Range, aligned, choose, overlap, symbolic_bounds, union
from fxlint.ops.arithmetic import negated
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, common_dtype, convert, fill_value, promote
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait

MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
"""The comparison that gives the same result with its operands swapped."""
KINDS_THAT_PASS = {
    "isfinite": {"finite"}, "isnan": {"nan"}, "isinf": {"inf", "-inf"},
    "isposinf": {"inf"}, "isneginf": {"-inf"},
}  # fmt: skip
OUTCOMES = {
    "lt": (True, False, False), "le": (True, True, False), "eq": (False, True, False),
    "ne": (True, False, True), "ge": (False, True, True), "gt": (False, False, True),
}  # fmt: skip
"""What each comparison gives for a left operand that is below, equal to and above the right one."""
OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
"""The comparison that gives the other result, NaN aside."""


def compared(op: Call, a: Operand, b: Operand) -> tuple[Range, Range, DType]:
    """Two operands as a comparison sees them, and the dtype that they share."""
    dtype = common_dtype(a, b, FLOAT32)
    quiet = op.step(dtype, quiet=True)
    # Every comparison kernel may round a scalar to the tensor's dtype, so both roundings count.
    quiet.proving, quiet.may_overflow = True, True
    first, second = aligned(promote(quiet, a), promote(quiet, b))
    return first, second, dtype


@pointwise("eq", "ne", "lt", "le", "gt", "ge", Trait.COMPARISON, operands=0)
def compare(op: Call, left: Operand, right: Operand) -> Range:
    a, b, _ = compared(op, left, right)
    relation = op.name
    if relation in ("gt", "ge"):
        a, b, relation = b, a, MIRRORED[relation]
    unordered = a.nan | b.nan
    ordered = (a.has_finite | a.inf) & (b.has_finite | b.inf)
    if relation in ("eq", "ne"):
        equal = overlap(a.but(nan=NO), b)
        unequal = unordered | (ordered & ((a.bottom != b.top) | (a.top != b.bottom)))
        return op.truth(equal, unequal) if relation == "eq" else op.truth(unequal, equal)
    strict = relation == "lt"
    holds = ordered & (a.bottom < b.top if strict else a.bottom <= b.top)
    fails = unordered | (ordered & (a.top >= b.bottom if strict else a.top > b.bottom))
    if (a.symbolic or b.symbolic) and not a.dtype.is_float:
        (a_lo, a_hi), (b_lo, b_hi) = symbolic_bounds(a), symbolic_bounds(b)
        fails = fails & (not op.is_at_most(a_hi + int(strict), b_lo))
        holds = holds & (not op.is_at_most(b_hi + int(not strict), a_lo))
    return op.truth(holds, fails)


@pointwise("isnan", Trait.PREDICATE, Trait.EXPECTS_NAN, operands=0, complex=True, saturates=True)
def isnan(op: Call, x: Range) -> Range:
    return op.truth(x.nan, x.has_finite | x.inf)


@pointwise("isinf", Trait.PREDICATE, Trait.EXPECTS_INF, operands=0, complex=True, saturates=True)
def isinf(op: Call, x: Range) -> Range:
    return op.truth(x.inf, x.has_finite | x.nan)


@pointwise("isposinf", Trait.PREDICATE, Trait.EXPECTS_INF, operands=0, saturates=True)
def isposinf(op: Call, x: Range) -> Range:
    return op.truth(x.pinf, x.has_finite | x.nan | x.ninf)


@pointwise("isneginf", Trait.PREDICATE, Trait.EXPECTS_INF, operands=0, saturates=True)
def isneginf(op: Call, x: Range) -> Range:
    return op.truth(x.ninf, x.has_finite | x.nan | x.pinf)


@pointwise(
    "isfinite",
    Trait.PREDICATE,
    Trait.EXPECTS_NAN,
    Trait.EXPECTS_INF,
    operands=0,
    complex=True,
    saturates=True,
)
def isfinite(op: Call, x: Range) -> Range:
    return op.truth(x.has_finite, x.has_nonfinite)


@pointwise("logical_not", operands=0, complex=True)
def logical_not(op: Call, x: Range) -> Range:
    return op.truth(x.has_zero, x.has_nonzero)


@pointwise("logical_and", "logical_or", "logical_xor", operands=0)
def logical(op: Call, left: Operand, right: Operand) -> Range:
    a, b, _ = compared(op, left, right)
    if op.name.endswith("_and"):
        return op.truth(a.has_nonzero & b.has_nonzero, a.has_zero | b.has_zero)
    if op.name.endswith("_or"):
        return op.truth(a.has_nonzero | b.has_nonzero, a.has_zero & b.has_zero)
    differ = (a.has_nonzero & b.has_zero) | (a.has_zero & b.has_nonzero)
    return op.truth(differ, (a.has_nonzero & b.has_nonzero) | (a.has_zero & b.has_zero))


@pointwise("where", Trait.SELECTION, operands=0, complex=True, saturates=True)
def where(op: Call, condition: Range, if_true: Operand, if_false: Operand) -> Range:
    condition, a, b = aligned(condition, convert(op, if_true), convert(op, if_false))
    return choose(~condition.has_zero, a, choose(~condition.has_nonzero, b, union(a, b)))


@pointwise("masked_fill", Trait.SELECTION, operands=0, complex=True, saturates=True)
def masked_fill(op: Call, x: Range, mask: Range, value: Operand) -> Range:
    return where(op, mask, fill_value(op, value, operand=2), x)


def larger(a: Range, b: Range) -> Range:
    """The elementwise maximum. NaN wins."""
    a, b = aligned(a, b)
    if not a.dtype.is_float:
        symbolic = union(a, b).symbolic if a.symbolic or b.symbolic else None
        return Range(a.dtype, greatest(a.lo, b.lo), greatest(a.hi, b.hi), symbolic=symbolic)
    a_wins = a.has_finite & (a.hi >= b.bottom)
    b_wins = b.has_finite & (b.hi >= a.bottom)
    lo = least(pick(a_wins, greatest(a.lo, b.bottom), INF), pick(b_wins, greatest(b.lo, a.bottom), INF))
    hi = greatest(pick(a_wins, a.hi, -INF), pick(b_wins, b.hi, -INF))
    return Range(
        a.dtype, lo, hi, nan=a.nan | b.nan, ninf=a.ninf & b.ninf,
        pinf=(a.pinf & (b.has_finite | b.inf)) | (b.pinf & (a.has_finite | a.inf)),
        whole=a.whole and b.whole, nonzero=not (anywhere(a.has_zero) or anywhere(b.has_zero)),
    )  # fmt: skip


def smaller(a: Range, b: Range) -> Range:
    """The elementwise minimum. NaN wins."""
    result = negated(larger(negated(a), negated(b)))
    if a.dtype.is_float or not (a.symbolic or b.symbolic):
        return result
    tighter = b if b.symbolic and (not a.symbolic or b.max <= a.max) else a
    return result.but(symbolic=(result.min, symbolic_bounds(tighter)[1]))


def _rounded(op: Call, x: Range) -> Range:
    if not op.dtype.is_float:
        return op.integers(x.lo, x.hi, x.symbolic) if op.dtype.kind == "int" and op.relational_bound else x
    nonzero = x.nonzero and op.dtype.opmath is op.dtype
    return op.floats(x.lo, x.hi, nan=x.nan, pinf=x.pinf, ninf=x.ninf, whole=x.whole, nonzero=nonzero)


def _propose_end(op: Call, end: Range, text: str) -> None:
    if (value := end.value) is not None:
        op.propose(op.dtype.round(value) if op.dtype.is_float else value, text)


@pointwise("maximum", "max.other", "clamp_min", Trait.MAXIMUM, Trait.CLAMP, operands=2, saturates=True)
def maximum(op: Call, a: Range, b: Range) -> Range:
    for end in (a, b):
        _propose_end(op, end, "this is exactly {value} at its lower limit")
    return _rounded(op, larger(a, b))


@pointwise("minimum", "min.other", "clamp_max", Trait.MINIMUM, Trait.CLAMP, operands=2, saturates=True)
def minimum(op: Call, a: Range, b: Range) -> Range:
    for end in (a, b):
        _propose_end(op, end, "this is exactly {value} at its upper limit")
    return _rounded(op, smaller(a, b))


@pointwise("fmax", "fmin", Trait.PARTIAL, Trait.CLAMP, operands=2, saturates=True)
def extreme_of_numbers(op: Call, a: Range, b: Range) -> Range:
    result = (larger if op.name == "fmax" else smaller)(a, b)
    if op.dtype.is_float:
        result = union(result, a.only_where(b.nan), b.only_where(a.nan)).but(nan=a.nan & b.nan)
    return _rounded(op, result)


@pointwise("clamp", Trait.CLAMP, operands=3, saturates=True)
def clamp(op: Call, x: Range, low: Range | None = None, high: Range | None = None) -> Range:
    if low is not None:
        x = larger(x, low)
        _propose_end(op, low, "the clamp gives exactly {value} at its lower end")
    if high is not None:
        x = smaller(x, high)
        _propose_end(op, high, "the clamp gives exactly {value} at its upper end")
    return _rounded(op, x)


@pointwise("hardtanh", Trait.CLAMP, saturates=True)
def hardtanh(op: Call, x: Range, low: Operand = -1, high: Operand = 1) -> Range:
    return clamp(op, x, promote(op, low), promote(op, high))


@pointwise("relu", Trait.MAXIMUM, Trait.CLAMP, Trait.KEEPS_ZERO, saturates=True)
def relu(op: Call, x: Range) -> Range:
    op.propose(0, "relu gives exactly 0 for every negative value")
    return larger(x, Range.exactly(op.dtype, 0))


@pointwise("nan_to_num", Trait.EXPECTS_NAN, Trait.EXPECTS_INF, saturates=True)
def nan_to_num(op: Call, x: Range, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Range:
    if not op.dtype.is_float:
        return x
    result = x.but(nan=NO, pinf=NO, ninf=NO)
    for flag, given, default in (
        (x.nan, nan, 0),
        (x.pinf, posinf, op.dtype.max),
        (x.ninf, neginf, op.dtype.min),
    ):
        if anywhere(flag):
            stand_in = convert(op, as_range(default if given is None else given))
            result = union(result, stand_in.only_where(flag & YES))
    return result
