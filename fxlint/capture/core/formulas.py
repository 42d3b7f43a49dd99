"""Working out from the source how a constant in a graph follows from numbers read before a break.

After `n = mask.sum().item()`, dynamo traces `total / max(n, 1)` as `total / 7`.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxlint.finding import Location
from fxlint.source.syntax import Extent, expression_at, extent_of, function_around, tree_of
from fxlint.source.uses import tests_in

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}  # fmt: skip
_BUILTINS: dict[str, Callable[..., Any]] = {
    "max": torch.sym_max, "min": torch.sym_min, "int": torch.sym_int, "float": torch.sym_float,
}  # fmt: skip
_MAX_DEPTH = 8


class _NoFormula(Exception):
    """The source does something that is not followed here."""


class Formulas:
    """Symbolic numbers, by the expression in the source that gave them."""

    def __init__(self, *, in_scripts: bool) -> None:
        """`in_scripts` follows code outside any function too."""
        self._in_scripts = in_scripts
        self._numbers: dict[tuple[str, Extent], Any] = {}
        self._sizes: dict[tuple[str, Extent], Any] = {}

    def add_number(self, location: Location | None, symbol: Any) -> None:
        """The expression at this location gives this symbolic number."""
        if location and (expression := expression_at(location)):
            self._numbers[location.file, extent_of(expression)] = symbol

    def add_size(self, location: Location | None, symbol: Any) -> None:
        """The expression at this location gives tensors with this symbolic size."""
        if location and (expression := expression_at(location)):
            self._sizes[location.file, extent_of(expression)] = symbol

    def operands_at(self, location: Location | None) -> Iterator[Any]:
        """Those operands of the expression at a location that are formulas in the symbolic numbers."""
        if location is None or not (self._numbers or self._sizes):
            return
        expression, function = expression_at(location), function_around(location)
        if function is None and self._in_scripts:
            function = tree_of(location.file)
        if expression is None or function is None:
            return
        for operand in ast.iter_child_nodes(expression):
            try:
                number = self._evaluate(operand, location.file, function, _MAX_DEPTH)
            except (_NoFormula, ZeroDivisionError):
                continue
            if isinstance(number, torch.SymInt | torch.SymFloat):
                yield number

    def _evaluate(self, node: ast.AST, file: str, function: ast.AST, depth: int) -> Any:
        def value(part: ast.AST) -> Any:
            return self._evaluate(part, file, function, depth - 1)

        if not depth:
            raise _NoFormula
        if (file, extent_of(node)) in self._numbers:
            return self._numbers[file, extent_of(node)]
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return node.value
        if isinstance(node, ast.Name):
            return value(_definition(node, function))
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if (tensor := _measured(node)) is not None:
            made_by = _definition(tensor, function) if isinstance(tensor, ast.Name) else tensor
            if (file, extent_of(made_by)) in self._sizes:
                return self._sizes[file, extent_of(made_by)]
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "id", "")
            if name in _BUILTINS and len(node.args) == 1 + (name in ("max", "min")):
                return _BUILTINS[name](*map(value, node.args))
        raise _NoFormula


def _measured(node: ast.AST) -> ast.AST | None:
    """The `x` of `len(x)`, `x.numel()`, `x.size(0)` or `x.shape[0]`."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "len" and node.args:
        return node.args[0]
    inner = (
        node.func if isinstance(node, ast.Call) else node.value if isinstance(node, ast.Subscript) else None
    )
    return (
        inner.value if isinstance(inner, ast.Attribute) and inner.attr in ("numel", "size", "shape") else None
    )


def _definition(name: ast.Name, function: ast.AST) -> ast.AST:
    """What a variable is assigned, if that happens once and no test looks at it."""

    def mentions(tree: ast.AST, context: type) -> int:
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        return sum(node.id == name.id and isinstance(node.ctx, context) for node in names)

    if mentions(function, ast.Store) == 1 and not any(
        mentions(test, ast.Load) for test in tests_in(function)
    ):
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and mentions(node.targets[0], ast.Store):
                return node.value
    raise _NoFormula
