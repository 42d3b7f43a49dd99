"""The transfer function: from the facts on an op's arguments to the facts on its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlint.analysis.alarms.evidence import Verdict, weigh
from fxlint.analysis.alarms.imprecision import imprecision_from, imprecision_of, stretched_by
from fxlint.analysis.alarms.taint import with_taint, without_unfounded_non_finite
from fxlint.analysis.context import Context, Run
from fxlint.analysis.engine.bounding import ranges_of
from fxlint.analysis.ir import Alarm, Fact, FactOf, Imprecision, Value
from fxlint.analysis.priors.layers import weight_of
from fxlint.analysis.relations.derivatives import is_at_kink, singular_op
from fxlint.analysis.specials.causes import flat_gradient, fresh_specials, tested_zero
from fxlint.analysis.specials.scenarios import Scenario, all_within, scenarios_of
from fxlint.domain.ranges import Range
from fxlint.domain.specials import Special, most_useful
from fxlint.ops.call import Flag


@dataclass
class Transfer:
    facts: list[Fact | None]
    verdict: Verdict
    is_risky: bool
    """Whether the model looked for any hazard."""
    flags: Sequence[Flag]
    """The hazards that the proven ranges allow."""
    restarts: bool
    absorbed: frozenset[Alarm] = frozenset()


def transfer(value: Value, fact_of: FactOf, context: Context) -> Transfer:
    forward = value.derivative_of
    given = [fact_of(each) for each in value.inputs]
    weight = weight_of(value)
    proven, likely, related = ranges_of(value, fact_of, context, given, weight)
    own = imprecision_from(value, lambda each: fact_of(each).likely, related)

    is_judged = not value.info.is_derivative or bool(forward and (forward.alarm or singular_op(value)))
    is_constant = likely is proven
    has_specials = (is_judged or is_at_kink(value)) and not is_constant
    scenarios = scenarios_of(value, fact_of, context) if has_specials else []
    verdict = Verdict()
    if (proven.call.flags or likely.call.flags) and (is_judged or value.is_cast):
        verdict = weigh(value, proven, likely, scenarios, own, fact_of, context, forward)
    alarm = verdict.alarm if verdict.alarm and verdict.alarm.has_evidence else None

    step = Transfer([], verdict, bool(proven.call.checks), proven.call.flags, restarts=weight is not None)
    for position, (proven_range, likely_range) in enumerate(zip(proven.results, likely.results, strict=True)):
        if proven_range is None or likely_range is None:
            step.facts.append(None)
            continue
        ordinary = (
            likely_range
            if is_constant
            else without_unfounded_non_finite(likely_range, given, verdict, alarm, position)
        )
        if value.info.is_derivative and not alarm and all(each.likely.is_finite for each in given):
            ordinary = _finite_where_possible(ordinary)
        imprecision, is_unconstrained = imprecision_of(
            value, given, ordinary, proven_range, own, weight is not None or related
        )
        if likely.call.flags or alarm:
            imprecision |= stretched_by(likely, alarm)
        if value.name == "div" and is_at_kink(value) and not related:
            imprecision |= (
                Imprecision.ENDS | Imprecision.SIZE
            )  # What multiplies this quotient shrinks with its divisor.
        specials: tuple[Special, ...] = ()
        if has_specials:
            specials = _specials(value, position, ordinary, likely, scenarios, fact_of)
            if value.node in context.thresholds and all(each.value != 0 for each in specials):
                specials += all_within(tested_zero(value, ordinary, context.thresholds[value.node]), ordinary)
        elif not is_constant:
            specials = all_within(flat_gradient(value), ordinary)
        fact = Fact(
            proven_range, ordinary, specials, imprecision=imprecision, is_unconstrained=is_unconstrained
        )
        step.facts.append(fact := with_taint(value, fact, given))
        step.absorbed = frozenset().union(*[each.taint for each in given]) - fact.taint - fact.finite_taint
    return step


def _finite_where_possible(likely: Range) -> Range:
    """A derivative's likely range, without a NaN or inf that is only not proven absent."""
    if likely.is_finite:
        return likely
    certain = ~likely.has_finite
    return likely.but(nan=likely.nan & certain, pinf=likely.pinf & certain, ninf=likely.ninf & certain)


def _specials(
    value: Value, position: int, likely: Range, run: Run, scenarios: list[Scenario], fact_of: FactOf
) -> tuple[Special, ...]:
    results = ((scenario, scenario.run.results[position]) for scenario in scenarios)
    derived = (Special(r, s.causes, s.unfillable, s.extent, s.shared) for s, r in results if r is not None)
    found = all_within(derived, likely)
    if position == 0 and not value.info.is_derivative:
        found += all_within(fresh_specials(value, run, fact_of, found), likely)
    return most_useful(found) if len(found) > 1 else found
