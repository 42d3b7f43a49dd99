"""Taint: which alarms' bad values each tensor can hold, and which ops remove them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fxlint.analysis.alarms.evidence import Verdict
from fxlint.analysis.index_maps import keeps_every_element
from fxlint.analysis.ir import Alarm, Fact, Value
from fxlint.analysis.specials.scenarios import unreached_slots
from fxlint.domain.arrays import NO, anywhere
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, aligned
from fxlint.ops.traits import Trait

_MOST_ALARMS = 32
"""Past this, one alarm stands for the others of its line, or a loop's taint would grow with each round."""


def tainted(fact: Fact, alarm: Alarm) -> Fact:
    """A fact with an alarm added to its taint."""
    if fact.likely.is_finite:
        return replace(fact, finite_taint=fact.finite_taint | {alarm})
    return replace(fact, taint=fact.taint | {alarm})


def without_unfounded_non_finite(
    likely: Range, given: list[Fact], verdict: Verdict, alarm: Alarm | None, position: int
) -> Range:
    """A likely range without the new NaN and inf for which there is no evidence."""
    if likely.is_finite or any(each.taint for each in given):
        return likely
    if alarm is not None and (not verdict.outcomes or alarm.by_range or alarm.cancellation or position):
        return likely
    nan = np.bool_(any(anywhere(each.likely.nan) for each in given))
    inf = np.bool_(not given or any(anywhere(each.likely.inf) for each in given) or not verdict.alarm)
    pinf = ninf = inf
    for outcome in verdict.outcomes if alarm else ():
        likely, outcome = aligned(likely, outcome)
        lost = ~outcome.has_finite
        nan, pinf, ninf = (
            nan | (outcome.nan & lost),
            pinf | (outcome.pinf & lost),
            ninf | (outcome.ninf & lost),
        )
    keep = ~likely.has_finite if anywhere(~likely.has_finite) else NO
    return likely.but(
        nan=likely.nan & (nan | keep), pinf=likely.pinf & (pinf | keep), ninf=likely.ninf & (ninf | keep)
    )


def with_taint(value: Value, fact: Fact, given: list[Fact]) -> Fact:
    """A fact with its arguments' taint, less what the op is there to remove."""
    if not any(each.taint or each.finite_taint for each in given):
        return fact
    taint = frozenset().union(*(each.taint for each in given))
    finite_taint = frozenset().union(*(each.finite_taint for each in given))
    if value.is_movement and (subject := unreached_slots(value)):
        read = frozenset(fault for fault in taint if not _only_in_slots(fault, subject))
        if taint and not read:
            fact = replace(fact, likely=without_taint(fact))
        taint = read
    if fact.likely.is_finite:
        if not (value.saturates or value.has(Trait.COMPARISON)):
            finite_taint |= {fault for fault in taint if _leaves_finite_taint(fault, fact)}
        elif (
            value.has(Trait.COMPARISON)
            and value.name not in ("eq", "ne")
            and any(anywhere(each.likely.nan) for each in given)
        ):
            # An overflow that has become NaN fails the test without a word, whatever it stood for.
            finite_taint |= {
                fault for fault in taint if fault.hazard is Hazard.OVERFLOW and fault.value.dtype.is_narrow
            }
        taint = frozenset()
    marker = fact.likely.dtype.unwritten
    if value.saturates and isinstance(marker, int) and not value.is_pointwise and fact.likely.min > marker:
        finite_taint = frozenset(each for each in finite_taint if each.hazard is not Hazard.UNINITIALIZED)
    if value.has(Trait.HASHING):
        finite_taint = frozenset(each for each in finite_taint if each.hazard is not Hazard.WRAP)
    return replace(fact, taint=_merged(taint), finite_taint=_merged(finite_taint))


def _merged(taint: frozenset[Alarm]) -> frozenset[Alarm]:
    if len(taint) <= _MOST_ALARMS:
        return taint
    kept: dict[object, Alarm] = {}
    for alarm in sorted(taint, key=lambda each: each.value.index):
        key = alarm.value.location or alarm, alarm.hazard, alarm.value.info.phase, alarm.has_cause
        if (first := kept.setdefault(key, alarm)) is not alarm:
            alarm.merged_into = alarm.merged_into or first
    return frozenset(kept.values())


def _leaves_finite_taint(fault: Alarm, result: Fact) -> bool:
    """Whether an inf that became finite left a wrong value. `1 / inf` is right, unless float16 overflowed."""
    return not result.likely.dtype.is_float or (
        fault.hazard is Hazard.OVERFLOW and fault.value.dtype.is_narrow
    )


def _only_in_slots(fault: Alarm, subject: object) -> bool:
    return (
        not fault.by_range
        and bool(fault.cause_sets)
        and all(any(cause.subject == subject for cause in cause_set.causes) for cause_set in fault.cause_sets)
    )


def shows_all_of(value: Value, fault: Alarm) -> bool:
    """Whether a value is sure to be NaN or inf if the fault happens anywhere, and not only in some row."""
    pending, seen = [value], {value}
    while pending:
        step = pending.pop()
        if step.alarm is fault or step.node is fault.value.node:
            return True
        if step.model is not None and not _may_drop_elements(step):
            earlier = [each for each in step.inputs if each not in seen and each.index >= fault.value.index]
            pending += earlier
            seen.update(earlier)
    return False


def _may_drop_elements(value: Value) -> bool:
    if value.is_movement:
        return not keeps_every_element(value)
    return value.has(Trait.PARTIAL, Trait.SELECTION, Trait.SCATTER)


def without_taint(fact: Fact) -> Range:
    """The likely range once its faults are known to be gone. An inf that has another cause stays."""
    likely = fact.likely
    meant = [special.value for special in fact.specials]
    empty = ~likely.has_finite
    pinf, ninf = likely.pinf & (empty | (np.inf in meant)), likely.ninf & (empty | (-np.inf in meant))
    return likely.but(nan=likely.nan & empty, pinf=pinf, ninf=ninf)


def without_hidden_taint(fact: Fact, condition: Fact, outcome: bool) -> Fact:
    """Drop the faults whose own causes make the mask choose the other side, as for a fully masked row."""
    if not fact.taint:
        return fact
    others = [
        special
        for special in condition.specials
        if special.range.value == (not outcome) and not special.unfillable
    ]

    def is_hidden(fault: Alarm) -> bool:
        return (
            not fault.by_range
            and bool(fault.cause_sets)
            and all(
                any(
                    special.causes <= cause_set.causes and special.extent <= cause_set.extent
                    for special in others
                )
                for cause_set in fault.cause_sets
            )
        )

    taint = frozenset(fault for fault in fact.taint if not is_hidden(fault))
    if taint:
        return replace(fact, taint=taint)
    hidden = [special.causes for special in others]
    fact = replace(
        fact,
        specials=tuple(each for each in fact.specials if not any(causes <= each.causes for causes in hidden)),
    )
    return replace(fact, taint=taint, likely=without_taint(fact))


def without_lone_infinities(scores: Fact, axis: int) -> Fact:
    """Drop the faults that put -inf in part of a row only, which a softmax turns into 0."""
    lone = [each.causes for each in scores.specials if each.value == -np.inf and axis in each.unfillable]
    is_absorbed = all(
        not alarm.by_range and alarm.cause_sets and all(each.causes in lone for each in alarm.cause_sets)
        for alarm in scores.taint
    )
    if not (scores.taint and is_absorbed) or anywhere(scores.likely.nan | scores.likely.pinf):
        return scores
    kept = replace(scores, specials=tuple(each for each in scores.specials if each.causes not in lone))
    return replace(kept, likely=without_taint(kept), taint=frozenset())
