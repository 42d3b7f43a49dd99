"""Sizes, which are plain ints or sympy expressions over named and data-dependent sizes."""

from __future__ import annotations

from typing import TypeAlias

import sympy

Size: TypeAlias = "int | sympy.Expr"
Shape: TypeAlias = "tuple[Size, ...]"


def size_symbol(name: str) -> sympy.Symbol:
    """The one symbol that stands for a named size."""
    return sympy.Symbol(name, integer=True, nonnegative=True)
