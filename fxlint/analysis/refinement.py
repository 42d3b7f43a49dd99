"""Facts that hold under a condition: inside a `where`, behind a mask, or after a branch."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import replace

from fxlint.analysis import lanes
from fxlint.analysis.constraints import (
    between,
    implied,
    implied_difference,
    implied_for_all,
    outcome_of,
    truth,
)
from fxlint.analysis.context import Context
from fxlint.analysis.lanes import Element, Lane
from fxlint.analysis.scenarios import all_within
from fxlint.analysis.segments import overwritten_by
from fxlint.analysis.transfer import without_faults
from fxlint.analysis.values import Event, Fact, FactOf, Value, Witness, values_in
from fxlint.domain.arrays import anywhere, everywhere
from fxlint.domain.ranges import INF, Range, aligned, intersection, overlap, union
from fxlint.domain.specials import most_useful

Reevaluate = Callable[[Value, FactOf], Fact]

_BACKWARD_DEPTH = 12
_FORWARD_DEPTH = 16
_SPLIT_DEPTH = 4
_MAX_UPDATES = 400


def restricted(fact: Fact, allowed: Range) -> Fact:
    def narrowed(r: Range) -> Range:
        # The allowed range goes first: where an integer position cannot occur, it takes an allowed value.
        return intersection(allowed.but(shape=r.shape), r)

    proven = narrowed(fact.proven)
    likely = proven if fact.likely is fact.proven else narrowed(fact.likely)
    faults = frozenset() if likely.is_finite else fact.faults
    return replace(
        fact, proven=proven, likely=likely, specials=all_within(fact.specials, likely), faults=faults
    )


def combined(new: Fact, old: Fact) -> Fact:
    """Two facts that both hold."""
    likely = intersection(new.likely, old.likely)
    return Fact(
        intersection(new.proven, old.proven), likely, all_within(new.specials, likely),
        frozenset() if likely.is_finite else new.faults & old.faults,
        new.damage & (old.damage | old.faults), min(new.doubt, old.doubt), new.vague and old.vague,
    )  # fmt: skip


class Refiner:
    """Evaluates the few ops before an element again, assuming something about the elements they read."""

    def __init__(self, reevaluate: Reevaluate) -> None:
        self._reevaluate = reevaluate

    def selected(self, value: Value) -> dict[Value, Fact]:
        """For an op that chooses by a mask, the facts on its arguments where each is the one chosen."""
        facts: dict[Value, Fact] = {}
        if (source := overwritten_by(value)) is not None:
            proven, likely = (
                r.merged().but(shape=value.shape) for r in (source.fact.proven, source.fact.likely)
            )
            return {value.args[0]: replace(source.fact, proven=proven, likely=likely, specials=())}
        choices = list(_choices(value))
        for condition, outcome, (operand, lane) in choices:
            is_on_both_sides = sum(each is operand for each in values_in(value.args)) > 1
            if not (
                is_on_both_sides
                or (operand.fact.is_constant and not operand.fact.faults | operand.fact.damage)
            ):
                fact = self.under(
                    operand, lane, _consequences(*condition, truth(condition[0].dtype, outcome))
                )
                facts[operand] = _without_hidden_faults(fact, condition[0].fact, outcome)
        return facts

    def under(self, value: Value, lane: Lane, known: dict[Element, Range]) -> Fact:
        earliest = min(each.index for each, _ in known)
        done: dict[Element, Fact] = {}

        def visit(value: Value, lane: Lane, depth: int) -> Fact:
            if (value, lane) not in done:
                fact = value.fact
                behind = lanes.behind(value, lane) if depth and value.index > earliest else ()
                if value.is_movement and value.args[0] in list(values_in(value.args[1:])):
                    behind = ()  # What is known of the element picked is not known of the index.
                changed = {
                    each: new for each, at in behind if (new := visit(each, at, depth - 1)) is not each.fact
                }
                if changed:
                    fact = combined(self._reevaluate(value, lambda each: changed.get(each, each.fact)), fact)
                if depth and _never_falls(value):
                    own_term = visit(value.args[0], lane, depth - 1)
                    if own_term is not value.args[0].fact and own_term.proven.min > 0:
                        fact = restricted(fact, between(value.dtype, own_term.proven.min, INF, nan=True))
                if (value, lane) in known:
                    fact = restricted(fact, known[value, lane])
                done[value, lane] = fact
            return done[value, lane]

        return visit(value, lane, _FORWARD_DEPTH)

    def by_cases(self, value: Value) -> Fact | None:
        """The fact on `n + (n == 0)` or `x * x.sigmoid()`, from trying both cases of what the operands share."""
        if len(value.inputs) != 2 or not value.inputs[0].origins & value.inputs[1].origins:
            return None
        lane = lanes.own_lane(value)
        cones = [lanes.cone(*element, _SPLIT_DEPTH) for element in lanes.behind(value, lane)]
        shared = cones[0] & cones[1] if len(cones) == 2 else set()
        cases = _cases(shared, cones[0] | cones[1]) if shared else None
        if cases is None:
            return None
        first, second = (self.under(value, lane, known) for known in cases)
        fact = value.fact
        likely = intersection(union(first.likely, second.likely), fact.likely)
        specials = all_within(fact.specials, likely)
        return replace(
            fact, proven=intersection(union(first.proven, second.proven), fact.proven), likely=likely,
            specials=most_useful(specials), faults=fact.faults & (first.faults | second.faults),
        )  # fmt: skip

    def learn(self, value: Value, allowed: Range, context: Context) -> frozenset[Event]:
        """From here on, every element of a value is allowed. Returns the faults that this tests for."""
        for special in value.fact.specials:
            if not anywhere(overlap(*aligned(special.range, allowed))):
                context.ruled_out.append(Witness(special.causes, special.extent))
        tested: frozenset[Event] = frozenset()
        changed = []
        for each, limit in _consequences_for_all(value, allowed, context).items():
            fact = restricted(each.fact, limit)
            if not everywhere(overlap(*aligned(each.fact.likely, limit))):
                # The likely range has nothing to say about a path that it does not expect.
                fact = replace(fact, likely=intersection(fact.proven, _finite_part(fact.proven)), vague=True)
            tested |= each.fact.faults - fact.faults
            each.fact = fact
            changed.append(each)
        self._update_users(changed, context)
        return tested

    def _update_users(self, changed: list[Value], context: Context) -> None:
        queued = {user for each in changed for user in each.users}
        pending = [(user.index, user) for user in queued]
        heapq.heapify(pending)
        for _ in range(_MAX_UPDATES):
            if not pending:
                break
            _, value = heapq.heappop(pending)
            before = value.fact
            value.fact = combined(self._reevaluate(value, lambda each: each.fact), before)
            if _describe(value.fact) != _describe(before):
                for user in set(value.users) - queued:
                    queued.add(user)
                    heapq.heappush(pending, (user.index, user))


def _never_falls(value: Value) -> bool:
    """Whether a value is a running count, and so at least its own term: 1 or more wherever its mask is set."""
    if value.name != "cumsum" or not value.dtype.holds(value.args[0].dtype):
        return False
    return value.args[0].fact.proven.is_nonnegative and value.fact.proven.is_nonnegative


def _finite_part(r: Range) -> Range:
    return Range.finite(r.dtype) if everywhere(r.has_finite) else Range.anything(r.dtype)


def _describe(fact: Fact) -> tuple[object, ...]:
    return repr(fact.proven), repr(fact.likely), len(fact.specials), fact.faults, fact.damage


def _choices(value: Value) -> Iterator[tuple[Element, bool, Element]]:
    """Each argument that a mask selects from: the mask's element, the outcome that selects, and the element."""
    name, lane = value.name, lanes.own_lane(value)
    sides: list[tuple[object, bool]] = []
    mask = None
    if name == "where" and len(value.args) == 3:
        mask, sides = value.args[0], [(value.args[1], True), (value.args[2], False)]
    elif name == "masked_fill":
        mask, sides = value.args[1], [(value.args[0], False)]
    elif name == "masked_select" and value.args[0].shape == value.args[1].shape:
        mask, sides, lane = value.args[1], [(value.args[0], True)], lanes.own_lane(value.args[0])
    elif name in ("index", "index_put"):
        yield from _chosen_by_index(value)
    if isinstance(mask, Value):
        for operand, outcome in sides:
            if isinstance(operand, Value):
                yield (
                    (mask, lanes.broadcast_lane(lane, mask)),
                    outcome,
                    (operand, lanes.broadcast_lane(lane, operand)),
                )


def _chosen_by_index(value: Value) -> Iterator[tuple[Element, bool, Element]]:
    source = value.args[0]
    lane = lanes.own_lane(source)
    given = [(axis, index) for axis, index in enumerate(value.args[1]) if index is not None]
    axis, mask = given[0]
    if mask.dtype.kind == "bool" and len(given) == 1:
        if value.name == "index" or not value.argument(3, "accumulate"):
            yield (mask, lane[axis : axis + len(mask.shape)]), value.name == "index", (source, lane)
    elif value.name == "index" and (mask := _mask_behind([index for _, index in given])) is not None:
        is_adjacent = given[-1][0] - axis + 1 == len(given)
        if is_adjacent and source.shape[axis : axis + len(given)] == mask.shape:
            yield (mask, lane[axis : axis + len(given)]), True, (source, lane)


def _mask_behind(indices: list[Value]) -> Value | None:
    """The tensor, if these are the columns of its `nonzero` in order."""
    found = set()
    for column, index in enumerate(indices):
        picked = None
        # Views of several columns could pair each with the wrong rows of the others.
        while index.first and (
            index.name in ("unbind", "select")
            or (len(indices) == 1 and index.name in lanes.VIEWS and index.is_movement)
        ):
            if index.name in ("unbind", "select"):
                picked = index.position if index.name == "unbind" else index.args[2]
                if len(indices) > 1 and not (
                    index.first.name == "nonzero" and index.argument(1, "dim", 0) in (1, -1)
                ):
                    return None
            index = index.first
        if index.name != "nonzero" or (len(indices) > 1 and picked != column):
            return None
        found.add(index.args[0])
    mask: Value = found.pop()
    return mask if not found and len(mask.shape) == len(indices) else None


def _without_hidden_faults(fact: Fact, condition: Fact, outcome: bool) -> Fact:
    """Drop the faults whose own causes make the mask choose the other side, as for a fully masked row."""
    if not fact.faults:
        return fact
    others = [
        special for special in condition.specials if special.range.value == (not outcome) and not special.gaps
    ]

    def is_hidden(fault: Event) -> bool:
        return (
            not fault.by_range
            and bool(fault.witnesses)
            and all(
                any(
                    special.causes <= witness.causes and special.extent <= witness.extent
                    for special in others
                )
                for witness in fault.witnesses
            )
        )

    faults = frozenset(fault for fault in fact.faults if not is_hidden(fault))
    if faults:
        return replace(fact, faults=faults)
    hidden = [special.causes for special in others]
    fact = replace(
        fact,
        specials=tuple(each for each in fact.specials if not any(causes <= each.causes for causes in hidden)),
    )
    return replace(fact, faults=faults, likely=without_faults(fact))


def _consequences(value: Value, lane: Lane, allowed: Range) -> dict[Element, Range]:
    known: dict[Element, Range] = {}

    def visit(value: Value, lane: Lane, allowed: Range, depth: int) -> None:
        earlier = known.get((value, lane))
        known[value, lane] = allowed = allowed if earlier is None else intersection(earlier, allowed)
        if not depth:
            return
        behind = dict(lanes.behind(value, lane))
        if value.is_movement and value.args[0].dtype is value.dtype:
            visit(value.args[0], behind[value.args[0]], allowed, depth - 1)
        elif value.is_pointwise:
            allowed = intersection(allowed, value.fact.proven.merged())
            for operand, limit in implied(value, allowed):
                if operand in behind:
                    visit(operand, behind[operand], limit, depth - 1)
            for (a, b), signs in implied_difference(value, allowed):
                for user in a.users:
                    if user.name == "sub" and user.args == (a, b) and not user.kwargs:
                        known[user, lane] = signs

    visit(value, lane, allowed, _BACKWARD_DEPTH)
    return known


def _consequences_for_all(value: Value, allowed: Range, context: Context) -> dict[Value, Range]:
    known: dict[Value, Range] = {}

    def visit(value: Value, allowed: Range, depth: int) -> None:
        known[value] = allowed = intersection(known[value], allowed) if value in known else allowed
        allowed = intersection(allowed, value.fact.proven.merged())
        steps: list[tuple[Value, Range]] = []
        if lanes.keeps_every_element(value):
            steps = [(value.args[0], allowed)]
        elif value.is_pointwise:
            steps = list(implied(value, allowed))
            for pair, signs in implied_difference(value, allowed):
                context.learned.differences[pair] = signs
                known.update(
                    {
                        user: signs
                        for user in pair[0].users
                        if user.name == "sub" and user.args == pair and not user.kwargs
                    }
                )
        else:
            steps = list(implied_for_all(value, allowed))
            if value.name in ("any", "sum", "count_nonzero") and not value.shape and outcome_of(allowed):
                context.learned.not_all_zero.add(value.args[0])
        for operand, limit in steps if depth else ():
            # All of an empty selection says nothing about the tensor that it is broadcast against.
            if (
                operand.shape == value.shape
                or not value.is_pointwise
                or all(type(size) is int and size for size in value.shape)
            ):
                visit(operand, limit, depth - 1)

    visit(value, allowed, _BACKWARD_DEPTH)
    return known


def _cases(shared: set[Element], involved: set[Element]) -> list[dict[Element, Range]] | None:
    """Two assumptions that between them cover every element."""

    def latest(elements: Iterator[Element]) -> Element | None:
        return max(elements, key=lambda element: (element[0].index, str(element[1])), default=None)

    def is_test(element: Element) -> bool:
        proven = element[0].fact.proven
        is_mask = proven.whole and proven.is_finite and proven.min == 0 and proven.max == 1
        return is_mask and (element in shared or bool(lanes.cone(*element, 2) & shared))

    if mask := latest(filter(is_test, involved)):
        return [_consequences(*mask, Range.exactly(mask[0].dtype, outcome)) for outcome in (0, 1)]
    signed = latest(each for each in shared if each[0].fact.likely.min < 0 < each[0].fact.likely.max)
    if signed is None or signed[0].dtype.kind != "float":
        return None
    dtype = signed[0].dtype
    halves = (Range(dtype, dtype.min, 0, ninf=True, nan=True), Range(dtype, 0, dtype.max, pinf=True))
    return [{signed: half} for half in halves]
