"""A value divided by its own sum, norm or peak is bounded: `|x / norm(x)| <= 1`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element, IndexMap
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.order import (
    adds_nonnegative_to,
    bounds_each_element,
    exact_operands,
    gathered_term,
)
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.analysis.relations.scaling import (
    Multiple,
    constant_factor,
    guarded,
    multiples,
    rounded_to_power_of_two,
)
from fxlint.domain.arrays import highest
from fxlint.domain.sizes import Shape


@relation("div", "mul")
def normalized(value: Value, known: Known) -> Bound | None:
    found = normalization_of(value, known)
    if found is None:
        return None
    quotient, bound, inverse = found.quotient, found.divisor, found.quotient.inverse
    largest_top = float(highest(known.range_of(quotient.top[0]).magnitude))
    if not known.proving:
        limit = max(found.limit, inverse.floor * largest_top)
        return -limit, limit
    if not all(
        size > 0 if isinstance(size, int) else size in (*bound.base.shape, *value.shape)
        for size in bound.sizes
    ):
        return None
    least_divisor = float(known.range_of(quotient.bottom[0]).min)
    if least_divisor <= 0 or max(bound.error, found.top.error, inverse.error) > 0.25:
        return None
    largest_inverse = inverse.factor / least_divisor**quotient.power
    # Where the square underflows, only the divisor's own lower bound holds the quotient down.
    limit = max(found.limit, bound.floor * found.top.factor * largest_inverse)
    limit += found.top.slack * largest_inverse
    limit *= (1 + 2 * bound.error + 8 * value.dtype.eps) * (1 + found.top.error) * (1 + inverse.error)
    limit += inverse.slack * largest_top
    return -limit, limit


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
    sizes: Shape = ()
    """Those of the axes that were added up. The bound holds only if none of them is 0."""


def power_bounds(
    value: Value, index_map: IndexMap, known: Known, depth: int = match.DEPTH
) -> Iterator[PowerBound]:
    """The ways in which an element grows with the magnitude of earlier ones, as a norm does."""
    if known.range_of(value).is_nonnegative:
        yield PowerBound(*index_maps.original(value, index_map))
    if not depth or value.dtype.kind != "float":
        return
    name, dtype = value.name, value.dtype

    def through(
        steps: list[Element], factor: float = 1.0, exponent: float = 1.0, count: int = 1, summed: Shape = ()
    ) -> Iterator[PowerBound]:
        for step in steps:
            for bound in power_bounds(*step, known, depth - 1):
                scaled, power = (bound.factor * factor) ** exponent, bound.power * exponent
                if scaled > 0:
                    floor = max(bound.floor, (dtype.smallest_normal / scaled) ** (1 / power))
                    error = bound.error + dtype.eps + count * dtype.opmath.eps
                    order = min(bound.order, bound.power) if count > 1 else bound.order
                    yield replace(
                        bound,
                        factor=scaled,
                        power=power,
                        floor=floor,
                        error=error,
                        order=order,
                        sizes=(*bound.sizes, *summed),
                    )

    if kept := guarded(value) or rounded_to_power_of_two(value, "ceil"):
        bounds = through([(kept, index_maps.broadcast_map(index_map, kept))])
        yield from (replace(bound, error=math.inf) for bound in bounds)
    if kept or value.first is None:
        return
    operands = list(index_maps.behind(value, index_map))
    inner = (
        index_maps.reduced_map(value, index_map) if not (value.is_pointwise or value.is_movement) else None
    )
    sizes = tuple(value.first.shape[axis] for axis in index_maps.reduced_axes(value) if inner is not None)
    count = math.prod(sizes) if all(isinstance(size, int) for size in sizes) else None
    if gathered := gathered_term(value, index_map, known, largest=True):
        yield from through([gathered])
    elif peak := _two_sided_peak(value, index_map):
        yield PowerBound(*index_maps.original(*peak))
    elif value.is_cast or name == "_local_scalar_dense":
        yield from through(operands if dtype.has_inf else [])  # Without inf, a cast may saturate.
    elif value.is_movement or match.is_choice(value, largest=True):
        yield from through(operands)
    elif name == "abs" and value.first.dtype is dtype:
        yield PowerBound(*index_maps.original(*operands[0]))
    elif match.is_square(value):
        yield PowerBound(
            *index_maps.original(*operands[0]), 1.0, 2.0, math.sqrt(dtype.smallest_normal), dtype.eps
        )
    elif match.exponent_of(value) == 0.5:
        yield from through(operands[:1], exponent=0.5)
    elif name == "add":
        yield from through([each for each in operands if adds_nonnegative_to(value, each[0], known)])
    elif (multiple := match.multiple_of(value)) and multiple[1] > 0:
        yield from through(operands[:1], multiple[1])
    elif inner is None:
        return
    elif name in ("sum", "mean") and known.range_of(value.first).is_nonnegative and (count or name == "sum"):
        yield from through(
            [(value.first, inner)],
            1 / count if count and name == "mean" else 1.0,
            count=count or 2,
            summed=sizes,
        )
    elif bounds_each_element(value, largest=True):
        yield from through([(value.first, inner)], summed=sizes if value.name == "logsumexp" else ())
    elif (
        name == "linalg_vector_norm"
        and (order := value.argument(1, "ord", 2)) >= 1
        and value.first.dtype is dtype
    ):
        floor = dtype.smallest_normal ** (1 / order) if order < math.inf else 0.0
        yield PowerBound(
            *index_maps.original(value.first, inner),
            floor=floor,
            error=16 * dtype.eps,
            order=order,
            sizes=sizes,
        )


def _two_sided_peak(value: Value, index_map: IndexMap) -> Element | None:
    """The `x` of `maximum(x.max(), -x.min())`, with or without `abs`, which is the largest `|x|`."""
    if value.name != "maximum":
        return None
    sides: dict[bool, Element] = {}
    for operand, inner in exact_operands(value, index_map):
        sign = operand.name if operand.name in ("abs", "neg") else None
        extreme, inner = index_maps.original(
            *(next(index_maps.behind(operand, inner)) if sign else (operand, inner))
        )
        for largest, signs in ((True, (None, "abs")), (False, ("neg", "abs"))):
            is_side = sign in signs and extreme.dtype.is_float and bounds_each_element(extreme, largest)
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
    exponent = match.exponent_of(value)
    return (value.args[0], -float(exponent), 1.0) if exponent in (-1, -0.5) else None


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


def normalization_of(value: Value, known: Known) -> Normalization | None:
    quotient = quotient_parts(value, index_maps.identity_map(value))
    if quotient is None or not quotient.top[0].origins & quotient.bottom[0].origins:
        return None
    tops = list(multiples(quotient.top))
    matches = (
        Normalization(quotient, top, bound)
        for bound in power_bounds(*quotient.bottom, known)
        for top in tops
        if bound.base is top.element[0]
        and bound.power * quotient.power == 1
        and index_maps.maps_meet(bound.index_map, top.element[1])
    )
    return min(matches, key=lambda each: (each.limit, each.divisor.order), default=None)
