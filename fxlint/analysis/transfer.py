"""One step of the interpreter: from the facts on an op's arguments to the facts on its results."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fxlint.analysis import relations
from fxlint.analysis.causes import fresh_specials
from fxlint.analysis.constants import folded
from fxlint.analysis.context import Context, Run
from fxlint.analysis.evidence import Verdict, weigh
from fxlint.analysis.relations import COMPARISONS, Ceiling
from fxlint.analysis.scenarios import Scenario, all_within, scenarios_of, unreached_slots
from fxlint.analysis.values import Doubt, Event, Fact, FactOf, Value, number_in
from fxlint.domain.arrays import NO, anywhere, clip, highest
from fxlint.domain.dtypes import FLOAT16
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, aligned, intersection
from fxlint.domain.specials import Special, most_useful
from fxlint.ops.table import Family

SINGULAR_SLOPES = {
    "sqrt", "pow", "acos", "asin", "acosh", "logsumexp", "logaddexp", "logaddexp2", "logcumsumexp", "hypot",
    "xlogy", "special_xlog1py", "special_entr", "atan2",
}  # fmt: skip
"""The ops whose slope can be infinite or NaN where their value is not."""

_STRETCHING = {
    Hazard.ZERO_DIVISOR,
    Hazard.OVERFLOW,
    Hazard.WRAP,
    Hazard.BAD_CAST,
    Hazard.STALL,
    Hazard.UNINITIALIZED,
}
_BOUNDED = {"sin", "cos", "remainder", "argmax", "argmin", "_softmax", "_safe_softmax"}
_SMALL_ENOUGH_TO_BE_MEANT = 2.0**62


@dataclass
class Step:
    facts: list[Fact | None]
    verdict: Verdict
    is_risky: bool
    """Whether the model looked for any hazard."""
    is_proven_safe: bool
    restarts: bool
    absorbed: frozenset[Event] = frozenset()


def transfer(value: Value, fact_of: FactOf, context: Context, forward: Value | None = None) -> Step:
    """Evaluate an op. `forward` is the op being differentiated, if this is part of torch's derivative of it."""
    given = [fact_of(each) for each in value.inputs]
    weight = _weight_of(value)
    proven, likely, related = _ranges(value, fact_of, context, given, weight)
    # Knowing the diagonal of `x[:, None] - x[None]` says nothing about the rest.
    is_explained = related and not (value.name == "sub" and relations.coincidence(value) is not None)
    own_doubt = Doubt.NONE if is_explained else relations.doubt_from(value, lambda each: fact_of(each).likely)

    is_judged = not value.info.is_derivative or _can_be_singular(forward)
    is_constant = likely is proven
    scenarios = scenarios_of(value, fact_of, context) if is_judged and not is_constant else []
    verdict = Verdict()
    if (proven.call.flags or likely.call.flags) and (is_judged or value.is_cast):
        verdict = weigh(value, proven, likely, scenarios, own_doubt, fact_of, context, forward)
    event = verdict.event if verdict.event and verdict.event.has_evidence else None

    step = Step([], verdict, bool(proven.call.checks), not proven.call.flags, restarts=weight is not None)
    for position, (proven_range, likely_range) in enumerate(zip(proven.results, likely.results, strict=True)):
        if proven_range is None or likely_range is None:
            step.facts.append(None)
            continue
        ordinary = (
            likely_range if is_constant else _without_unfounded(likely_range, given, verdict, event, position)
        )
        doubt, vague = _confidence(
            value, given, ordinary, proven_range, own_doubt, weight is not None or related
        )
        if _is_blown_up(likely, event):
            doubt = Doubt.SIZE
        fact = Fact(proven_range, ordinary, doubt=doubt, vague=vague)
        if is_judged and not is_constant:
            fact = replace(fact, specials=_specials(value, position, ordinary, likely, scenarios, fact_of))
        step.facts.append(_with_faults(value, fact, given, step))
    return step


def _can_be_singular(forward: Value | None) -> bool:
    if forward is None:
        return False
    if forward.event is not None:
        return True
    exponent = number_in(forward.args[1]) if forward.name == "pow" else None
    return forward.name in SINGULAR_SLOPES and not (exponent is not None and exponent >= 1)


def _weight_of(value: Value) -> Value | None:
    """The weights, if the op is a learned layer."""
    factors = [value.argument(position) for position in value.model.factors] if value.model else []
    weights = [each for each in factors if isinstance(each, Value) and each.is_weight]
    if not weights or value.is_weight or not value.dtype.is_float:
        return None
    # Weights with a bound of their own, such as normalised prototypes, give a bounded result.
    weight = weights[0]
    is_free = highest(weight.fact.proven.magnitude) >= FLOAT16.max
    return weight if is_free or weight.fact.proven is weight.fact.likely else None


def _ranges(
    value: Value, fact_of: FactOf, context: Context, given: list[Fact], weight: Value | None
) -> tuple[Run, Run, bool]:
    """The proven and the likely run, and whether a relation bounds the result."""

    def proven_of(each: Value) -> Range:
        return fact_of(each).proven

    def likely_of(each: Value) -> Range:
        return fact_of(each).likely

    is_random = value.model is None or value.model.family is Family.RANDOM
    if not is_random and all(each.is_constant for each in given) and not context.sizes_in(value):
        run = context.run(value, proven_of, proving=True)
        _note_routes(value, run)
        run = folded(value, run)
        if all(result is None or result.is_constant for result in run.results):
            return run, run, False

    if not value.routes and not (value.is_pointwise or value.is_movement):
        _note_routes(value, context.run(value, likely_of))  # Relations need to know the axes.
    scale = context.options.scale
    related = not value.info.is_derivative
    ceiling = relations.ceiling_of(value, likely_of, context.learned, proving=False) if related else None
    likely = _bounded(context.run(value, likely_of, ceiling=(-scale, scale) if weight else ceiling), ceiling)
    _note_routes(value, likely)
    overflows = any(flag.hazard is Hazard.OVERFLOW for flag in likely.call.flags)
    # A relation reads other elements of the operands too, of which a mask on this one says nothing.
    proven_ceiling = ceiling and relations.ceiling_of(
        value, lambda each: each.fact.proven, context.learned, proving=True
    )
    may_overflow = overflows or not context.options.assume_no_overflow
    proven = context.run(value, proven_of, proving=True, may_overflow=may_overflow, ceiling=proven_ceiling)
    proven = _bounded(proven, proven_ceiling)
    is_difference = value.name == "sub" and len(value.args) == 2 and not value.kwargs
    if is_difference and (difference := context.learned.differences.get((value.args[0], value.args[1]))):
        for run in (proven, likely):
            run.results[0] = run.results[0] and intersection(run.results[0], difference)
    if weight is not None:
        is_trained = weight.fact.proven is not weight.fact.likely
        likely.results[:] = [
            _restarted(*pair, scale, is_trained) for pair in zip(likely.results, proven.results, strict=True)
        ]
    return proven, likely, ceiling is not None


def _note_routes(value: Value, run: Run) -> None:
    if not value.routes:
        value.routes.update(
            {each: route for each in value.inputs if (route := run.route_of(each)) is not None}
        )


def _bounded(run: Run, ceiling: Ceiling | None) -> Run:
    """Apply a relation to the models that never round, and so never look at their ceiling."""
    result = run.results[0]
    if ceiling is None or result is None or not (result.dtype.is_float or not run.call.flags):
        return run
    dtype = result.dtype
    lo, hi = (np.clip(end, float(dtype.min), float(dtype.max)) for end in ceiling)
    lo, hi = (dtype.round(lo), dtype.round(hi)) if dtype.is_float else (np.floor(lo), np.ceil(hi))
    run.results[0] = intersection(result, Range(dtype, lo, hi, nan=True, pinf=True, ninf=True))
    return run


def _restarted(likely: Range | None, proven: Range | None, scale: float, is_trained: bool) -> Range | None:
    """Intervals explode through a deep net, so the output of each learned layer starts afresh."""
    if likely is None or proven is None or not likely.dtype.is_float:
        return likely
    lo, hi = (
        (-scale, scale) if is_trained else (clip(likely.min, -scale, scale), clip(likely.max, -scale, scale))
    )
    lo, hi = (clip(end, proven.min, proven.max) for end in (lo, hi))
    return likely.merged().but(lo=lo, hi=hi, whole=False, nonzero=False)


def _without_unfounded(
    likely: Range, given: list[Fact], verdict: Verdict, event: Event | None, position: int
) -> Range:
    """A likely range keeps a new NaN or inf only where there is evidence for it."""
    if likely.is_finite or any(each.faults for each in given):
        return likely
    if event is not None and (not verdict.outcomes or event.by_range or event.cancellation or position):
        return likely
    nan = np.bool_(any(anywhere(each.likely.nan) for each in given))
    inf = np.bool_(not given or any(anywhere(each.likely.inf) for each in given) or not verdict.event)
    pinf = ninf = inf
    for outcome in verdict.outcomes if event else ():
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


def _is_blown_up(likely: Run, event: Event | None) -> bool:
    """Whether the range was stretched by a hazard, so that passing further limits would say nothing new."""
    hazards = {flag.hazard for flag in likely.call.flags}
    return bool(hazards & _STRETCHING) or (
        event is not None and event.hazard in (Hazard.POLE, Hazard.INEXACT)
    )


def _confidence(
    value: Value, given: list[Fact], likely: Range, proven: Range, own: Doubt, is_anchored: bool
) -> tuple[Doubt, bool]:
    sources = given[:1] if value.is_movement else given
    doubt, vague = max([own, *(each.doubt for each in sources)]), any(each.vague for each in sources)
    if value.name in ("where", "masked_fill", "constant_pad_nd") and _has_sentinel(value):
        doubt = max(doubt, Doubt.EDGES)
    if not (doubt or vague):
        return doubt, vague
    if (
        likely.dtype.kind == "bool"
        or (is_anchored and value.name not in ("sub", "sum"))
        or _levels_off(value, proven)
    ):
        return Doubt.NONE, False
    return doubt, vague


def _levels_off(value: Value, proven: Range) -> bool:
    """Whether the op sets both ends of its range itself, whatever it is given."""
    saturates = value.model is not None and value.model.saturates and value.is_pointwise
    if value.name not in _BOUNDED and not (saturates and value.name not in ("where", "masked_fill")):
        return False
    dtype = proven.dtype
    return bool(
        highest(proven.magnitude) < min(dtype.max, _SMALL_ENOUGH_TO_BE_MEANT if dtype.is_float else dtype.max)
    )


def _has_sentinel(value: Value) -> bool:
    """Whether a marker such as -100 joins ordinary integers, leaving a stretch between that never occurs."""
    if value.dtype.kind != "int":
        return False
    parts = value.args[1:3] if value.name == "where" else (value.args[0], value.argument(2, "value", 0))
    markers = [marker for part in parts if (marker := number_in(part)) is not None]
    others = [part.fact.likely for part in parts if isinstance(part, Value) and number_in(part) is None]
    return any(marker < other.min - 1 or marker > other.max + 1 for marker in markers for other in others)


def _specials(
    value: Value, position: int, likely: Range, run: Run, scenarios: list[Scenario], fact_of: FactOf
) -> tuple[Special, ...]:
    results = ((scenario, scenario.run.results[position]) for scenario in scenarios)
    found = all_within((Special(r, s.causes, s.gaps, s.extent) for s, r in results if r is not None), likely)
    if position == 0 and not value.info.is_derivative:
        found += all_within(fresh_specials(value, run, fact_of, found), likely)
    return most_useful(found) if len(found) > 1 else found


def _with_faults(value: Value, fact: Fact, given: list[Fact], step: Step) -> Fact:
    """Pass on the faults of the arguments, except those that the op is there to remove."""
    if not any(each.faults or each.damage for each in given):
        return fact
    faults = frozenset().union(*(each.faults for each in given))
    damage = frozenset().union(*(each.damage for each in given))
    if value.is_movement and (subject := unreached_slots(value)):
        read = frozenset(fault for fault in faults if not _only_in_slots(fault, subject))
        if faults and not read:
            fact = replace(fact, likely=without_faults(fact))
        faults = read
    if fact.likely.is_finite:
        saturates = (value.model is not None and value.model.saturates) or value.name in COMPARISONS
        # 1 / inf is the right limit, unless the inf stands for a number that float32 would hold.
        damage |= {
            fault for fault in faults
            if not saturates and (not fact.likely.dtype.is_float or (fault.value.dtype.is_narrow and fault.hazard is Hazard.OVERFLOW))
        }  # fmt: skip
        faults = frozenset()
    if value.name in ("bitwise_xor", "bitwise_and", "__xor__", "__and__"):
        damage = frozenset(
            each for each in damage if each.hazard is not Hazard.WRAP
        )  # A hash wraps on purpose.
    step.absorbed = frozenset().union(*(each.faults for each in given)) - faults - damage
    return replace(fact, faults=faults, damage=damage)


def _only_in_slots(fault: Event, subject: object) -> bool:
    return (
        not fault.by_range
        and bool(fault.witnesses)
        and all(any(cause.subject == subject for cause in witness.causes) for witness in fault.witnesses)
    )


def without_faults(fact: Fact) -> Range:
    """The likely range once its faults are known to be gone. An inf that has another cause stays."""
    likely = fact.likely
    meant = [special.value for special in fact.specials]
    empty = ~likely.has_finite
    pinf, ninf = likely.pinf & (empty | (np.inf in meant)), likely.ninf & (empty | (-np.inf in meant))
    return likely.but(nan=likely.nan & empty, pinf=pinf, ninf=ninf)


def tainted(fact: Fact, event: Event) -> Fact:
    """A fact that holds the result of an event."""
    if fact.likely.is_finite:
        return replace(fact, damage=fact.damage | {event})
    return replace(fact, faults=fact.faults | {event})
