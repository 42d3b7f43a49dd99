"""Carrying special values through an op, by running its model on each combination of their causes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fxlint.analysis import match
from fxlint.analysis.context import Context, Run
from fxlint.analysis.ir import FactOf, Value, number_in
from fxlint.analysis.relations.segments import index_identity
from fxlint.domain.arrays import anywhere, everywhere
from fxlint.domain.ranges import Range, aligned, choose, overlap
from fxlint.domain.specials import Cause, Special, are_compatible, pinned_positions
from fxlint.ops.traits import Trait

_MAX_COMBINATIONS = 20
_MAX_CAUSES = 6


@dataclass(frozen=True)
class Scenario:
    """What an op gives when some causes apply."""

    causes: frozenset[Cause]
    chosen: dict[Value, Special]
    run: Run
    unfillable: frozenset[int]
    extent: int
    shared: frozenset[int]


def scenarios_of(value: Value, fact_of: FactOf, context: Context) -> list[Scenario]:
    operands = list(value.inputs)
    if value.is_movement:
        # An index matters only if it can hold a marker, such as -100, that its range is no evidence for.
        operands[1:] = [
            each
            for each in operands[1:]
            if each.dtype.kind == "int" and (fact_of(each).imprecision or fact_of(each).is_unconstrained)
        ]
    if value.has(Trait.SCATTER):
        # A slot that no index reaches is a cause of its own, whatever the index holds but a marker.
        operands = [
            each
            for each in operands
            if each.dtype.kind != "int"
            or (each.dtype is value.dtype and each is not value.argument(2))
            or (fact_of(each).is_unconstrained and match.unmoved(each).info.source)
        ]
    if not value.is_movement:
        operands += [size for size in context.sizes_in(value) if size not in operands]
    options = {operand: specials for operand in operands if (specials := fact_of(operand).specials)}
    if not options:
        return []
    unreached = unreached_slots(value)
    found: list[Scenario] = []
    settled: set[frozenset[Cause]] = set()
    tried = 0
    for causes in _combinations(list(options.values()), settled):
        chosen = _chosen(options, causes)
        if chosen is None or any(cause.subject == unreached for cause in causes):
            continue
        if (tried := tried + 1) > _MAX_COMBINATIONS:
            break
        scenario = _evaluated(value, causes, chosen, fact_of, context)
        if scenario is not None:
            found.append(scenario)
            if (
                (result := scenario.run.results[0]) is not None
                and result.is_constant
                and not scenario.unfillable
            ):
                settled.add(causes)
    return found


def unreached_slots(value: Value) -> object:
    """For a gather, the subject of the causes that concern only slots which its index never reads."""
    gather = match.gather_of(value)
    return index_identity(gather[1]) if gather else None


def _combinations(
    options: Sequence[Sequence[Special]], settled: set[frozenset[Cause]]
) -> Iterator[frozenset[Cause]]:
    """Single special values first; then pairs of those that did not fix the result on their own."""

    def candidates() -> Iterator[frozenset[Cause]]:
        yield from (special.causes for specials in options[:4] for special in specials)
        if len(options) > 2:
            yield frozenset().union(*(specials[0].causes for specials in options))
        for first, second in itertools.combinations(options[:3], 2):
            for a, b in itertools.product(first, second):
                if a.causes not in settled and b.causes not in settled:
                    yield a.causes | b.causes

    seen = set()
    for causes in candidates():
        if causes not in seen and len(causes) <= _MAX_CAUSES and are_compatible(causes):
            seen.add(causes)
            yield causes


def _chosen(
    options: dict[Value, tuple[Special, ...]], causes: frozenset[Cause]
) -> dict[Value, Special] | None:
    """The special value that each operand has under some causes, or None if they contradict each other."""
    chosen = {}
    for operand, specials in options.items():
        implied = [special for special in specials if special.causes <= causes]
        for a, b in itertools.combinations(implied, 2):
            if not everywhere(overlap(*aligned(a.range, b.range))):
                return None
        if implied:
            chosen[operand] = max(implied, key=lambda special: len(special.causes))
    return chosen


def _evaluated(
    value: Value, causes: frozenset[Cause], chosen: dict[Value, Special], fact_of: FactOf, context: Context
) -> Scenario | None:
    unfillable: set[int] = set()
    shared: set[int] = set()
    extent = 1
    for operand, special in chosen.items():
        if operand not in value.inputs:
            extent = max(extent, special.extent)
            continue
        axis_map = value.axis_maps.get(operand) or (None,) * len(operand.shape)
        mixed = (
            []
            if _one_is_enough(value, special, fact_of)
            else [a for a, to in enumerate(axis_map) if to is None]
        )
        filled = {axis - len(axis_map) for axis in mixed}
        if filled & (special.unfillable - special.shared) or (special.shared and special.shared <= filled):
            return None
        sizes = (operand.shape[axis] for axis in mixed)
        extent = max(
            extent, special.extent * math.prod(size if isinstance(size, int) else 2 for size in sizes)
        )
        landings = {
            axis: unfillable_of(value, axis_map[axis] or ())
            for axis in special.unfillable
            if -axis <= len(axis_map)
        }
        unfillable.update(*landings.values())
        if len(chosen) == 1 or not shared:
            shared = _still_shared(special, landings)
    if context.is_ruled_out(causes, extent):
        return None
    interleaves = value.name == "mul" and len(chosen) == 2 and _zeros_can_interleave(chosen)
    if interleaves or (unfillable and _peak_can_be_masked(value, chosen, fact_of)):
        unfillable, shared = set(), set()
    run = context.run(value, lambda each: chosen[each].range if each in chosen else fact_of(each).likely)
    if any(not isinstance(size, int) and run.call.span(size)[1] == 0 for size in value.shape):
        return None
    return Scenario(causes, chosen, run, unfillable_of(value, unfillable), extent, frozenset(shared))


def _still_shared(special: Special, landings: dict[int, frozenset[int]]) -> set[int]:
    """The axes that are unfillable together after an op: those that were, or the parts of a split one."""
    groups = [set().union(*(landings.get(axis, ()) for axis in special.shared)), *map(set, landings.values())]
    return next((group for group in groups if len(group) > 1), set())


def _one_is_enough(value: Value, special: Special, fact_of: FactOf) -> bool:
    """Whether a single element with this value decides a reduction, as one False does for `all`."""
    if value.is_pointwise or value.is_movement or value.first is None:
        return False
    likely = fact_of(value.first).likely.merged()
    if value.has(Trait.MINIMUM) or value.name == "all":
        return bool(special.value == likely.bottom)
    if value.has(Trait.MAXIMUM) or value.name == "any":
        return bool(special.value == likely.top)
    return value.name == "prod" and special.value == 0


def _zeros_can_interleave(chosen: dict[Value, Special]) -> bool:
    """Whether two factors' zeros can fill a row together, as in `softmax(x) * one_hot(y)`."""
    (a, first), (b, second) = chosen.items()
    return first.value == 0 and second.value == 0 and not a.origins & b.origins


def _peak_can_be_masked(value: Value, chosen: dict[Value, Special], fact_of: FactOf) -> bool:
    """Whether a fixed mask can drop the one term of a row that does not underflow, as `1 - eye` can."""
    (terms, special), *others = chosen.items()
    if others or special.value != 0 or not all(cause.onset for cause in special.causes):
        return False
    if (selection := match.selection_of(value)) and 0 in map(number_in, selection[1:]):
        mask, dropping = selection[0], selection[2] is terms
    elif value.name == "mul" and len(value.inputs) == 2:
        mask, dropping = next(each for each in value.inputs if each is not terms), False
    else:
        return False
    kept, likely = aligned(fact_of(mask).likely, fact_of(terms).likely)
    return anywhere(kept.is_only(int(dropping)) & (likely.hi >= likely.max))


def unfillable_of(value: Value, axes: Iterable[int]) -> frozenset[int]:
    rank = len(value.shape)
    return frozenset(axis % rank - rank for axis in axes if -rank <= axis < rank and value.shape[axis] != 1)


def within(special: Special, likely: Range) -> Special | None:
    """The part of a special value that a likely range allows, unless the range pins all of it down anyway."""
    r, likely = aligned(special.range, likely)
    if not r.is_finite:
        # A NaN that the likely range does not expect, as in 0 / x, is not expected here either.
        r = r.but(nan=r.nan & likely.nan, pinf=r.pinf & likely.pinf, ninf=r.ninf & likely.ninf)
    allowed = overlap(r, likely)
    if not anywhere(pinned_positions(r) & allowed & ~pinned_positions(likely)):
        return None
    if r is special.range and everywhere(allowed):
        return special
    return replace(special, range=choose(allowed, r, likely))


def all_within(specials: Iterable[Special], likely: Range) -> tuple[Special, ...]:
    return tuple(kept for special in specials if (kept := within(special, likely)))
