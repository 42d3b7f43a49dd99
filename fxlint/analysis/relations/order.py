"""Which of two related elements is the larger, read off the ops that made them: `x <= max(x)`.

Each statement here holds in floating point, since rounding never reverses an order.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from typing import Any

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element, IndexMap
from fxlint.analysis.ir import Value, key_of
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.analysis.relations.segments import slot_read_by
from fxlint.domain.arrays import anywhere
from fxlint.domain.ranges import INF
from fxlint.domain.sizes import Size
from fxlint.ops.traits import Trait


@relation(Trait.ADDITION)
def ordered_difference(value: Value, known: Known) -> Bound | None:
    sides = sides_of(value, known)
    if sides is None or not sides[0][0].origins & sides[1][0].origins:
        return None
    a, b = sides
    if is_at_least(a, b, known):
        return 0.0, 1.0 if b[0].name == "floor" and b[0].first is a[0] is value.first else INF
    return (-INF, 0.0) if is_at_least(b, a, known) else None


@relation("div")
def part_of_whole(value: Value, known: Known) -> Bound | None:
    """`a / b` is at most 1 if `0 <= a <= b`."""
    if value.kwargs.get("rounding_mode") or not value.dtype.is_float or len(value.inputs) != 2:
        return None
    top, bottom = index_maps.behind(value, index_maps.identity_map(value))
    is_exact = value.dtype.holds(top[0].dtype) and value.dtype.holds(bottom[0].dtype)
    if not (is_exact and top[0].origins & bottom[0].origins and known.range_of(top[0]).is_nonnegative):
        return None
    # For a scalar divisor, kernels multiply by the reciprocal.
    slack = known.proving * (not bottom[0].shape) * value.dtype.eps
    return (0.0, 1.0 + slack) if is_at_least(bottom, top, known) else None


def sides_of(value: Value, known: Known) -> tuple[Element, Element] | None:
    """The sides of a difference, without a positive factor that both have: `a` and `b` of `a / t - b / t`."""
    sides = match.difference_of(value)
    if sides is None:
        return None
    (a, a_map), (b, b_map) = (index_maps.original(*each) for each in sides)
    if a is b or a.name != b.name or a.name not in ("mul", "div") or a.kwargs or b.kwargs:
        return sides
    # A 16-bit kernel may round a scalar factor or not, depending on its place.
    is_wide = a.dtype is b.dtype and a.dtype.is_float and a.dtype.opmath is a.dtype
    for (x, factor), (y, other) in itertools.product(_orders(a), _orders(b)) if is_wide else ():
        is_alike = isinstance(x, Value) and isinstance(y, Value) and x.dtype is y.dtype is a.dtype
        is_shared = key_of(factor) == key_of(other) and all(n == 1 for n in getattr(factor, "shape", ()))
        if is_alike and is_shared and known.range_in(factor).is_nonnegative:
            return (x, index_maps.broadcast_map(a_map, x)), (y, index_maps.broadcast_map(b_map, y))
    return sides


def _orders(value: Value) -> list[tuple[Any, ...]]:
    return [value.args, value.args[::-1]] if value.name == "mul" else [value.args]


def is_at_least(a: Element, b: Element, known: Known) -> bool:
    """Whether `a >= b` wherever neither is NaN."""
    above = list(_bounded_by(*b, known, largest=False))
    # Each of these tensors has an element, so none of its sizes is 0.
    nonzero = {size for value, _ in (a, *above) for size in value.shape}
    below: dict[Value, list[IndexMap]] = {}
    for value, index_map in _bounded_by(*a, known, largest=True, nonzero=nonzero):
        below.setdefault(value, []).append(index_map)
    return any(
        index_maps.maps_meet(index_map, other) for value, index_map in above for other in below.get(value, ())
    )


def _bounded_by(
    value: Value,
    index_map: IndexMap,
    known: Known,
    largest: bool,
    nonzero: Container[Size] = (),
    depth: int = match.DEPTH,
) -> Iterator[Element]:
    """The elements that this one is at least as large as (or as small as), itself included."""
    yield value, index_map
    if not depth or value.first is None:
        return
    steps: list[Element] = []
    if gathered := gathered_term(value, index_map, known, largest):
        steps = [gathered]
    elif value.is_movement or index_maps.is_exact_cast(value) or match.is_choice(value, largest=largest):
        steps = exact_operands(value, index_map)
    elif bounds_each_element(value, largest) or (largest and _sums_nonnegative(value, known)):
        inner = index_maps.reduced_map(value, index_map)
        steps = [] if inner is None or _may_miss_elements(value, known, nonzero) else [(value.first, inner)]
    elif value.name == ("ceil" if largest else "floor"):
        steps = exact_operands(value, index_map)
    elif largest and value.dtype.is_float and value.name in ("abs", "add"):
        steps = [
            each
            for each in exact_operands(value, index_map)
            if value.name == "abs" or adds_nonnegative_to(value, each[0], known)
        ]
    for step in steps:
        yield from _bounded_by(*step, known, largest, nonzero, depth - 1)


def _may_miss_elements(reduction: Value, known: Known, nonzero: Container[Size]) -> bool:
    """Whether a reduction can give a number though it has no elements, or though one of them is NaN."""
    terms = reduction.args[0]
    if reduction.name == "topk" and not match.is_extreme(reduction, largest=True):
        return anywhere(known.range_of(terms).nan)  # NaN sorts last.
    if reduction.name not in ("sum", "logsumexp"):
        return False  # An extreme of nothing raises.
    sizes = (terms.shape[axis] for axis in index_maps.reduced_axes(reduction))
    return not all(size > 0 if isinstance(size, int) else size in nonzero for size in sizes)


def bounds_each_element(value: Value, largest: bool) -> bool:
    """Whether a reduction is at least as large as each element, or else as small."""
    return match.is_extreme(value, largest=largest) or (largest and value.name == "logsumexp")


def exact_operands(value: Value, index_map: IndexMap) -> list[Element]:
    """The tensor operands that reach the op without being rounded."""
    return [each for each in index_maps.behind(value, index_map) if value.dtype.holds(each[0].dtype)]


def _sums_nonnegative(value: Value, known: Known) -> bool:
    is_exact = value.name == "sum" and value.dtype.is_float and value.dtype.holds(value.args[0].dtype)
    return is_exact and known.range_of(value.args[0]).is_nonnegative


def adds_nonnegative_to(value: Value, term: Value, known: Known) -> bool:
    other = value.args[1] if value.args[0] is term else value.args[0]
    return value.argument(2, "alpha", 1) == 1 and known.range_in(other).is_nonnegative


def gathered_term(value: Value, index_map: IndexMap, known: Known, largest: bool) -> Element | None:
    """For `total[index]`, the element that went into the slot being read, if the slot is bounded by it."""

    def only_raises(step: Value) -> bool:
        table = step.args[0]
        is_guard = step.name == "add" and step.dtype.is_float and adds_nonnegative_to(step, table, known)
        is_alike = step.shape == table.shape and step.dtype is table.dtype
        return largest and is_alike and (is_guard or match.is_choice(step, largest=True))

    scatter = slot_read_by(value, only_raises)
    if scatter is None:
        return None
    if scatter.reduce == "sum":
        grows = all(known.range_in(each).is_nonnegative for each in (scatter.source, scatter.start))
        is_bounded = largest and grows and value.dtype.is_float
    else:
        is_bounded = scatter.reduce == ("amax" if largest else "amin")
    element = match.arriving_element(scatter, index_map) if is_bounded else None
    return element if element and value.dtype.holds(element[0].dtype) else None
