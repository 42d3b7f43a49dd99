"""The table of relations. Each file in this package adds its own with `@relation`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

from fxlint.analysis.ir import Value
from fxlint.domain.arrays import Array, greatest, least
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.ranges import Range
from fxlint.ops.traits import Trait

Bound = tuple[Array, Array]
"""The least and the greatest finite value of an op's first result."""
RangeOf = Callable[[Value], Range]


@dataclass
class Learned:
    """What the branches taken so far say about pairs of values, and about values as a whole."""

    differences: dict[tuple[Value, Value], Range] = field(default_factory=dict)
    not_all_zero: set[Value] = field(default_factory=set)


@dataclass(slots=True)
class Known:
    """What a relation may rest on."""

    range_of: RangeOf
    proving: bool = False
    """Whether the ranges are the proven ones, so that the bound must allow for rounding."""
    learned: Learned = field(default_factory=Learned)

    def range_in(self, argument: Any) -> Range:
        """The range of a tensor or a number."""
        return self.range_of(argument) if isinstance(argument, Value) else Range.exactly(FLOAT64, argument)


Bounder = Callable[[Value, Known], Bound | None]


@dataclass(frozen=True)
class _Relation:
    bound: Bounder
    ops: frozenset[str | Trait]
    proves: bool
    in_derivatives: bool
    complex: bool


_RELATIONS: list[_Relation] = []


def relation(
    *ops: str | Trait, proves: bool = True, in_derivatives: bool = False, complex: bool = False
) -> Callable[[Bounder], Bounder]:
    """Register a function that bounds the ops with these canonical names or traits, or returns None.

    With `proves=False` it bounds likely ranges only, and need hold only in real arithmetic. A relation is
    asked about the program's own real ops, or else about the steps of torch's derivatives or complex ops.
    """

    def register(function: Bounder) -> Bounder:
        _RELATIONS.append(_Relation(function, frozenset(ops), proves, in_derivatives, complex))
        _relations_for.cache_clear()
        return function

    return register


def bound_of(value: Value, known: Known) -> Bound | None:
    """What all the relations say together, so that their order does not matter."""
    if value.first is None or value.info.raised:
        return None
    kind = known.proving, value.info.is_derivative, value.dtype.kind == "complex"
    bounds = [
        bound for each in _relations_for(value.name, value.traits, *kind) if (bound := each(value, known))
    ]
    return reduce(lambda a, b: (greatest(a[0], b[0]), least(a[1], b[1])), bounds) if bounds else None


@cache
def _relations_for(
    name: str, traits: frozenset[Trait], proving: bool, is_derivative: bool, is_complex: bool
) -> tuple[Bounder, ...]:
    package = importlib.import_module(__package__)
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return tuple(
        each.bound
        for each in _RELATIONS
        if not each.ops.isdisjoint({name, *traits})
        and (each.in_derivatives, each.complex) == (is_derivative, is_complex)
        and (each.proves or not proving)
    )
