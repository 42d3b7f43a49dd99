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

Quantity: TypeAlias = "int | float | sympy.Expr"

_MAX_POWER_BITS = 1024
_MAX_SYMBOLIC_EXPONENT = 8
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
    try:
        return _plain(_build(ast.parse(text.replace("^", "**"), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError):
        raise UsageError(f"`{text}` is not a number, a named size or arithmetic such as 2*N-1") from None


def size_names(quantity: Quantity | None) -> list[str]:
    return sorted(map(str, quantity.free_symbols)) if isinstance(quantity, sympy.Expr) else []


def evaluate(quantity: Quantity, sizes: Mapping[str, int]) -> int | float:
    """The value of a quantity when the named sizes have these values."""
    if not isinstance(quantity, sympy.Expr):
        return quantity
    names = size_names(quantity)
    try:
        value: int | float = _plain(quantity.subs({size_symbol(name): sizes[name] for name in names}))
    except (ValueError, TypeError, ArithmeticError):
        given = ", ".join(f"{name}={sizes[name]}" for name in names)
        raise UsageError(f"`{quantity}` has no value at {given}") from None
    return value


def _build(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return value
        case ast.Name(id="inf"):
            return math.inf
        case ast.Name(id=name) if name.lower() != "nan":
            return size_symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_build(operand)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _build(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = _build(left), _build(right)
            if isinstance(op, ast.Pow) and _is_huge_power(a, b):
                raise OverflowError
            return _OPERATORS[type(op)](a, b)
    raise ValueError(ast.dump(node))


def _is_huge_power(base: Any, exponent: Any) -> bool:
    """Whether working out the power would take all the time and memory there is, as 9**9**9 does."""
    if isinstance(exponent, sympy.Expr):
        return isinstance(base, sympy.Expr) or not exponent.is_polynomial()
    if isinstance(base, sympy.Expr):
        return bool(abs(exponent) > _MAX_SYMBOLIC_EXPONENT)
    return bool(abs(exponent) * math.log2(max(abs(base), 1)) > _MAX_POWER_BITS)


def _plain(value: Any) -> Quantity:
    if isinstance(value, sympy.Expr) and value.free_symbols:
        return value
    if isinstance(value, int | sympy.Integer):
        return int(value)
    if math.isnan(value):
        raise ValueError(value)
    return float(value)
