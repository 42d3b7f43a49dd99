"""Sizes, which are plain ints or sympy expressions over named and data-dependent sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import sympy

Size: TypeAlias = "int | sympy.Expr"
Shape: TypeAlias = "tuple[Size, ...]"
Span: TypeAlias = tuple[int, int]
"""The least and the greatest value of an integer."""

MAX_SIZE = (1 << 63) - 1
_ANY_INTEGER = (-(1 << 512), 1 << 512)


def size_symbol(name: str) -> sympy.Symbol:
    """The one symbol that stands for a named size."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_static(shape: Shape) -> bool:
    return all(type(size) is int for size in shape)


def span_of(size: Size, span_of_symbol: Callable[[sympy.Symbol], Span]) -> Span:
    """Bound an integer expression, given bounds on its symbols."""
    if isinstance(size, int) or size.is_Integer:
        return int(size), int(size)
    if size.is_Symbol:
        return span_of_symbol(size)
    if not size.args or any(part.is_number and not part.is_Integer for part in size.args):
        return _ANY_INTEGER
    spans = [span_of(part, span_of_symbol) for part in size.args]
    lows, highs = zip(*spans, strict=True)
    # Torch has its own classes for most of these; they go by name to keep torch out of this layer.
    function = type(size).__name__
    if function == "Add":
        return sum(lows), sum(highs)
    if function == "Mul":
        corners = [1]
        for span in spans:
            corners = [end * corner for end in span for corner in (min(corners), max(corners))]
        return min(corners), max(corners)
    if function in ("Max", "Min"):
        choose = max if function == "Max" else min
        return choose(lows), choose(highs)
    if function in ("Pow", "PowByNatural") and min(lows) >= 0 and lows[1] == highs[1] <= 16:
        return lows[0] ** lows[1], highs[0] ** highs[1]
    if function in ("FloorDiv", "CleanDiv") and lows[1] > 0:
        corners = [top // bottom for top in spans[0] for bottom in spans[1]]
        return min(corners), max(corners)
    if function in ("Mod", "PythonMod") and lows[1] > 0:
        return 0, highs[1] - 1
    return _ANY_INTEGER


def is_at_most(small: Size, large: Size, span_of_symbol: Callable[[sympy.Symbol], Span]) -> bool:
    """Whether `small <= large` is certain."""
    if small == large:
        return True
    gap = sympy.expand(large - small)
    if span_of(gap, span_of_symbol)[0] >= 0:
        return True
    # Counting each symbol from its least value settles cases such as N <= N**2.
    starts = {symbol: span_of_symbol(symbol)[0] for symbol in gap.free_symbols}
    shifted = sympy.expand(gap.subs({symbol: symbol + start for symbol, start in starts.items()}))
    return span_of(shifted, lambda s: (0, span_of_symbol(s)[1] - starts[s]))[0] >= 0


def first_size_past(bound: Size, limit: int, dims: Mapping[str, Span]) -> dict[str, int] | None:
    """The sizes from which `bound` exceeds `limit`: the least for one, the others at their greatest."""
    if isinstance(bound, int):
        return None
    symbols = sorted(bound.free_symbols, key=lambda symbol: symbol.name)
    if not symbols or any(symbol.name not in dims for symbol in symbols):
        return None
    unknown = max(symbols, key=lambda symbol: dims[symbol.name][1] - dims[symbol.name][0])
    others = {symbol: dims[symbol.name][1] for symbol in symbols if symbol != unknown}
    excess = bound.subs(others) - limit
    low, high = dims[unknown.name]
    if not excess.is_polynomial(unknown) or unknown not in excess.free_symbols:
        return None
    crossings = [int(root // 1) + 1 for root in sympy.Poly(excess, unknown).real_roots()]
    for size in sorted({low, *crossings}):
        if low <= size <= high and excess.subs(unknown, size) > 0:
            return {unknown.name: size, **{symbol.name: value for symbol, value in others.items()}}
    return None
