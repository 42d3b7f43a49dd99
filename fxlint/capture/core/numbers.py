"""Python numbers that depend on tensors or on named sizes, as nodes of the graph."""

from __future__ import annotations

from typing import Any

import sympy
from torch import fx

from fxlint.capture.core.graph import GraphBuilder, info_of, type_of
from fxlint.domain.dtypes import BOOL, FLOAT64, PYTHON_INT, DType

# Sympy's classes and torch's additions to them, by name.
_COMPARISONS = {
    "Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le",
    "StrictGreaterThan": "gt", "GreaterThan": "ge",
    "And": "logical_and", "Or": "logical_or", "Not": "logical_not",
}  # fmt: skip
_SAME_TYPE = {
    "Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "Abs": "abs", "Pow": "pow",
    "PowByNatural": "pow", "FloorDiv": "floor_divide", "CleanDiv": "floor_divide", "Mod": "remainder",
    "PythonMod": "remainder",
}  # fmt: skip
_TO_FLOAT = {"ToFloat": "fxlint::cast", "IntTrueDiv": "div", "FloatTrueDiv": "div", "FloatPow": "pow"}
_TO_INT = {"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "round"}
_MATH_PREFIX = "OpaqueUnaryFn_"


class Numbers:
    """Turns sympy expressions into nodes, so that numbers are analysed exactly as tensors are."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._nodes: dict[sympy.Basic, fx.Node] = {}

    def define(self, symbol: sympy.Symbol, node: fx.Node) -> None:
        info_of(node).symbol = symbol
        self._nodes[symbol] = node

    def argument(self, expr: Any) -> Any:
        """A node for the expression, or a plain number if it is constant."""
        if isinstance(expr, int | float):
            return expr
        if not expr.free_symbols:
            return bool(expr) if expr.is_Boolean else int(expr) if expr.is_Integer else float(expr)
        if expr not in self._nodes:
            self._nodes[expr] = self._lower(expr)
        return self._nodes[expr]

    def _lower(self, expr: sympy.Basic) -> fx.Node:
        function = type(expr).__name__
        if function == "Piecewise":
            return self._unknown(expr)
        args = [self.argument(part) for part in expr.args]
        if function in _COMPARISONS:
            return self._fold(_COMPARISONS[function], args, BOOL)
        if function in _SAME_TYPE:
            return self._fold(
                _SAME_TYPE[function], args, FLOAT64 if any(map(_is_float, args)) else PYTHON_INT
            )
        if function in _TO_FLOAT or function.startswith(_MATH_PREFIX):
            return self._fold(_TO_FLOAT.get(function, function.removeprefix(_MATH_PREFIX)), args, FLOAT64)
        if function in _TO_INT:
            return self._fold("fxlint::cast", [self._fold(_TO_INT[function], args, FLOAT64)], PYTHON_INT)
        return self._unknown(expr)

    def _unknown(self, expr: sympy.Basic) -> fx.Node:
        dtype = PYTHON_INT if expr.is_integer else FLOAT64 if isinstance(expr, sympy.Expr) else BOOL
        symbols = sorted(expr.free_symbols, key=str)
        return self._builder.call("fxlint::unknown", [self._nodes[symbol] for symbol in symbols], (dtype, ()))

    def _fold(self, name: str, args: list[Any], dtype: DType) -> fx.Node:
        node = self._builder.call(name, args[:2], (dtype, ()))
        for arg in args[2:]:
            node = self._builder.call(name, (node, arg), (dtype, ()))
        return node


def _is_float(arg: Any) -> bool:
    return type_of(arg)[0].is_float if isinstance(arg, fx.Node) else isinstance(arg, float)
