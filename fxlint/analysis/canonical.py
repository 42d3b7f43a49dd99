"""Rewrites that give one spelling to equal computations, before an op is evaluated.

Each is exact: the results agree bit for bit, apart from the sign of a zero, which no range tells.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import Value, key_of, number_in
from fxlint.domain.arrays import anywhere
from fxlint.domain.dtypes import OPAQUE
from fxlint.ops.logic import MIRRORED
from fxlint.ops.table import find_model
from fxlint.ops.traits import Trait


@dataclass(frozen=True)
class Spelling:
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def canonicalize(value: Value) -> Hashable:
    """Rewrite a new value's op and arguments, and get its key for value numbering.

    Calls with equal keys give equal results. The value's operands are canonical already.
    """
    args = key_of(value.args)
    written = value.name, id(value.model), args
    if (
        value.model
        and not value.has(Trait.VIEW)
        and value.dtype.kind != "complex"
        and value.dtype is not OPAQUE
        and not all(each.fact.is_constant for each in value.inputs)
    ):
        for rewrite in _REWRITES:
            if spelling := rewrite(value):
                value.respell(spelling.name, find_model(spelling.name), spelling.args, spelling.kwargs)
                args = key_of(value.args)
    call = value.name, id(value.model), frozenset(args) if _commutes(value) else args
    # Spellings of a maximum can pick different zeros, whose sign a division shows.
    return (
        written if value.has(Trait.CLAMP) else call,
        key_of(sorted(value.kwargs.items())) if value.kwargs else (),
        tuple(value.results),
    )


_SYNONYMS = {"true_divide": "div", "_is_any_true": "any", "_is_all_true": "all"}
_ON_BOOLS = {
    "bitwise_not": "logical_not", "bitwise_and": "logical_and", "mul": "logical_and",
    "minimum": "logical_and", "bitwise_or": "logical_or", "add": "logical_or", "maximum": "logical_or",
}  # fmt: skip
_COMMUTATIVE = {"add", "mul", "maximum", "minimum", "logical_and", "logical_or"}


def _commutes(value: Value) -> bool:
    is_commutative = value.name in _COMMUTATIVE and len(value.args) == 2 and not value.kwargs
    return is_commutative and (value.has(Trait.CLAMP) or _rounds_alike(value))


def _rounds_alike(value: Value) -> bool:
    """False where a 16-bit kernel may round a wider scalar as its first operand, and not as its second."""
    dtype = value.dtype

    def fits(operand: Any) -> bool:
        if isinstance(operand, Value) and (operand.shape or dtype.holds(operand.dtype)):
            return True
        return (number := number_in(operand)) is not None and float(dtype.round(number)) == number

    return dtype.opmath is dtype or all(map(fits, value.args[:2]))


def _synonym(value: Value) -> Spelling | None:
    name = _SYNONYMS.get(value.name)
    if value.is_pointwise and len(value.args) == 2 and value.has(Trait.MAXIMUM, Trait.MINIMUM):
        name = "maximum" if value.has(Trait.MAXIMUM) else "minimum"
    if value.dtype.kind == "bool" and all(isinstance(each, Value) for each in value.args):
        name = None if value.kwargs else _ON_BOOLS.get(name or value.name, name)
    return Spelling(name, value.args, value.kwargs) if name and name != value.name else None


def _constant_second(value: Value) -> Spelling | None:
    is_comparison = value.has(Trait.COMPARISON)
    if not (is_comparison or _commutes(value)) or len(value.args) != 2 or value.kwargs:
        return None
    a, b = value.args
    if not isinstance(b, Value) or number_in(a) is None or number_in(b) is not None:
        return None
    return Spelling(MIRRORED[value.name] if is_comparison else value.name, (b, a))


def _negated(operand: Any) -> Value | None:
    is_negation = isinstance(operand, Value) and operand.name == "neg" and operand.dtype.is_float
    return operand.first if is_negation else None


def _signs(value: Value) -> Spelling | None:
    """`a + (-b)` is `a - b`, `a - (-b)` is `a + b`, and `x * -1` is `-x`."""
    if not value.dtype.is_float or value.first is None:
        return None
    a, b = value.first, value.argument(1)
    if value.name in ("mul", "div") and not value.kwargs and number_in(b) == -1:
        return Spelling("neg", (a,)) if _is_like(a, value) else None
    if value.name not in ("add", "sub") or (alpha := value.argument(2, "alpha", 1)) not in (1, -1):
        return None
    subtracts = (value.name == "sub") == (alpha == 1)
    if positive := _negated(b):
        b, subtracts = positive, not subtracts
    if not subtracts and (positive := _negated(a)) and _rounds_alike(value):
        return Spelling("sub", (b, positive)) if isinstance(b, Value) else Spelling("rsub", (positive, b))
    spelling = Spelling("sub" if subtracts else "add", (a, b))
    return spelling if alpha != 1 or b is not value.args[1] else None


def _square(value: Value) -> Spelling | None:
    """`x * x`, through any views, and `x ** 2` are a square, which is never negative."""
    if value.dtype.kind != "float" or value.first is None:
        return None
    if value.name == "addcmul" and value.args[1] is value.args[2]:
        return Spelling("fxlint::add_square", value.args, value.kwargs)
    if value.name == "mul" and isinstance(value.args[1], Value):
        own = index_maps.identity_map(value)
        a, b = (index_maps.original(each, index_maps.broadcast_map(own, each)) for each in value.args)
        is_square = a == b and value.first.shape == value.shape
    else:
        is_square = value.name == "pow" and match.is_square(value) and _is_like(value.first, value)
    return Spelling("fxlint::square", (value.first,)) if is_square else None


def _plain_mask(value: Value) -> Spelling | None:
    """`where(~mask, a, b)` is `where(mask, b, a)`."""
    mask = value.first if value.name == "where" else None
    if mask is None or mask.name != "logical_not" or mask.args[0].dtype.kind != "bool":
        return None
    return Spelling("where", (mask.args[0], value.args[2], value.args[1]))


def _clamp(value: Value) -> Spelling | None:
    """A constant limit makes a `clamp`, and one that varies a `maximum` or `minimum`."""
    if value.name == "clamp":
        low, high = value.argument(1), value.argument(2)
        limit = high if low is None else low
        varies = None in (low, high) and isinstance(limit, Value) and number_in(limit) is None
        return Spelling("minimum" if low is None else "maximum", (value.first, limit)) if varies else None
    if value.name in ("maximum", "minimum"):
        return _limited(*value.args, is_low=value.name == "maximum")
    return _selected_limit(value)


def _limited(x: Value, limit: Any, *, is_low: bool) -> Spelling | None:
    return None if number_in(limit) is None else Spelling("clamp", (x, limit) if is_low else (x, None, limit))


def _selected_limit(value: Value) -> Spelling | None:
    """`where(x < c, c, x)` and `x.masked_fill(x < c, c)`."""
    test, if_true, if_false = match.selection_of(value) or (None, None, None)
    if test is None or not test.has(Trait.COMPARISON) or test.name in ("eq", "ne"):
        return None
    x: Value = test.args[0]
    limit = number_in(test.args[1])
    other = if_true if if_false is x else if_false if if_true is x else None
    if limit is None or not _is_like(x, value) or not x.dtype.min <= limit <= x.dtype.max:
        return None
    if not x.dtype.is_float and _is_float(test.args[1]):
        return None  # The test rounds the integers, where a clamp does not.
    if number_in(other) not in (limit, x.dtype.round(limit) if x.dtype.is_float else limit):
        return None
    if if_true is x and anywhere(x.fact.proven.nan):
        return None  # NaN fails the test and is replaced, where a clamp keeps it.
    return _limited(x, other, is_low=(test.name in ("lt", "le")) == (if_false is x))


def _is_float(operand: Any) -> bool:
    return operand.dtype.is_float if isinstance(operand, Value) else isinstance(operand, float)


def _is_like(operand: Value, value: Value) -> bool:
    return operand.dtype is value.dtype and operand.shape == value.shape


_REWRITES: tuple[Callable[[Value], Spelling | None], ...] = (
    _synonym, _constant_second, _signs, _constant_second, _square, _plain_mask, _clamp,
)  # fmt: skip
