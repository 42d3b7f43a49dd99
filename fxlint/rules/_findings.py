"""Running the rules over an analysis, and completing what they say into findings."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from fxlint.analysis.alarms.non_finite import Outlet, Proven, origins_in, outlets_of
from fxlint.analysis.ir import Alarm, CauseSet, Value
from fxlint.analysis.match import unmoved
from fxlint.analysis.priors.measured import is_seen_to_overflow
from fxlint.domain.arrays import NO, highest
from fxlint.domain.hazards import Hazard
from fxlint.finding import SEVERITY_RANK, Finding, Severity, Step
from fxlint.ops.call import Flag
from fxlint.ops.traits import Trait
from fxlint.rules import all_rules
from fxlint.rules._rule import Diagnosis
from fxlint.rules._stories import causes_of, effects_of
from fxlint.rules._triggers import condition_of
from fxlint.spelling import counted

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis
    from fxlint.capture.live.observed import Observed
    from fxlint.rules._rule import Link
    from fxlint.source.sites import Site

_HUGE = 1e12


class Flagged(NamedTuple):
    """A finding, with the parts of the analysis that it is about."""

    finding: Finding
    diagnosis: Diagnosis
    alarm: Alarm | None = None


def flagged_in(analysis: Analysis) -> list[Flagged]:
    """All findings on a path. If there are none, no result of it can be NaN or inf."""
    flagged = [*flagged_alarms(analysis), *_flagged_by_searches(analysis)]
    flagged += _unexplained(analysis, flagged)
    stretched = _stretched_by({each.alarm.value for each in flagged if each.alarm}, analysis)
    return [each for each in flagged if not (each.alarm and _only_follows(each.alarm, stretched))]


def _stretched_by(reported: set[Value], analysis: Analysis) -> set[Value]:
    """The values that are not proven small because of one that has a finding."""
    stretched: set[Value] = set()
    for value in analysis.values if reported else ():
        is_downstream = value in reported or not stretched.isdisjoint(value.inputs)
        proven = value.fact.proven
        if is_downstream and not (proven.is_finite and highest(proven.magnitude) < _HUGE):
            stretched.add(value)
    return stretched


def _only_follows(alarm: Alarm, stretched: set[Value]) -> bool:
    """Whether a note says no more than that a sum or product of such a value may be large too."""
    is_overflow = Hazard.OVERFLOW in (alarm.hazard, alarm.in_formula) and not alarm.value.dtype.is_narrow
    is_plain = is_overflow and not (alarm.has_evidence or alarm.value.has(Trait.EXPONENTIAL))
    return is_plain and not stretched.isdisjoint(alarm.value.inputs)


def explained(alarm: Alarm, analysis: Analysis) -> Flagged | None:
    """What the first rule that takes an alarm says of it."""
    for rule in sorted(all_rules().values(), key=lambda rule: -rule.precedence):
        if rule.diagnose and (diagnosis := rule.diagnose(alarm, analysis)):
            diagnosis = _completed(diagnosis, alarm, analysis)
            return Flagged(finding_of(rule.name, diagnosis), diagnosis, alarm)
    return None


def alarm_at(origin: Value, flag: Flag | None, outlet: Outlet, analysis: Analysis) -> Alarm:
    """A new alarm for the op, or the source, at which a NaN or inf starts."""
    forward = analysis.by_node.get(origin.info.forward) if origin.info.forward else None
    if origin.info.source is not None:
        alarm = Alarm(origin, Flag(Hazard.NON_FINITE_SOURCE, NO, 0))
    elif origin.info.is_derivative:  # The other rules speak of ops that someone wrote.
        alarm = Alarm(origin, Flag(Hazard.NON_FINITE, NO, 0), slope_of=forward)
        alarm.in_formula = flag.hazard if flag else None
    else:
        alarm = Alarm(origin, flag or Flag(Hazard.NON_FINITE, NO, 0))
    alarm.reaches_gradient, alarm.reaches_output = outlet.kind == "gradient", outlet.kind != "gradient"
    return alarm


def _unexplained(analysis: Analysis, flagged: list[Flagged]) -> Iterator[Flagged]:
    """A note wherever a result may turn non-finite and nothing else is reported."""
    alarms = {each.alarm for each in flagged if each.alarm}
    places = {(each.finding.file, each.finding.line, each.finding.module) for each in flagged}
    origins = origins_in(analysis, outlets_of(analysis), Proven())
    # State that is not finite on later steps got that from some op, unless it only feeds on itself.
    state = {analysis.by_node[node] for node in analysis.recording.updates}
    for origin, outlet in sorted(origins.items(), key=lambda item: item[0] in state):
        site = origin.info.site
        place = (site.location.file, site.location.line, site.module) if site.location else None
        source = origin.info.source
        is_unchecked = source.kind == "unknown" if source else origin.model is None
        if is_unchecked or origin.alarm in alarms or place in places or (origin in state and alarms):
            continue
        flag = next((each for each in origin.flags if each.hazard.gives_non_finite), None)
        if (masked := _extreme_of_masked_row(origin, outlet, analysis)) is not None:
            yield masked
            continue
        found = explained(alarm_at(origin, flag, outlet, analysis), analysis) or explained(
            alarm_at(origin, None, outlet, analysis), analysis
        )
        assert found is not None
        assert found.alarm is not None
        alarms.add(found.alarm)
        places.update([place] if place else [])
        yield found._replace(finding=replace(found.finding, severity="note"))


def _extreme_of_masked_row(origin: Value, outlet: Outlet, analysis: Analysis) -> Flagged | None:
    """For a maximum that is a mask's -inf for a reason, where the same reason spoils a result."""
    if not (origin.has(Trait.MAXIMUM, Trait.MINIMUM) and origin.has(Trait.REDUCTION)) or origin.fact.taint:
        return None
    alarm = alarm_at(origin, Flag(Hazard.INFINITE_TERM, NO, 0), outlet, analysis)
    spoilt = [each.causes for each in outlet.value.fact.specials if not math.isfinite(each.value)]
    alarm.cause_sets = [
        CauseSet(each.causes, each.extent)
        for each in origin.fact.specials
        if math.isinf(each.value) and any(each.causes <= causes for causes in spoilt)
    ]
    return explained(alarm, analysis) if alarm.cause_sets else None


def flagged_alarms(analysis: Analysis) -> Iterator[Flagged]:
    bad_indices: set[Value] = set()
    for alarm in sorted(analysis.alarms, key=lambda each: (each.slope_of or each.value).index):
        is_felt = alarm.reaches_output or alarm.reaches_gradient or alarm.raises_at
        if alarm.has_evidence and not (is_felt or is_seen_to_overflow(alarm.value, analysis.context)):
            continue  # Both passes discard the bad value.
        if alarm.hazard is Hazard.BAD_INDEX and alarm.has_cause and alarm.operand:
            if unmoved(alarm.operand) in bad_indices:
                continue  # Its first use raises, and one repair serves them all.
            bad_indices.add(unmoved(alarm.operand))
        if found := explained(alarm, analysis):
            yield found


def _flagged_by_searches(analysis: Analysis) -> Iterator[Flagged]:
    for rule in all_rules().values():
        for diagnosis in rule.search(analysis) if rule.search else ():
            if diagnosis.condition is None and diagnosis.severity != "note":
                diagnosis = replace(diagnosis, condition=rule.condition)
            yield Flagged(finding_of(rule.name, diagnosis), diagnosis)


def observed_findings(observed: Observed, others: Sequence[Finding]) -> list[Finding]:
    """What was measured, and then the others. One with no message adds its notes to those on its line."""
    findings = list(others)
    for rule in all_rules().values():
        for diagnosis in rule.observe(observed) if rule.observe else ():
            new = finding_of(rule.name, diagnosis)
            key = (new.rule, new.file, new.line)
            if diagnosis.message:
                findings.insert(0, new)
            else:
                findings = [
                    replace(each, notes=(*each.notes, *new.notes))
                    if (each.rule, each.file, each.line) == key
                    else each
                    for each in findings
                ]
    return findings


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each rule and line, in source order, and no note on a line that has a warning."""
    best: dict[object, Finding] = {}
    for finding in findings:
        key = (finding.rule, finding.file, finding.line)
        if key not in best or SEVERITY_RANK[finding.severity] > SEVERITY_RANK[best[key].severity]:
            best[key] = finding
    flagged = {(each.file, each.line) for each in best.values() if each.severity != "note"}
    kept = (
        each for each in best.values() if each.severity != "note" or (each.file, each.line) not in flagged
    )
    return sorted(kept, key=lambda each: (each.file or "", each.line or 0, each.column or 0, each.rule))


def _completed(diagnosis: Diagnosis, alarm: Alarm, analysis: Analysis) -> Diagnosis:
    in_gradient_only = alarm.reaches_gradient and not (alarm.reaches_output or alarm.raises_at)
    notes = diagnosis.notes
    if 0 < analysis.recording.forced <= len(analysis.recording.branches):
        turn = analysis.recording.branches[analysis.recording.forced - 1]
        line = f" on line {turn.site.location.line}" if turn.site.location else ""
        notes += (f"the example does not come this way; it takes the test{line} to be {turn.outcome}",)
    if earlier := len(analysis.recording.step.history):
        notes += (f"this happens on a later call, with the state that {counted(earlier, 'call')} can leave",)
    if in_gradient_only and alarm.needs_optional_gradient:
        notes += ("this matters only if an input needs gradient, as it does inside a larger model",)
        diagnosis = replace(diagnosis, severity="note")
    severity = diagnosis.severity or _severity(alarm, analysis)
    if alarm.needs is not None and alarm.needs.info.source:
        notes += (f"this needs `{alarm.needs.info.source.name}` > 0, which is up to the caller",)
    return replace(
        diagnosis,
        at=diagnosis.at or alarm.value,
        severity=severity,
        condition=diagnosis.condition
        or (condition_of(alarm, analysis) if alarm.has_cause or severity != "note" else None),
        phase=diagnosis.phase or ("backward" if in_gradient_only else alarm.value.info.phase),
        causes=diagnosis.causes or tuple(causes_of(alarm, analysis)),
        effects=diagnosis.effects or tuple(effects_of(alarm)),
        notes=notes,
    )


def _severity(alarm: Alarm, analysis: Analysis) -> Severity:
    if not alarm.has_cause or alarm.on_unlikely_path:
        return "note"
    if alarm.is_certain and analysis.recording.forced and analysis.live_escapes:
        return "note"  # What left for Python has the example's value, and the example does not come this way.
    fails = alarm.always_shows or alarm.raises_at is alarm.value
    return "error" if alarm.is_certain and fails and analysis.is_only_path else "warning"


def _site_of(place: Value | Site) -> Site:
    return place.info.site if isinstance(place, Value) else place


def finding_of(rule: str, diagnosis: Diagnosis) -> Finding:
    assert diagnosis.at is not None
    site = _site_of(diagnosis.at)

    def steps(role: Literal["cause", "effect"], links: Iterable[Link]) -> list[Step]:
        return [Step(role, text, _site_of(place).location) for place, text in links]

    return Finding(
        rule=rule,
        severity=diagnosis.severity or "warning",
        message=diagnosis.message,
        help=diagnosis.help,
        location=site.location,
        phase=diagnosis.phase or "forward",
        stack=site.stack[1:],
        steps=tuple(dict.fromkeys([*steps("cause", diagnosis.causes), *steps("effect", diagnosis.effects)])),
        notes=diagnosis.notes,
        module=site.module,
        dtype=diagnosis.at.dtype.name if isinstance(diagnosis.at, Value) else None,
        trigger=diagnosis.condition.trigger if diagnosis.condition else None,
        condition=diagnosis.condition.text if diagnosis.condition else None,
    )
