"""Keeps `.item()` results, data-dependent sizes and named sizes symbolic while a program runs for real."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from types import ModuleType
from typing import Any

import sympy
import torch
from torch import fx

from fxlint.capture.core.graph import GraphBuilder, Source, Type, info_of, type_of
from fxlint.domain.dtypes import BOOL, FLOAT64, INT64, PYTHON_INT, DType, dtype_named
from fxlint.domain.sizes import MAX_SIZE, size_symbol
from fxlint.torch_compat.dispatch import Op, describe, map_leaves, storage_id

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


class _Numbers:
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


SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SAME_SHAPE = {"detach", "alias", "clone", "_to_copy", "zeros_like", "ones_like", "empty_like", "full_like"}
_OPEN_END = 1 << 62


class Symbols:
    """The symbols of one recording. It costs nothing until the first one is needed."""

    def __init__(
        self,
        builder: GraphBuilder,
        node_of: Callable[[torch.Tensor], fx.Node],
        decide: Callable[[sympy.Basic, Any], Any],
        cleanup: ExitStack,
    ) -> None:
        self.numbers = _Numbers(builder)
        self.in_use = False
        self._builder, self._node_of, self._decide, self._cleanup = builder, node_of, decide, cleanup
        self._counts: dict[fx.Node, Any] = {}
        self._inferred: dict[tuple[Op, str], list[Any]] = {}
        self._made = 0

    @cached_property
    def _torch(self) -> ModuleType:
        from fxlint.torch_compat import symbolic

        self._cleanup.enter_context(symbolic.formatting_as_numbers())
        self._cleanup.enter_context(symbolic.float_arithmetic_by(self._float_step))
        self.in_use = True
        return symbolic

    @cached_property
    def _table(self) -> Any:
        return self._torch.SymbolTable(self._decide)

    def is_symbolic(self, value: Any) -> bool:
        if not self.in_use:
            return False
        if isinstance(value, list | tuple):
            return any(map(self.is_symbolic, value))
        return isinstance(value, (self._torch.Carrier, *SYMBOLIC_NUMBERS))

    def plain(self, value: Any) -> Any:
        """Arguments as the real op takes them."""
        return map_leaves(self._torch.plain, value) if self.in_use else value

    def is_copy(self, view: torch.Tensor, base: torch.Tensor) -> bool:
        """Whether a view of a carrier, which claims to be contiguous, had to be made as a copy."""
        return self.is_symbolic(base) and storage_id(self.plain(view)) != storage_id(self.plain(base))

    def argument(self, number: Any) -> Any:
        return (
            self.numbers.argument(self._torch.expression_of(number)) if self.is_symbolic(number) else number
        )

    def type_of(self, tensor: torch.Tensor) -> Type:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        if self.is_symbolic(tensor):
            shape = tuple(map(self._torch.expression_of, shape))
        return dtype_named(tensor.dtype), shape

    def wrap(self, tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
        """A real tensor showing these sizes."""
        if not self.is_symbolic(shape):
            return tensor
        if self.plain(tuple(shape)) != tuple(tensor.shape):
            raise RuntimeError(f"the symbolic shape {shape} does not describe a tensor of {tensor.shape}")
        sizes = [size if not isinstance(e := self._torch.expression_of(size), int) else e for size in shape]
        carrier: torch.Tensor = self._torch.Carrier(tensor, sizes) if self.is_symbolic(sizes) else tensor
        return carrier

    # Where symbols come from.

    def name_size(self, name: str, example: int) -> None:
        symbol = size_symbol(name)
        self.numbers.define(symbol, self._builder.source(Source("size", name), (PYTHON_INT, ())))
        self._table.number(symbol, example)

    def named(self, expr: sympy.Expr, example: int) -> Any:
        return self._table.number_for(expr, example)

    def item(self, node: fx.Node, example: int | float, **assumptions: bool) -> Any:
        """The Python number in a one-element tensor."""
        dtype = FLOAT64 if isinstance(example, float) else PYTHON_INT
        if type_of(node)[1]:
            node = self._builder.call("view", (node, []), (type_of(node)[0], ()))
        return self._new(self._builder.call("fxlint::cast", (node,), (dtype, ())), example, **assumptions)

    def _new(self, node: fx.Node, example: int | float, **assumptions: bool) -> Any:
        kind = {"real": True} if isinstance(example, float) else {"integer": True}
        self._made += 1
        # Users cannot give a size this name.
        symbol = sympy.Symbol(f"n#{self._made}", **kind, **assumptions)
        self.numbers.define(symbol, node)
        return self._table.number(symbol, example)

    def _float_step(self, name: str, a: Any, b: Any) -> Any:
        """One rounded step on a float read from a tensor. Sympy would cancel terms and forget NaN."""
        floats = [each for each in (a, b) if isinstance(each, torch.SymFloat)]
        symbols = (symbol for each in floats for symbol in self._torch.expression_of(each).free_symbols)
        if all(symbol.is_integer for symbol in symbols) or not all(map(self._table.owns, floats)):
            return None
        example = getattr(operator, name)(self.plain(a), self.plain(b))
        operands = (self.argument(a), self.argument(b))
        if isinstance(example, bool):
            return self.item(self._builder.call(name, operands, (BOOL, ())), int(example)) == 1
        return self.item(self._builder.call(name, operands, (FLOAT64, ())), example)

    def _count(self, mask: torch.Tensor) -> Any:
        """How many elements a mask selects."""
        node = self._node_of(mask)
        if node not in self._counts:
            dtype, shape = type_of(node)
            chosen = node if dtype is BOOL else self._builder.call("ne", (node, 0), (BOOL, shape))
            total = self._builder.call("sum", (chosen,), (INT64, ()))
            example = int(self.plain(mask).count_nonzero())
            self._counts[node] = self.item(total, example, nonnegative=True)
        return self._counts[node]

    # Shapes of results.

    def has_dynamic_shape(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the shape of the result depends on values that can change."""
        info = describe(op)
        if not info.has_dynamic_shape or kwargs.get("output_size") is not None or "ctc_loss" in info.name:
            return False
        deciding = [each for each in args[1] if _is_mask(each)] if info.name == "index" else args[:2]
        tensors = [each for each in deciding if isinstance(each, torch.Tensor)]
        return any(info_of(self._node_of(each)).varies for each in tensors[info.name == "masked_select" :])

    def wrap_results(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], results: list[Any]
    ) -> list[Any]:
        """The real results of an op, showing the sizes that follow from its symbolic arguments."""
        shapes = self._shapes(op, args, kwargs, results)
        if shapes[0] and self.is_symbolic(shapes[0]) and len(shapes[0]) != results[0].dim():
            raise RuntimeError(f"torch's formula for the shape of {op} is wrong for these arguments")
        fresh: dict[str, Any] = {}

        def known(size: Any, example: int) -> Any:
            if self._table.knows(size):
                return size
            if str(size) not in fresh:
                node = self._builder.call(
                    "fxlint::size", self._size_limits(op, args), (PYTHON_INT, ()), varies=True
                )
                fresh[str(size)] = self._new(node, example, nonnegative=True)
            return fresh[str(size)]

        return [
            self.wrap(real, [known(*sizes) for sizes in zip(shape, real.shape, strict=True)])
            if isinstance(real, torch.Tensor)
            and shape
            and len(shape) == real.dim()
            and real.layout is torch.strided
            else real
            for real, shape in zip(results, shapes, strict=True)
        ]

    def _size_limits(self, op: Op, args: Sequence[Any]) -> tuple[Any, ...]:
        name = describe(op).name
        if "unique" in name:
            length = math.prod(args[0].shape)
            return (0, self.argument(length)) if self.is_symbolic(length) else (min(length, 1), length)
        if name == "bincount":
            return self.argument(args[2]) if len(args) > 2 else 0, MAX_SIZE, self._node_of(args[0])
        return 0, MAX_SIZE

    def _shapes(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], results: list[Any]) -> list[Any]:
        info = describe(op)
        name = info.name
        if name in _SAME_SHAPE:
            return [args[0].shape]
        if info.is_pointwise:
            return [self._broadcast([each.shape for each in args if isinstance(each, torch.Tensor)])] * len(
                results
            )
        if name == "nonzero":
            return [(self._count(args[0]), args[0].dim())]
        if name == "masked_select" and self.plain(args[0]).shape == self.plain(args[1]).shape:
            return [(self._count(args[1]),)]
        if "ctc_loss" in name:  # Only the table that it keeps for its backward pass changes in size.
            return [None] * len(results)
        if name == "constant_pad_nd":
            added = [sum(args[1][start : start + 2]) for start in range(0, 2 * args[0].dim(), 2)]
            return [[size + more for size, more in zip(args[0].shape, reversed(added), strict=True)]]
        if name in ("view", "_unsafe_view") and info.overload != "dtype":
            # Torch's own formula keeps the old sizes wherever they equal the new ones on the example.
            rest = math.prod(size for size in args[1] if self.plain(size) != -1)
            return [
                [math.prod(args[0].shape) // rest if self.plain(size) == -1 else size for size in args[1]]
            ]
        if name == "slice":
            return [self._sliced(*args)]
        if name == "index":
            args = [args[0], [each for index in args[1] for each in self._as_positions(index)]]
        # Inferring a shape takes milliseconds, and every layer of a model asks the same questions.
        question = (op, repr(map_leaves(self._outline, (args, kwargs))))
        shapes: list[Any] = self._inferred.get(question) or self._table.result_shapes(op, args, kwargs)
        if all(self._table.knows(size) for shape in shapes for size in shape or ()):
            self._inferred[question] = shapes
        return shapes

    def _outline(self, value: Any) -> Any:
        return self.type_of(value) if isinstance(value, torch.Tensor) else value

    def _as_positions(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        """A mask as the integer indices that it stands for, as far as their shape goes."""
        if index is None or not _is_mask(index):
            return [index]
        count = self._count(index)
        positions = torch.empty(self.plain(count), dtype=torch.int64, device=index.device)
        return [self.wrap(positions, [count])] * index.dim()

    def _broadcast(self, shapes: list[Sequence[Any]]) -> list[Any]:
        def rank(size: Any) -> tuple[bool, bool]:
            # A fixed size other than 1 is the result's even where the symbolic one turns out to be 1.
            is_one = self.plain(size) == 1
            return not is_one, self.is_symbolic(size) == is_one

        axes = range(-max(map(len, shapes), default=0), 0)
        return [max((shape[axis] for shape in shapes if len(shape) >= -axis), key=rank) for axis in axes]

    def _sliced(
        self, x: torch.Tensor, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1
    ) -> list[Any]:
        shape: list[Any] = list(x.shape)
        length = shape[axis]

        def clamped(position: Any, default: Any) -> Any:
            if position is None or self.plain(position) >= _OPEN_END:
                return default if position is None else length
            if self.is_symbolic(position) and not self._torch.expression_of(position).is_nonnegative:
                # It counts from the end where it is negative, which need not be so for the example.
                is_negative = torch.sym_min(torch.sym_max(-position, 0), 1)
                return torch.sym_min(torch.sym_max(position + is_negative * length, 0), length)
            if self.plain(position) < 0:
                return torch.sym_max(length + position, 0)
            return torch.sym_min(position, length)

        span = torch.sym_max(clamped(end, length) - clamped(start, 0), 0)
        shape[axis] = (span + step - 1) // step
        return shape


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
