"""Weighing each hazard that a model flags: is it a new fault, an inherited one, or merely unproven?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fxlint.analysis import match
from fxlint.analysis.alarms import rounding
from fxlint.analysis.alarms.matrices import singular_when
from fxlint.analysis.alarms.tables import Rows
from fxlint.analysis.context import Context, Run
from fxlint.analysis.ir import Alarm, CauseSet, Fact, FactOf, Imprecision, Value, number_in, operands_at_fault
from fxlint.analysis.match import unmoved
from fxlint.analysis.priors.examples import seen_in
from fxlint.analysis.priors.measured import is_seen_to_overflow
from fxlint.analysis.specials.scenarios import Scenario
from fxlint.domain.arrays import anywhere, highest
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.domain.specials import Cause
from fxlint.ops.call import Flag
from fxlint.ops.traits import Trait

_BAD_POINTS = {Hazard.ZERO_DIVISOR, Hazard.POLE, Hazard.OUT_OF_DOMAIN}
_NEAR = 0.05
_NEED_NONFINITE = {Hazard.INVALID, Hazard.ALL_MASKED, Hazard.INFINITE_TERM}
_AT_SINGULAR_SLOPES = {Hazard.ZERO_DIVISOR, Hazard.POLE, Hazard.INVALID}


@dataclass
class Verdict:
    alarm: Alarm | None = None
    inherited: Flag | None = None
    """A hazard that the op meets only because of a fault in its arguments."""
    outcomes: list[Range] = field(default_factory=list)
    """The results in the scenarios that bear the alarm out."""


def weigh(
    value: Value,
    proven: Run,
    likely: Run,
    scenarios: Sequence[Scenario],
    imprecision: Imprecision,
    fact_of: FactOf,
    context: Context,
    forward: Value | None,
) -> Verdict:
    hazards = {flag.hazard for flag in (*proven.call.flags, *likely.call.flags)}
    if value.info.is_derivative and not _is_cast_of_gradient(value):
        hazards &= _AT_SINGULAR_SLOPES
    verdict = Verdict()
    for hazard in sorted(hazards, key=lambda each: each.value):
        proven_flag, likely_flag = _flag(proven, hazard), _flag(likely, hazard)
        flag = likely_flag or proven_flag
        assert flag is not None
        alarm = Alarm(value, flag, is_certain=proven_flag is not None and anywhere(proven_flag.certain))
        suspects = [
            fact_of(each)
            for each in (value.inputs if _blames_all(value, flag) else operands_at_fault(value, flag))
        ]
        taint = frozenset().union(*(each.taint | each.finite_taint for each in suspects))
        outcomes: list[Range] = []
        if likely_flag is not None:
            alarm.by_range = anywhere(flag.certain) or _range_is_evidence(
                value, flag, suspects, imprecision, context
            )
            outcomes = _add_cause_sets(alarm, scenarios, suspects, taint | _taint_in(value, fact_of))
            if hazard in _BAD_POINTS and alarm.operand:
                alarm.is_tested_for = _is_tested_for(alarm, forward, context)
                alarm.needs = None if alarm.has_cause else _positive_input_behind(alarm.operand)
                alarm.cancellation = rounding.cancellation(alarm.operand, fact_of)
                alarm.lost_guard = rounding.lost_guard(value) if hazard is not Hazard.OUT_OF_DOMAIN else None
                if not (taint or value.info.is_derivative) and (rows := Rows.of(value)):
                    outcomes = _decide_by_rows(alarm, rows, outcomes)
        if value.has(Trait.NEEDS_FULL_RANK) and hazard in _BAD_POINTS and alarm.operand:
            alarm.cause_sets = singular_when(alarm.operand)
        if taint and (not alarm.has_cause or _follows_from_nonfinite(flag, suspects)):
            if likely_flag is not None and verdict.inherited is None and hazard is not Hazard.INFINITE_TERM:
                verdict.inherited = flag
        elif alarm.has_evidence:
            return Verdict(alarm, verdict.inherited, outcomes)
        elif verdict.alarm is None and _is_worth_a_note(alarm, likely_flag is not None):
            verdict.alarm = alarm
    return verdict


def _decide_by_rows(alarm: Alarm, rows: Rows, outcomes: list[Range]) -> list[Range]:
    """The rows are all that can happen, so they stand in for any other evidence."""
    flags = [flag for flag in rows.flags if flag.hazard is alarm.hazard and anywhere(flag.certain)]
    if not flags:
        alarm.by_range, alarm.cause_sets, alarm.cancellation = False, [], None
    elif not alarm.cause_sets and rows.gather:
        row = rows.first + int(np.argmax(flags[0].certain))
        when = f"the index picks row {row}"
        cause = Cause(rows.gather, row, f"this can pick row {row}", rows.gather.index, condition=when)
        alarm.by_range, alarm.cause_sets = False, [CauseSet(frozenset({cause}), 1)]
        return []
    return outcomes


def _taint_in(value: Value, fact_of: FactOf) -> frozenset[Alarm]:
    """The operands' taint. A divisor that is 0 when the numerator is NaN already is no second fault."""
    return (
        frozenset()
        if value.info.is_derivative
        else frozenset().union(*(fact_of(each).taint for each in value.inputs))
    )


def _is_tested_for(alarm: Alarm, forward: Value | None, context: Context) -> bool:
    operand, limit = alarm.operand, alarm.flag.limit or 0
    if forward is not None:
        if forward.alarm is not None:
            return forward.alarm.is_tested_for
        operand, limit = forward.first, int(forward.has(Trait.ENDS_AT_ONE))
    thresholds = context.thresholds.get(operand.node, ()) if operand else ()
    return any(abs(threshold - limit) <= _NEAR for threshold in thresholds)


def _positive_input_behind(operand: Value) -> Value | None:
    def is_factor(step: Value) -> bool:
        return step.is_copy or step.name in ("mul", "div") or match.exponent_of(step) is not None

    return next(
        (each for each in match.producers([operand], is_factor) if each.is_positive_by_contract), None
    )


def _is_cast_of_gradient(value: Value) -> bool:
    return value.is_cast and value.dtype.is_narrow


def _flag(run: Run, hazard: Hazard) -> Flag | None:
    flags = [flag for flag in run.call.flags if flag.hazard is hazard]
    return next((flag for flag in flags if anywhere(flag.certain)), flags[0] if flags else None)


def _blames_all(value: Value, flag: Flag) -> bool:
    return flag.hazard in (Hazard.OVERFLOW, Hazard.WRAP, Hazard.INVALID, Hazard.INEXACT) and not flag.raises


def _range_is_evidence(
    value: Value, flag: Flag, suspects: list[Fact], imprecision: Imprecision, context: Context
) -> bool:
    hazard = flag.hazard
    if hazard is Hazard.OVERFLOW and is_seen_to_overflow(value, context):
        return True
    if hazard is Hazard.EMPTY:
        # A declared size takes all its values, and a selection that is not empty can be one element.
        sizes = context.sizes_in(value) if flag.operand == 0 else []
        return bool(sizes) and all(size.info.source or size.fact.likely.min > 0 for size in sizes)
    if hazard is Hazard.INEXACT and any(_example_passes(each, flag.limit) for each in value.inputs):
        return True
    if not hazard.is_a_limit or (
        hazard is not Hazard.WRAP and any(each.is_unconstrained for each in suspects)
    ):
        return False
    if hazard is Hazard.BAD_CAST and flag.reach is None:
        return False  # It is the NaN or inf that needs a cause.
    if hazard is Hazard.INEXACT and _is_a_count(value):
        return False
    if hazard is Hazard.OVERFLOW and (_divisor_reaches_zero(value) or _has_wide_sentinel(value, suspects)):
        return False
    against = _imprecision_against(value, flag)
    return not (imprecision & against and _blames_all(value, flag)) and not any(
        each.imprecision & against for each in suspects
    )


def _example_passes(value: Value, limit: int) -> bool:
    """Whether an integer input is past a limit in the example itself, as a Unix time is."""
    source = unmoved(value).info.source
    example = source.example if source and source.kind == "input" and value.dtype.kind == "int" else None
    return example is not None and not example.is_floating_point() and bool(seen_in(example).max > limit)


def _imprecision_against(value: Value, flag: Flag) -> Imprecision:
    if flag.hazard is Hazard.OUT_OF_DOMAIN and (
        _only_just_in_domain(value) or _is_root_of_discriminant(value)
    ):
        return Imprecision.NONE
    if flag.limit == 0:
        return Imprecision.SIGN
    if flag.hazard in (Hazard.OVERFLOW, Hazard.WRAP) and not value.has(Trait.EXPONENTIAL):
        return Imprecision.SIZE
    return Imprecision.ENDS | Imprecision.SIZE


def _only_just_in_domain(value: Value) -> bool:
    """Whether this is `acos(cosine)` or `sqrt(1 - x)`, whose argument rounding takes out of the domain."""
    if match.exponent_of(value) != 0.5:
        multiple = match.multiple_of(value.args[0]) if value.first else None
        is_shrunk = multiple is not None and abs(multiple[1]) < 1
        return value.has(Trait.ENDS_AT_ONE) and value.name != "acosh" and not is_shrunk
    step = match.linear_step(value.args[0]) or ()
    return sorted((weight > 0, number_in(part) is not None) for part, weight in step) == [(0, 0), (1, 1)]


def _is_root_of_discriminant(value: Value) -> bool:
    """Whether this is `sqrt(b² - 4ac)`, which is negative without a solution and rounds to that near one."""
    if match.exponent_of(value) != 0.5:
        return False
    form = match.linear_form(value.args[0], lambda each: each.is_copy, match.NEAR)
    terms = sorted(form.terms, key=lambda term: -term.factor)
    if len(terms) != 2 or form.constant or not terms[0].factor > 0 > terms[1].factor:
        return False
    return match.is_square(terms[0].value) and terms[1].value.name == "mul"


def _divisor_reaches_zero(value: Value) -> bool:
    """Whether a quotient is large only since its divisor's range comes near 0, which is no evidence."""
    if (divisor := match.divisor_of(value)) is None:
        return False
    likely, tiny = divisor.fact.likely, divisor.dtype.smallest_normal
    return bool(likely.min < tiny and likely.max > -tiny)


def _has_wide_sentinel(value: Value, suspects: list[Fact]) -> bool:
    """Whether an operand holds a fill such as `finfo.min`, which stands at masked places only."""
    limit = value.dtype.max / 4
    return not value.dtype.is_narrow and any(highest(each.likely.magnitude) > limit for each in suspects)


def _is_a_count(value: Value) -> bool:
    """Whether the whole numbers that an op rounds are counts, for which that is harmless, unlike for ids."""
    whole_numbers = [each for each in value.inputs if each.fact.likely.whole]
    return bool(whole_numbers) and value.name != "arange" and all(map(match.is_count, whole_numbers))


def _add_cause_sets(
    alarm: Alarm, scenarios: Sequence[Scenario], suspects: list[Fact], taint: frozenset[Alarm]
) -> list[Range]:
    # Where the operands are related in unknown ways, two causes may well exclude each other.
    against = _imprecision_against(alarm.value, alarm.flag)
    is_imprecise = alarm.hazard.is_a_limit and any(each.imprecision & against for each in suspects)
    known = [cause_set.causes for fault in taint for cause_set in fault.cause_sets]
    outcomes: list[Range] = []
    for scenario in scenarios:
        flag = None if is_imprecise and len(scenario.causes) > 1 else _flag(scenario.run, alarm.hazard)
        if flag is None or not anywhere(flag.certain) or any(causes <= scenario.causes for causes in known):
            continue
        if any(cause_set.causes <= scenario.causes for cause_set in alarm.cause_sets):
            outcomes.extend(each for each in scenario.run.results[:1] if each is not None)
            continue
        special = scenario.chosen.get(alarm.operand) if alarm.operand else None
        # Equal causes can come from two ops, as for a total and its count. The operand's own tells the story.
        causes = special.causes if special and special.causes == scenario.causes else scenario.causes
        alarm.cause_sets.append(CauseSet(causes, scenario.extent, special.value if special else None))
        outcomes.extend(each for each in scenario.run.results[:1] if each is not None)
    return outcomes


def _follows_from_nonfinite(flag: Flag, suspects: list[Fact]) -> bool:
    needs_nonfinite = flag.hazard in _NEED_NONFINITE or (
        flag.hazard is Hazard.BAD_CAST and flag.reach is None
    )
    is_unwritten = any(
        alarm.hazard is Hazard.UNINITIALIZED for each in suspects for alarm in each.finite_taint
    )
    return is_unwritten or (needs_nonfinite and any(each.taint for each in suspects))


def _is_worth_a_note(alarm: Alarm, is_likely_possible: bool) -> bool:
    if alarm.hazard in _NEED_NONFINITE or alarm.hazard is Hazard.INEXACT:
        return is_likely_possible
    if alarm.hazard is Hazard.OVERFLOW and alarm.value.is_cast and not alarm.value.info.is_derivative:
        return is_likely_possible  # Or else autocast would give a note for every weight.
    if alarm.hazard is Hazard.BAD_INDEX:
        # That an input is a valid index is the caller's promise.
        return not all(map(_is_passed_in, operands_at_fault(alarm.value, alarm.flag)))
    return True


def _is_passed_in(index: Value) -> bool:
    index = unmoved(index)
    if index.has(Trait.JOIN):
        return all(map(_is_passed_in, index.inputs))
    return index.info.source is not None or index.fact.is_constant
