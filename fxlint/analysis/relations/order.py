"""What bounds an element from below or above, read off the ops that made it.

Each statement here holds in floating point, since rounding never reverses an order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fxlint.analysis import index_maps
from fxlint.analysis.index_maps import Element, IndexMap
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.relations.scaling import (
    Multiple,
    constant_factor,
    guarded,
    multiples,
    rounded_to_power_of_two,
)
from fxlint.analysis.relations.segments import same_slots, segments_of
from fxlint.domain.ranges import Range

RangeOf = Callable[[Value], Range]

_DEPTH = 10
_LARGER = {"maximum", "clamp_min", "relu"}
_SMALLER = {"minimum", "clamp_max"}


def is_square(value: Value) -> bool:
    return value.name == "fxlint::square" or (value.name == "pow" and number_in(value.args[1]) == 2)


def _operands(value: Value, index_map: IndexMap) -> list[Element]:
    """The tensor operands that reach the op without being rounded."""
    return [each for each in index_maps.behind(value, index_map) if value.dtype.holds(each[0].dtype)]


def _is_extreme(value: Value, largest: bool) -> bool:
    names = ("amax", "max", "logsumexp") if largest else ("amin", "min")
    if value.name == "aminmax":
        return value.position == largest
    return value.name in names and value.position == 0 and not value.is_pointwise


def _is_choice(value: Value, largest: bool) -> bool:
    if value.name == "clamp":
        return value.argument(2 if largest else 1) is None
    return value.is_pointwise and value.name in (_LARGER | {"max"} if largest else _SMALLER | {"min"})


def bounded_by(
    value: Value, index_map: IndexMap, range_of: RangeOf, largest: bool, depth: int = _DEPTH
) -> Iterator[Element]:
    """The elements that this one is at least as large as (or as small as), itself included."""
    gathered = gathered_terms(value, index_map, range_of, largest)
    yield value, index_map
    if not depth or value.first is None:
        return
    steps: list[Element] = []
    if gathered is not None:
        steps = [gathered]
    elif value.is_movement or index_maps.is_exact_cast(value) or _is_choice(value, largest):
        steps = _operands(value, index_map)
    elif _is_extreme(value, largest) or (largest and _sums_nonnegative(value, range_of)):
        inner = index_maps.reduced_map(value, index_map)
        steps = [] if inner is None else [(value.first, inner)]
    elif value.name == ("ceil" if largest else "floor") or (
        largest and value.name == "abs" and value.dtype.is_float
    ):
        steps = _operands(value, index_map)
    elif largest and value.name == "add" and value.dtype.is_float:
        steps = [
            each for each in _operands(value, index_map) if _adds_nonnegative_to(value, each[0], range_of)
        ]
    for step in steps:
        yield from bounded_by(*step, range_of, largest, depth - 1)


def _sums_nonnegative(value: Value, range_of: RangeOf) -> bool:
    source = value.args[0]
    return (
        value.name == "sum"
        and value.dtype.is_float
        and value.dtype.holds(source.dtype)
        and range_of(source).is_nonnegative
    )


def _adds_nonnegative_to(value: Value, term: Value, range_of: RangeOf) -> bool:
    other = value.args[1] if value.args[0] is term else value.args[0]
    if value.argument(2, "alpha", 1) != 1:
        return False
    return (
        range_of(other).is_nonnegative
        if isinstance(other, Value)
        else isinstance(other, int | float) and other >= 0
    )


def gathered_terms(value: Value, index_map: IndexMap, range_of: RangeOf, largest: bool) -> Element | None:
    """For `total[index]`, the element that went into the slot being read, if the slot is bounded by it."""
    if not value.is_movement or value.name not in ("gather", "index", "index_select"):
        return None
    table = value.args[0]
    while largest and table.first and table.shape == table.first.shape and table.dtype is table.first.dtype:
        is_guarded = (
            table.name == "add"
            and table.dtype.is_float
            and _adds_nonnegative_to(table, table.first, range_of)
        )
        if not (is_guarded or _is_choice(table, largest)):
            break
        table = table.first
    scatter = segments_of(table)
    if scatter is None or not same_slots(scatter, value):
        return None
    if scatter.reduce == "sum":
        grows = (
            table.dtype.is_float
            and range_of(scatter.source).is_nonnegative
            and range_of(scatter.start).is_nonnegative
        )
        return (scatter.source, index_map) if largest and grows else None
    return (scatter.source, index_map) if scatter.reduce == ("amax" if largest else "amin") else None


def is_at_least(a: Element, b: Element, range_of: RangeOf) -> bool:
    """Whether `a >= b` wherever neither is NaN."""
    below: dict[Value, list[IndexMap]] = {}
    for value, index_map in bounded_by(*a, range_of, largest=True):
        below.setdefault(value, []).append(index_map)
    return any(
        index_maps.maps_meet(index_map, other)
        for value, index_map in bounded_by(*b, range_of, largest=False)
        for other in below.get(value, ())
    )


@dataclass(frozen=True)
class PowerBound:
    """Some element is at least `factor * |base| ** power`, as long as `|base| >= floor`."""

    base: Value
    index_map: IndexMap
    factor: float = 1.0
    power: float = 1.0
    floor: float = 0.0
    """Below this, a square or a mean on the way may underflow."""
    error: float = 0.0
    """The relative rounding error of the steps. It is inf where the bound is likely and no proof."""
    order: float = math.inf
    """If the index map has reduced axes, the bound also holds for this norm of `base` along them."""


def power_bounds(
    value: Value, index_map: IndexMap, range_of: RangeOf, depth: int = _DEPTH
) -> Iterator[PowerBound]:
    """The ways in which an element grows with the magnitude of earlier ones, as a norm does."""
    if range_of(value).is_nonnegative:
        yield PowerBound(*index_maps.original(value, index_map))
    if not depth or value.dtype.kind != "float":
        return
    name, dtype = value.name, value.dtype

    def through(
        steps: list[Element], factor: float = 1.0, exponent: float = 1.0, count: int = 1
    ) -> Iterator[PowerBound]:
        for step in steps:
            for bound in power_bounds(*step, range_of, depth - 1):
                scaled, power = (bound.factor * factor) ** exponent, bound.power * exponent
                if scaled > 0:
                    floor = max(bound.floor, (dtype.smallest_normal / scaled) ** (1 / power))
                    error = bound.error + dtype.eps + count * dtype.opmath.eps
                    order = min(bound.order, bound.power) if count > 1 else bound.order
                    yield replace(bound, factor=scaled, power=power, floor=floor, error=error, order=order)

    if kept := guarded(value) or rounded_to_power_of_two(value, "ceil"):
        bounds = through([(kept, index_maps.broadcast_map(index_map, kept))])
        yield from (replace(bound, error=math.inf) for bound in bounds)
    if kept or value.first is None:
        return
    operands = list(index_maps.behind(value, index_map))
    inner = (
        index_maps.reduced_map(value, index_map) if not (value.is_pointwise or value.is_movement) else None
    )
    sizes = [value.first.shape[axis] for axis in index_maps.reduced_axes(value)] if inner is not None else []
    count = math.prod(sizes) if all(isinstance(size, int) for size in sizes) else None
    if gathered := gathered_terms(value, index_map, range_of, largest=True):
        yield from through([gathered])
    elif peak := _two_sided_peak(value, index_map):
        yield PowerBound(*index_maps.original(*peak))
    elif value.is_cast or name == "_local_scalar_dense":
        yield from through(operands if dtype.has_inf else [])  # Without inf, a cast may saturate.
    elif value.is_movement or _is_choice(value, largest=True):
        yield from through(operands)
    elif name == "abs" and value.first.dtype is dtype:
        yield PowerBound(*index_maps.original(*operands[0]))
    elif is_square(value):
        yield PowerBound(
            *index_maps.original(*operands[0]), 1.0, 2.0, math.sqrt(dtype.smallest_normal), dtype.eps
        )
    elif name == "sqrt" or (name == "pow" and number_in(value.args[1]) == 0.5):
        yield from through(operands[:1], exponent=0.5)
    elif name == "add":
        yield from through([each for each in operands if _adds_nonnegative_to(value, each[0], range_of)])
    elif (
        name in ("mul", "div")
        and not value.kwargs
        and (constant := number_in(value.args[1]))
        and 0 < constant < math.inf
    ):
        yield from through(operands[:1], constant if name == "mul" else 1 / constant)
    elif inner is None:
        return
    elif name in ("sum", "mean") and range_of(value.first).is_nonnegative and (count or name == "sum"):
        yield from through(
            [(value.first, inner)], 1 / count if count and name == "mean" else 1.0, count=count or 2
        )
    elif _is_extreme(value, largest=True):
        yield from through([(value.first, inner)])
    elif (
        name == "linalg_vector_norm"
        and (order := value.argument(1, "ord", 2)) >= 1
        and value.first.dtype is dtype
    ):
        floor = dtype.smallest_normal ** (1 / order) if order < math.inf else 0.0
        yield PowerBound(
            *index_maps.original(value.first, inner), floor=floor, error=16 * dtype.eps, order=order
        )


def _two_sided_peak(value: Value, index_map: IndexMap) -> Element | None:
    """The `x` of `maximum(x.max(), -x.min())`, with or without `abs`, which is the largest `|x|`."""
    if value.name not in ("maximum", "max") or not value.is_pointwise:
        return None
    sides: dict[bool, Element] = {}
    for operand, inner in _operands(value, index_map):
        sign = operand.name if operand.name in ("abs", "neg") else None
        extreme, inner = index_maps.original(
            *(next(index_maps.behind(operand, inner)) if sign else (operand, inner))
        )
        for largest, signs in ((True, (None, "abs")), (False, ("neg", "abs"))):
            is_side = sign in signs and extreme.dtype.is_float and _is_extreme(extreme, largest)
            if is_side and (reduced := index_maps.reduced_map(extreme, inner)) is not None:
                sides[largest] = extreme.args[0], reduced
    return sides[True] if len(sides) == 2 and sides[True] == sides[False] else None


@dataclass(frozen=True)
class Quotient:
    """`top / bottom ** power`, where a product has `inverse` in place of the division."""

    top: Element
    bottom: Element
    power: float
    inverse: Multiple


def quotient_parts(value: Value, index_map: IndexMap) -> Quotient | None:
    """The parts of `x / y`, `x * y.rsqrt()`, `x * (448 / y)` and the like."""
    if value.name not in ("div", "mul") or value.kwargs.get("rounding_mode") or not value.dtype.is_float:
        return None
    if not all(isinstance(arg, Value) for arg in value.args[:2]):
        return None
    a, b = ((arg, index_maps.broadcast_map(index_map, arg)) for arg in value.args[:2])
    if value.name == "div":
        return Quotient(a, b, 1.0, Multiple(b))
    for top, other in ((a, b), (b, a)):
        *_, scaled = multiples(other, guards=True)
        inverse, inverse_map = scaled.element
        if (found := _inverted(inverse)) is not None:
            divisor, power, numerator = found
            bottom = divisor, index_maps.broadcast_map(inverse_map, divisor)
            return Quotient(top, bottom, power, scaled.through(inverse, bottom, numerator))
    return None


def _inverted(value: Value) -> tuple[Value, float, float] | None:
    """For `numerator / y ** power` with a constant numerator: `y`, the power and the numerator."""
    if value.name == "div" and not value.kwargs and isinstance(value.args[1], Value):
        numerator = constant_factor(value.args[0], value)
        return (value.args[1], 1.0, numerator) if numerator else None
    exponent = number_in(value.args[1]) if value.name == "pow" and value.first else None
    power = {"reciprocal": 1.0, "rsqrt": 0.5}.get(value.name, -exponent if exponent in (-1, -0.5) else None)
    return None if power is None else (value.args[0], float(power), 1.0)


@dataclass(frozen=True)
class Normalization:
    """A multiple of a value, divided by that value's own sum, norm or peak."""

    quotient: Quotient
    top: Multiple
    divisor: PowerBound

    @property
    def gain(self) -> float:
        return self.top.factor * self.quotient.inverse.factor

    @property
    def limit(self) -> float:
        """The largest magnitude of the result, in real arithmetic."""
        return float(self.gain * self.divisor.factor**-self.quotient.power)


def normalization_of(value: Value, range_of: RangeOf) -> Normalization | None:
    quotient = quotient_parts(value, index_maps.identity_map(value))
    if quotient is None:
        return None
    tops = list(multiples(quotient.top))
    matches = (
        Normalization(quotient, top, bound)
        for bound in power_bounds(*quotient.bottom, range_of)
        for top in tops
        if bound.base is top.element[0]
        and bound.power * quotient.power == 1
        and index_maps.maps_meet(bound.index_map, top.element[1])
    )
    return min(matches, key=lambda each: (each.limit, each.divisor.order), default=None)
