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
from fxlint.analysis.scenarios import Scenario, all_within, scenarios_of
from fxlint.analysis.values import Event, Fact, FactOf, Value, number_in
from fxlint.domain.ranges import Range
from fxlint.domain.specials import Special, most_useful
from fxlint.ops.call import Flag

SINGULAR_SLOPES = {
    "sqrt", "pow", "acos", "asin", "acosh", "logsumexp", "logaddexp", "logaddexp2", "logcumsumexp", "hypot",
    "xlogy", "special_xlog1py", "special_entr", "atan2",
}  # fmt: skip
"""The ops whose slope can be infinite or NaN where their value is not."""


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

    is_judged = not value.info.is_derivative or _can_be_singular(forward)
    is_constant = likely is proven
    scenarios = scenarios_of(value, fact_of, context) if is_judged and not is_constant else []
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
        doubt, vague = confidence(
            value, given, ordinary, proven_range, own_doubt, weight is not None or related
        )
        doubt |= stretched_by(likely, event)
        fact = Fact(proven_range, ordinary, doubt=doubt, vague=vague)
        if is_judged and not is_constant:
            fact = replace(fact, specials=_specials(value, position, ordinary, likely, scenarios, fact_of))
        step.facts.append(fact := with_faults(value, fact, given))
        step.absorbed = frozenset().union(*(each.faults for each in given)) - fact.faults - fact.damage
    return step


def _can_be_singular(forward: Value | None) -> bool:
    if forward is None:
        return False
    if forward.event is not None:
        return True
    exponent = number_in(forward.args[1]) if forward.name == "pow" else None
    return forward.name in SINGULAR_SLOPES and not (exponent is not None and exponent >= 1)


def _specials(
    value: Value, position: int, likely: Range, run: Run, scenarios: list[Scenario], fact_of: FactOf
) -> tuple[Special, ...]:
    results = ((scenario, scenario.run.results[position]) for scenario in scenarios)
    derived = (Special(r, s.causes, s.gaps, s.extent, s.shared) for s, r in results if r is not None)
    found = all_within(derived, likely)
    if position == 0 and not value.info.is_derivative:
        found += all_within(fresh_specials(value, run, fact_of, found), likely)
    return most_useful(found) if len(found) > 1 else found
