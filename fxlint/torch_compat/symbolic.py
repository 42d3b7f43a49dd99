"""Torch's symbolic numbers, carried beside real values.

A `Carrier` wraps a real tensor and shows symbolic sizes. Only tensors that need one get one, so the
rest of a program runs on plain tensors at full speed. Importing this module takes a while.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fxlint.torch_compat.dispatch import Op, map_leaves, without_modes
from fxlint.torch_compat.patches import Shared, replaced
from fxlint.torch_compat.wrappers import Transparent

Decide = Callable[[sympy.Basic, Any], Any]
"""Called with an expression and its value on the example when Python needs a plain value for it."""


class _Sizes(ShapeEnv):
    """Answers from the example's values and, unlike torch's own, concludes nothing from the answers."""

    def __init__(self, decide: Decide) -> None:
        super().__init__(should_record_events=False, specialize_zero_one=False, duck_shape=False)
        self.decide = decide
        self.examples: dict[sympy.Symbol, Any] = {}

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: Any = None
    ) -> Any:
        expr = sym_node.expr
        if not expr.free_symbols:
            return expr
        if fallback_value is not None:
            # Torch asks this way where it has a path that is right for every size.
            return fallback_value
        if not expr.free_symbols <= self.examples.keys():
            return super().evaluate_sym_node(sym_node, size_oblivious, fallback_value)
        return self.decide(expr, expr.xreplace(self.examples) if sym_node.hint is None else sym_node.hint)


class Carrier(Transparent):
    """A real tensor with symbolic sizes. It always claims to be contiguous."""

    example: torch.Tensor

    @staticmethod
    def __new__(cls, inner: torch.Tensor, sizes: Sequence[Any]) -> Carrier:
        carrier: Carrier = torch.Tensor._make_wrapper_subclass(  # type: ignore[assignment,unused-ignore]
            cls, sizes, strides=_contiguous_strides(sizes), dtype=inner.dtype, device=inner.device
        )
        carrier.example = inner
        return carrier

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment,unused-ignore]

    @classmethod
    def __torch_dispatch__(cls, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override,unused-ignore]
        return func(*map_leaves(plain, args), **map_leaves(plain, kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override,unused-ignore]
        return repr(self.example)


def plain(value: Any) -> Any:
    """A tensor or number without its symbols."""
    if isinstance(value, Carrier):
        return value.example
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        node = value.node
        return node.pytype(node.expr.xreplace(node.shape_env.examples)) if node.hint is None else node.hint
    return value


def expression_of(number: Any) -> Any:
    """A symbolic number's sympy expression, or a plain number as it is."""
    if isinstance(number, int | float):
        return number
    expr = number.node.expr
    return int(expr) if expr.is_Integer else expr


def _contiguous_strides(sizes: Sequence[Any]) -> list[Any]:
    strides: list[Any] = []
    stride: Any = 1
    for size in reversed(sizes):
        strides.insert(0, stride)
        stride = stride * size
    return strides


def _without_logging() -> AbstractContextManager[None]:
    """Torch logs a traceback for each op that has no formula for its shapes, before it raises."""
    return replaced((logging.getLogger(FakeTensorMode.__module__), "disabled", True))


class SymbolTable:
    """Makes symbolic numbers, and works out the shapes of results from the shapes of arguments."""

    def __init__(self, decide: Decide) -> None:
        self._sizes = _Sizes(decide)
        self._fake_mode: FakeTensorMode | None = None

    def number(self, symbol: sympy.Symbol, example: int | float) -> Any:
        """A new symbol as a `torch.SymInt` or a `torch.SymFloat`."""
        self._sizes.examples[symbol] = sympy.sympify(example)
        if isinstance(example, float):
            self._sizes.var_to_range[symbol] = ValueRanges.unknown()
        else:
            self._sizes.var_to_range[symbol] = ValueRanges(0 if symbol.is_nonnegative else -int_oo, int_oo)
        return self.number_for(symbol, example)

    def number_for(self, expr: sympy.Expr, example: int | float) -> Any:
        """An expression over symbols that are already known."""
        wrap = torch.SymFloat if isinstance(example, float) else torch.SymInt
        return wrap(SymNode(expr, self._sizes, type(example), example))

    def owns(self, number: Any) -> bool:
        return number.node.shape_env is self._sizes

    def knows(self, size: Any) -> bool:
        return isinstance(size, int) or size.node.expr.free_symbols <= self._sizes.examples.keys()

    def result_shapes(self, op: Op, args: Any, kwargs: Any) -> list[tuple[Any, ...] | None]:
        """The shape of each result. A size that depends on values has a symbol that `knows` rejects."""
        if self._fake_mode is None:
            self._fake_mode = FakeTensorMode(shape_env=self._sizes)
            self._fake_mode.cache_enabled = False

        def fake(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            strides = _contiguous_strides(value.shape)
            return torch.empty_strided(value.shape, strides, dtype=value.dtype, device=value.device)

        with (
            without_modes(),
            self._fake_mode,
            self._sizes.ignore_fresh_unbacked_symbols(),
            _without_logging(),
        ):
            result = op(*map_leaves(fake, args), **map_leaves(fake, kwargs))
        results = result if isinstance(result, list | tuple) else [result]
        return [tuple(each.shape) if isinstance(each, torch.Tensor) else None for each in results]


_FLOAT_STEPS = ("add", "radd", "sub", "rsub", "mul", "rmul", "eq", "ne", "lt", "le", "gt", "ge")
_float_handlers: list[Callable[[str, Any, Any], Any]] = []


def _offered(name: str) -> tuple[type, str, Any]:
    original = getattr(torch.SymFloat, f"__{name}__")

    def method(self: Any, other: Any) -> Any:
        is_number = isinstance(other, int | float | torch.SymInt | torch.SymFloat)
        operands = (other, self) if name.startswith("r") else (self, other)
        for each in _float_handlers if is_number else ():
            if (result := each(name.removeprefix("r"), *operands)) is not None:
                return result
        return original(self, other)

    return torch.SymFloat, f"__{name}__", method


def _formatting() -> AbstractContextManager[None]:
    classes = [cls for cls in (torch.SymInt, torch.SymFloat) if "__format__" not in vars(cls)]
    return replaced(*((cls, "__format__", lambda self, spec: format(plain(self), spec)) for cls in classes))


_offering = Shared(lambda: replaced(*map(_offered, _FLOAT_STEPS)))
formatting_as_numbers = Shared(_formatting)
"""Lets `f"{loss.item():.3f}"` work on a symbolic number."""


@contextmanager
def float_arithmetic_by(handler: Callable[[str, Any, Any], Any]) -> Iterator[None]:
    """Offer each sum, product and comparison of a symbolic float to a handler, which may return None."""
    _float_handlers.append(handler)
    try:
        with _offering():
            yield
    finally:
        _float_handlers.remove(handler)
