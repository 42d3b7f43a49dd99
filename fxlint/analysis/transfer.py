"""One step of the interpreter: from the facts on an op's arguments to the facts on its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fxlint.analysis.bounding import ranges_of, weight_of
from fxlint.analysis.causes import fresh_specials
from fxlint.analysis.context import Context, Run
from fxlint.analysis.doubt import confidence, doubt_from, stretched_by
from fxlint.analysis.evidence import Verdict, weigh
from fxlint.analysis.faults import with_faults, without_unfounded
from fxlint.analysis.formulas import is_at_kink, singular_op
from fxlint.analysis.scenarios import Scenario, all_within, scenarios_of
from fxlint.analysis.values import Doubt, Event, Fact, FactOf, Value
from fxlint.domain.ranges import Range
from fxlint.domain.specials import Special, most_useful
from fxlint.ops.call import Flag


@dataclass
class Step:
    facts: list[Fact | None]
    verdict: Verdict
    is_risky: bool
    """Whether the model looked for any hazard."""
    flags: Sequence[Flag]
    """The hazards that the proven ranges allow."""
    restarts: bool
    absorbed: frozenset[Event] = frozenset()


def transfer(value: Value, fact_of: FactOf, context: Context) -> Step:
    forward = value.derivative_of
    given = [fact_of(each) for each in value.inputs]
    weight = weight_of(value)
    proven, likely, related = ranges_of(value, fact_of, context, given, weight)
    own_doubt = doubt_from(value, lambda each: fact_of(each).likely, related)

    is_judged = not value.info.is_derivative or bool(forward and (forward.event or singular_op(value)))
    is_constant = likely is proven
    has_specials = (is_judged or is_at_kink(value)) and not is_constant
    scenarios = scenarios_of(value, fact_of, context) if has_specials else []
    verdict = Verdict()
    if (proven.call.flags or likely.call.flags) and (is_judged or value.is_cast):
        verdict = weigh(value, proven, likely, scenarios, own_doubt, fact_of, context, forward)
    event = verdict.event if verdict.event and verdict.event.has_evidence else None

    step = Step([], verdict, bool(proven.call.checks), proven.call.flags, restarts=weight is not None)
    for position, (proven_range, likely_range) in enumerate(zip(proven.results, likely.results, strict=True)):
        if proven_range is None or likely_range is None:
            step.facts.append(None)
            continue
        ordinary = (
            likely_range if is_constant else without_unfounded(likely_range, given, verdict, event, position)
        )
        if value.info.is_derivative and not event and all(each.likely.is_finite for each in given):
            ordinary = _finite_where_possible(ordinary)
        doubt, vague = confidence(
            value, given, ordinary, proven_range, own_doubt, weight is not None or related
        )
        doubt |= stretched_by(likely, event)
        if value.name == "div" and is_at_kink(value) and not related:
            doubt |= Doubt.ENDS | Doubt.SIZE  # What multiplies this quotient shrinks with its divisor.
        fact = Fact(proven_range, ordinary, doubt=doubt, vague=vague)
        if has_specials:
            fact = replace(fact, specials=_specials(value, position, ordinary, likely, scenarios, fact_of))
        step.facts.append(fact := with_faults(value, fact, given))
        step.absorbed = frozenset().union(*(each.faults for each in given)) - fact.faults - fact.damage
    return step


def _finite_where_possible(likely: Range) -> Range:
    """That a formula of torch's is not proven finite is no reason to expect inf in the code that reads it."""
    if likely.is_finite:
        return likely
    certain = ~likely.has_finite
    return likely.but(nan=likely.nan & certain, pinf=likely.pinf & certain, ninf=likely.ninf & certain)


def _specials(
    value: Value, position: int, likely: Range, run: Run, scenarios: list[Scenario], fact_of: FactOf
) -> tuple[Special, ...]:
    results = ((scenario, scenario.run.results[position]) for scenario in scenarios)
    derived = (Special(r, s.causes, s.gaps, s.extent, s.shared) for s, r in results if r is not None)
    found = all_within(derived, likely)
    if position == 0 and not value.info.is_derivative:
        found += all_within(fresh_specials(value, run, fact_of, found), likely)
    return most_useful(found) if len(found) > 1 else found
