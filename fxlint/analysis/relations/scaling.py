"""Looking through the steps that a scale factor takes: constants, casts, guards and powers of two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element
from fxlint.analysis.ir import Value, number_in


@dataclass(frozen=True)
class Multiple:
    """Some magnitude is at most `factor * (1 + error)` times that of `element`, plus `slack`."""

    element: Element
    factor: float = 1.0
    error: float = 0.0
    """The relative rounding error of the steps. It is inf where the bound is likely and no proof."""
    slack: float = 0.0
    """The absolute error of the steps that underflow."""
    floor: float = 0.0
    """What a clamp on the way raises the magnitude to, whatever `element` is."""

    def through(self, step: Value, element: Element, factor: float = 1.0, error: float = 0.0) -> Multiple:
        """The same bound in terms of an operand of `step`, the op that gave `self.element`."""
        return Multiple(
            index_maps.original(*element),
            self.factor * factor,
            (1 + self.error) * (1 + error + 2 * step.dtype.eps) - 1,
            self.slack + 2 * self.factor * step.dtype.smallest,
            max(self.floor, self.factor * (_clamp_floor(step) or 0.0)),
        )


def multiples(element: Element, *, guards: bool = False) -> Iterator[Multiple]:
    """The elements of which this one is a constant multiple, itself first.

    With `guards`, also those of which it is one apart from a clamp, a fallback or rounding down.
    """
    found = Multiple(index_maps.original(*element))
    for _ in range(match.DEPTH):
        yield found
        value, index_map = found.element
        if value.dtype.kind != "float" or not value.is_pointwise:
            return
        if scaled := _scaled_by_constant(value):
            (operand, factor), error = scaled, 0.0
        elif guards and (
            kept := guarded(value) or rounded_to_power_of_two(value, "floor") or _clamped(value)
        ):
            operand, factor, error = kept, 1.0, math.inf
        else:
            return
        found = found.through(value, (operand, index_maps.broadcast_map(index_map, operand)), factor, error)


def constant_factor(argument: object, step: Value) -> float | None:
    """The magnitude of a constant, if an op can round it to its dtype with no more than the usual error."""
    number = number_in(argument)
    is_ordinary = number is not None and step.dtype.smallest_normal <= abs(number) <= step.dtype.max
    return abs(float(number or 0)) if is_ordinary else None


def _scaled_by_constant(value: Value) -> tuple[Value, float] | None:
    if value.is_cast or value.name == "_local_scalar_dense":
        return (value.args[0], 1.0) if value.args[0].dtype.kind == "float" else None
    operand, factor = match.multiple_of(value) or (None, 0)
    is_ordinary = value.name == "neg" or (operand and constant_factor(value.args[1], value))
    return (operand, abs(factor)) if operand and operand.dtype.kind == "float" and is_ordinary else None


def _clamp_floor(value: Value) -> float | None:
    """The lower bound of a clamp, 0 if the op has none, and None if it is not a constant."""
    bound = value.argument(1) if value.name == "clamp" else None
    number = 0 if bound is None else number_in(bound)
    return None if number is None else abs(float(number))


def _clamped(value: Value) -> Value | None:
    return value.first if value.name in ("clamp", "nan_to_num") and _clamp_floor(value) is not None else None


def guarded(value: Value) -> Value | None:
    """The `scale` of `where(amax > 0, scale, 1)`: what is left once a test of its own data has passed."""
    if (selection := match.selection_of(value)) is None:
        return None
    test, *sides = selection
    for kept, fallback in (sides, sides[::-1]):
        if isinstance(kept, Value) and kept.origins & test.origins and (number_in(fallback) or 0) > 0:
            return kept if kept.shape == value.shape == test.shape else None
    return None


def rounded_to_power_of_two(value: Value, way: str) -> Value | None:
    """The `scale` of `exp2(floor(log2(scale)))`, or the same with `ceil`."""
    if value.name == "exp2":
        exponent = value.first
    else:
        exponent = value.args[1] if value.name == "pow" and number_in(value.args[0]) == 2 else None
    if not isinstance(exponent, Value) or exponent.name != way or exponent.shape != value.shape:
        return None
    logarithm = exponent.args[0]
    return logarithm.first if logarithm.name == "log2" else None
