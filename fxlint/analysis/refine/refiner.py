"""Facts that hold under a condition: inside a `where`, behind a mask, or after a branch."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import replace

from fxlint.analysis import index_maps, match
from fxlint.analysis.alarms.taint import without_hidden_taint, without_lone_infinities
from fxlint.analysis.context import Context
from fxlint.analysis.index_maps import Element, IndexMap
from fxlint.analysis.ir import Alarm, Fact, FactOf, Value, values_in
from fxlint.analysis.refine.backward import consequences, consequences_for_all
from fxlint.analysis.refine.inverse import (
    between,
    truth,
)
from fxlint.analysis.refine.selections import Selection, choices_of, numbered_selection
from fxlint.analysis.relations.segments import overwritten_by
from fxlint.analysis.specials.causes import TESTED
from fxlint.analysis.specials.scenarios import all_within
from fxlint.domain.arrays import anywhere, everywhere
from fxlint.domain.ranges import INF, Range, aligned, intersection_or_nearest, is_within, overlap, union
from fxlint.ops.traits import Trait

Reevaluate = Callable[[Value, FactOf], Fact]

_MAX_UPDATES = 400
_MAX_USERS = 16


def restricted(fact: Fact, allowed: Range) -> Fact:
    def narrowed(r: Range) -> Range:
        # The allowed range goes first: where an integer position cannot occur, it takes an allowed value.
        return intersection_or_nearest(allowed.but(shape=r.shape), r)

    proven = narrowed(fact.proven)
    likely = proven if fact.likely is fact.proven else narrowed(fact.likely)
    taint = frozenset() if likely.is_finite else fact.taint
    return replace(
        fact, proven=proven, likely=likely, specials=all_within(fact.specials, likely), taint=taint
    )


def combined(new: Fact, old: Fact) -> Fact:
    """Two facts that both hold."""
    likely = intersection_or_nearest(new.likely, old.likely)
    return Fact(
        intersection_or_nearest(new.proven, old.proven), likely, all_within(new.specials, likely),
        frozenset() if likely.is_finite else new.taint & old.taint,
        new.finite_taint & (old.finite_taint | old.taint),
        new.imprecision & old.imprecision, new.is_unconstrained and old.is_unconstrained,
    )  # fmt: skip


class Refiner:
    """Evaluates the few ops before an element again, assuming something about the elements they read."""

    def __init__(self, reevaluate: Reevaluate) -> None:
        self._reevaluate = reevaluate
        self._selections: dict[Value, Selection] = {}

    def selected(self, value: Value) -> dict[Value, Fact]:
        """For an op that chooses by a mask, the facts on its arguments where each is the one chosen."""
        facts: dict[Value, Fact] = {}
        if (source := overwritten_by(value)) is not None:
            proven, likely = (
                r.merged().but(shape=value.shape) for r in (source.fact.proven, source.fact.likely)
            )
            return {value.args[0]: replace(source.fact, proven=proven, likely=likely, specials=())}
        if value.has(Trait.SOFTMAX) and (scores := value.args[0]).fact.taint and (rank := len(scores.shape)):
            return {scores: without_lone_infinities(scores.fact, value.args[1] % rank - rank)}
        choices = list(choices_of(value))
        for condition, outcome, (operand, index_map) in choices:
            is_on_both_sides = sum(each is operand for each in values_in(value.args)) > 1
            if not (
                is_on_both_sides
                or (operand.fact.is_constant and not operand.fact.taint | operand.fact.finite_taint)
            ):
                fact = self.under(
                    operand, index_map, consequences(*condition, truth(condition[0].dtype, outcome))
                )
                if value.is_movement:
                    fact = _without_unselected(fact, condition[0].fact, outcome)
                facts[operand] = without_hidden_taint(fact, condition[0].fact, outcome)
        return facts

    def under(
        self, value: Value, index_map: IndexMap, known: dict[Element, Range], ranges_only: bool = False
    ) -> Fact:
        """The fact on an element, given what is known of earlier ones. `ranges_only` is much faster."""
        by_value: dict[Value, list[tuple[IndexMap, Range]]] = {}
        for (each, known_map), allowed in known.items():
            by_value.setdefault(each, []).append((known_map, allowed))
        earliest = min(each.index for each in by_value)
        done: dict[Element, Fact] = {}

        def visit(value: Value, index_map: IndexMap, depth: int) -> Fact:
            if (value, index_map) not in done:
                fact = value.fact
                behind = index_maps.behind(value, index_map) if depth and value.index > earliest else ()
                if value.is_movement and value.args[0] in list(values_in(value.args[1:])):
                    behind = ()  # What is known of the element picked is not known of the index.
                changed = {
                    each: new for each, at in behind if (new := visit(each, at, depth - 1)) is not each.fact
                }
                if changed:
                    facts = {each: changed.get(each, each.fact) for each in value.inputs}
                    if ranges_only:
                        facts = {each: replace(given, specials=()) for each, given in facts.items()}
                    fact = combined(self._reevaluate(value, lambda each: facts.get(each, each.fact)), fact)
                if depth and _never_falls(value):
                    own_term = visit(value.args[0], index_map, depth - 1)
                    if own_term is not value.args[0].fact and own_term.proven.min > 0:
                        fact = restricted(fact, between(value.dtype, own_term.proven.min, INF, nan=True))
                for known_map, allowed in by_value.get(value, ()):
                    if index_maps.maps_meet(known_map, index_map):
                        fact = restricted(fact, allowed)
                done[value, index_map] = fact
            return done[value, index_map]

        return visit(value, index_map, match.DEPTH + (-match.NEAR if ranges_only else match.NEAR))

    def by_value_numbering(self, value: Value) -> Fact | None:
        """The fact on a value whose rows were selected by a test on that very expression."""
        selection = numbered_selection(value, self._selections)
        if selection is None:
            return None
        self._selections[value] = selection
        index_map = index_maps.identity_map(selection.whole)
        known = consequences(
            selection.mask, index_map[: len(selection.mask.shape)], truth(selection.mask.dtype, True)
        )
        whole = self.under(selection.whole, index_map, known)
        if whole is selection.whole.fact:
            return None
        fact = restricted(value.fact, whole.proven.merged()) if selection.is_exact else value.fact
        likely = intersection_or_nearest(fact.likely, whole.likely.merged())
        return replace(fact, likely=likely, specials=all_within(fact.specials, likely))

    def by_cases(self, value: Value) -> Fact | None:
        """The fact on `n + (n == 0)` or `x * x.sigmoid()`, from both cases of what the operands share."""
        if len(value.inputs) != 2 or not value.inputs[0].origins & value.inputs[1].origins:
            return None
        if (
            not value.is_pointwise
            or value.has(Trait.DIVISION)
            or not value.has(Trait.ARITHMETIC, Trait.CLAMP)
        ):
            return None
        index_map = index_maps.identity_map(value)
        cones = [index_maps.cone(*element, match.NEAR) for element in index_maps.behind(value, index_map)]
        shared = cones[0] & cones[1] if len(cones) == 2 else set()
        cases = _cases(shared, cones[0] | cones[1]) if shared else None
        if cases is None:
            return None
        first, second = (self.under(value, index_map, known, ranges_only=True) for known in cases)
        fact = value.fact
        # Without special values the cases show no evidence for NaN or inf, so they cannot rule those out.
        finite = union(first.likely, second.likely).but(nan=True, pinf=True, ninf=True)
        likely = intersection_or_nearest(finite, fact.likely)
        proven = intersection_or_nearest(union(first.proven, second.proven), fact.proven)
        return replace(fact, proven=proven, likely=likely, specials=all_within(fact.specials, likely))

    def learn(self, value: Value, allowed: Range, context: Context) -> list[tuple[Value, Alarm]]:
        """From here on, every element of a value is allowed. Returns each fault that this clears."""
        for special in value.fact.specials:
            if not anywhere(overlap(*aligned(special.range, allowed))):
                context.rule_out(special.causes, special.extent)
        tested: list[tuple[Value, Alarm]] = []
        changed = []
        for each, limit in consequences_for_all(value, allowed, context).items():
            fact = restricted(each.fact, limit)
            if not everywhere(overlap(*aligned(each.fact.likely, limit))):
                # The likely range has nothing to say about a path that it does not expect.
                fact = replace(
                    fact,
                    likely=intersection_or_nearest(fact.proven, _finite_part(fact.proven)),
                    is_unconstrained=True,
                )
            tested += [(each, fault) for fault in each.fact.taint - fact.taint]
            changed += [each] * _has_changed(each.fact, fact)
            each.fact = fact
        self._update_users(changed, context)
        return tested

    def _update_users(self, changed: list[Value], context: Context) -> None:
        queued = {user for each in changed for user in _open_users(each)}
        pending = [(user.index, user) for user in queued]
        heapq.heapify(pending)
        for _ in range(_MAX_UPDATES):
            if not pending:
                break
            _, value = heapq.heappop(pending)
            before = value.fact
            value.fact = combined(self._reevaluate(value, lambda each: each.fact), before)
            if _has_changed(before, value.fact):
                for user in _open_users(value) - queued:
                    queued.add(user)
                    heapq.heappush(pending, (user.index, user))


def _without_unselected(fact: Fact, mask: Fact, outcome: bool) -> Fact:
    """Drop the special values whose own causes make the mask leave them out, as `y[y != -100]` does.

    One that the program only tests for is taken to be what the mask is there for.
    """
    hidden = [
        each.causes for each in mask.specials if each.range.value == (not outcome) and not each.unfillable
    ]
    hidden += [each.causes for each in fact.specials if any(cause.outcome == TESTED for cause in each.causes)]
    kept = tuple(each for each in fact.specials if not any(causes <= each.causes for causes in hidden))
    return fact if len(kept) == len(fact.specials) else replace(fact, specials=kept)


def _never_falls(value: Value) -> bool:
    """Whether a value is a running count, and so is 1 or more wherever its mask is set."""
    if value.name != "cumsum" or not value.dtype.holds(value.args[0].dtype):
        return False
    return value.args[0].fact.proven.is_nonnegative and value.fact.proven.is_nonnegative


def _finite_part(r: Range) -> Range:
    return Range.finite(r.dtype) if everywhere(r.has_finite) else Range.anything(r.dtype)


def _has_changed(old: Fact, new: Fact) -> bool:
    def rest(fact: Fact) -> tuple[object, ...]:
        return len(fact.specials), fact.taint, fact.finite_taint

    return rest(old) != rest(new) or not (
        is_within(old.proven, new.proven) and is_within(old.likely, new.likely)
    )


def _open_users(value: Value) -> set[Value]:
    """The latest users that can still be narrowed. Going back to all of them at each branch is quadratic."""
    return {each for each in value.users[-_MAX_USERS:] if not each.fact.is_constant}


def _cases(shared: set[Element], involved: set[Element]) -> list[dict[Element, Range]] | None:
    """Two assumptions that between them cover every element."""

    def latest(elements: Iterator[Element]) -> Element | None:
        return max(elements, key=lambda element: (element[0].index, str(element[1])), default=None)

    def is_test(element: Element) -> bool:
        proven = element[0].fact.proven
        is_mask = proven.whole and proven.is_finite and proven.min == 0 and proven.max == 1
        return is_mask and (element in shared or bool(index_maps.cone(*element, 2) & shared))

    if mask := latest(filter(is_test, involved)):
        return [consequences(*mask, Range.exactly(mask[0].dtype, outcome)) for outcome in (0, 1)]
    signed = latest(each for each in shared if each[0].fact.likely.min < 0 < each[0].fact.likely.max)
    if signed is None or signed[0].dtype.kind != "float":
        return None
    dtype = signed[0].dtype
    halves = (Range(dtype, dtype.min, 0, ninf=True, nan=True), Range(dtype, 0, dtype.max, pinf=True))
    return [{signed: half} for half in halves]
