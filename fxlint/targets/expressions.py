"""Arithmetic over numbers and named sizes, such as `2*N - 1`. The text is parsed, never evaluated."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy

from fxlint.domain.sizes import size_symbol
from fxlint.errors import UsageError
from fxlint.limits import MAX_DIGITS, LimitError, check_name
from fxlint.spelling import excerpt

Quantity: TypeAlias = "int | float | sympy.Expr"

_MAX_OPERATORS = 64
_MAX_DEGREE = 16
_MAX_TERMS = 256
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


def parse_quantity(text: str) -> Quantity:
    """A Python number, or a sympy expression if the text names a size."""
    text = text.strip()
    shown = f"`{excerpt(text)}`"
    try:
        tree = ast.parse(text.replace("^", "**"), mode="eval").body
        if _operators_in(tree) > _MAX_OPERATORS:
            raise LimitError(f"it has over {_MAX_OPERATORS} operators")
        return _build(tree)
    except LimitError as error:
        raise LimitError(f"{shown} is too large: {error}") from None
    except OverflowError:
        raise LimitError(f"{shown} is not a number of at most {MAX_DIGITS} digits") from None
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise UsageError(f"{shown} is not a number, a named size or arithmetic such as 2*N-1") from None


def check_magnitude(quantity: Quantity, sizes: Mapping[str, int]) -> None:
    """Refuse a quantity that is too long to work out when the named sizes reach these values."""
    if not isinstance(quantity, sympy.Expr):
        return
    try:
        _check_digits(quantity, sizes)
    except OverflowError:
        given = excerpt(", ".join(f"{name}={sizes[name]}" for name in size_names(quantity) if name in sizes))
        raise LimitError(f"`{excerpt(quantity)}` can have over {MAX_DIGITS} digits at {given}") from None


def size_names(quantity: Quantity | None) -> list[str]:
    return sorted(map(str, quantity.free_symbols)) if isinstance(quantity, sympy.Expr) else []


def evaluate(quantity: Quantity, sizes: Mapping[str, int]) -> int | float:
    """The value of a quantity when the named sizes have these values."""
    if not isinstance(quantity, sympy.Expr):
        return quantity
    check_magnitude(quantity, sizes)
    names = size_names(quantity)
    try:
        value: int | float = _plain(quantity.subs({size_symbol(name): sizes[name] for name in names}))
    except (ValueError, TypeError, ArithmeticError):
        given = ", ".join(f"{name}={sizes[name]}" for name in names)
        raise UsageError(f"`{excerpt(quantity)}` has no value at {excerpt(given)}") from None
    return value


def _operators_in(node: ast.expr) -> int:
    """The operators of arithmetic. Those inside a list or a call are not built, and so do not count."""
    if isinstance(node, ast.BinOp):
        return 1 + _operators_in(node.left) + _operators_in(node.right)
    return 1 + _operators_in(node.operand) if isinstance(node, ast.UnaryOp) else 0


def _build(node: ast.expr) -> Quantity:
    # Each part is checked as it is made, since the next operator could take forever on one that is too large.
    value = _plain(_applied(node))
    _check_digits(value, {})
    if isinstance(value, sympy.Expr):
        _check_expansion(*_expansion(value))
    return value


def _applied(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return value
        case ast.Name(id="inf"):
            return math.inf
        case ast.Name(id=name) if name.lower() != "nan":
            check_name(name)
            return size_symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_build(operand)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _build(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = _build(left), _build(right)
            if isinstance(op, ast.Pow):
                _check_power(a, b)
            return _OPERATORS[type(op)](a, b)
    raise ValueError(type(node).__name__)


def _check_power(base: Quantity, exponent: Quantity) -> None:
    """Refuse a power that would take all the time and memory there is, as 9**9**9 does."""
    if isinstance(exponent, sympy.Expr):
        if isinstance(base, sympy.Expr) or not exponent.is_polynomial():
            raise ValueError(exponent)
    elif isinstance(base, sympy.Expr):
        _check_expansion(abs(exponent), 1)
    elif exponent > 0 and exponent * math.log10(max(abs(base), 1)) > MAX_DIGITS:
        raise OverflowError


def _check_digits(quantity: Quantity, sizes: Mapping[str, int]) -> None:
    if isinstance(quantity, float):
        return
    if (abs(quantity) if isinstance(quantity, int) else _magnitude(quantity, sizes)) >= 10**MAX_DIGITS:
        raise OverflowError


def _magnitude(value: sympy.Expr, sizes: Mapping[str, int]) -> float:
    """A bound on every part of an expression. A size that is not given counts as 1."""
    if value.is_Symbol:
        return float(max(sizes.get(value.name, 1), 1))
    if not value.args:
        return max(abs(float(value)), 1.0) if value.is_finite else 1.0
    parts = [_magnitude(part, sizes) for part in value.args]
    return math.pow(*parts) if value.is_Pow else math.prod(parts) if value.is_Mul else sum(parts)


def _expansion(value: sympy.Expr) -> tuple[float, int]:
    """The degree of an expression, and how many terms it can have once it is multiplied out."""
    if not value.args:
        return int(value.is_Symbol), 1
    degrees, terms = zip(*map(_expansion, value.args), strict=True)
    if value.is_Mul:
        return sum(degrees), math.prod(terms)
    if value.is_Pow and value.exp.is_number:
        times = math.ceil(abs(value.exp))
        return degrees[0] * times, math.comb(terms[0] + times - 1, times)
    return max(degrees), sum(terms)


def _check_expansion(degree: float, terms: int) -> None:
    if degree > _MAX_DEGREE:
        raise LimitError(f"its degree is over {_MAX_DEGREE}")
    if terms > _MAX_TERMS:
        raise LimitError(f"multiplied out, it has over {_MAX_TERMS} terms")


def _plain(value: Any) -> Quantity:
    if isinstance(value, sympy.Expr) and value.free_symbols:
        return value
    if isinstance(value, int | sympy.Integer):
        return int(value)
    if math.isnan(value):
        raise ValueError(value)
    return float(value)
