"""Running the rules over an analysis, and completing what they say into findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from fxlint.analysis.values import Event, Value, unmoved
from fxlint.domain.hazards import Hazard
from fxlint.finding import SEVERITY_RANK, Finding, Severity, Step
from fxlint.rules import all_rules
from fxlint.rules._rule import Diagnosis
from fxlint.rules._stories import causes_of, effects_of

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis
    from fxlint.capture.sites import Site
    from fxlint.rules._rule import Link


class Flagged(NamedTuple):
    """A finding, with the parts of the analysis that it is about."""

    finding: Finding
    diagnosis: Diagnosis
    event: Event | None = None


def findings_from_events(analysis: Analysis) -> Iterator[Finding]:
    return (each.finding for each in _flagged_events(analysis))


def findings_from_searches(analysis: Analysis) -> Iterator[Finding]:
    return (each.finding for each in _flagged_by_searches(analysis))


def flagged_in(analysis: Analysis) -> list[Flagged]:
    return [*_flagged_events(analysis), *_flagged_by_searches(analysis)]


def _flagged_events(analysis: Analysis) -> Iterator[Flagged]:
    rules = sorted(all_rules().values(), key=lambda rule: -rule.precedence)
    bad_indices: set[Value] = set()
    for event in sorted(analysis.events, key=lambda each: (each.slope_of or each.value).index):
        if event.has_evidence and not (event.reaches_output or event.reaches_gradient or event.raises_at):
            continue  # Both passes discard the bad value.
        if event.hazard is Hazard.BAD_INDEX and event.has_cause and event.operand:
            if unmoved(event.operand) in bad_indices:
                continue  # Its first use raises, and one repair serves them all.
            bad_indices.add(unmoved(event.operand))
        for rule in rules:
            if rule.diagnose and (diagnosis := rule.diagnose(event, analysis)):
                diagnosis = _completed(diagnosis, event, analysis)
                yield Flagged(_finding(rule.name, diagnosis), diagnosis, event)
                break


def _flagged_by_searches(analysis: Analysis) -> Iterator[Flagged]:
    for rule in all_rules().values():
        for diagnosis in rule.search(analysis) if rule.search else ():
            yield Flagged(_finding(rule.name, diagnosis), diagnosis)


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


def _completed(diagnosis: Diagnosis, event: Event, analysis: Analysis) -> Diagnosis:
    in_gradient_only = event.reaches_gradient and not (event.reaches_output or event.raises_at)
    notes = diagnosis.notes
    if 0 < analysis.recording.forced <= len(analysis.recording.branches):
        turn = analysis.recording.branches[analysis.recording.forced - 1]
        line = f" on line {turn.site.location.line}" if turn.site.location else ""
        notes += (f"the example does not come this way; it takes the test{line} to be {turn.outcome}",)
    return replace(
        diagnosis,
        at=diagnosis.at or event.value,
        severity=diagnosis.severity or _severity(event, analysis),
        phase=diagnosis.phase or ("backward" if in_gradient_only else event.value.info.phase),
        causes=diagnosis.causes or tuple(causes_of(event, analysis)),
        effects=diagnosis.effects or tuple(effects_of(event)),
        notes=notes,
    )


def _severity(event: Event, analysis: Analysis) -> Severity:
    if not event.has_cause or event.on_unlikely_path:
        return "note"
    is_only_path = all(each.is_check or each.node in analysis.decided for each in analysis.recording.branches)
    fails = event.always_shows or event.raises_at is event.value
    return "error" if event.is_certain and fails and is_only_path else "warning"


def _site_of(place: Value | Site) -> Site:
    return place.info.site if isinstance(place, Value) else place


def _finding(rule: str, diagnosis: Diagnosis) -> Finding:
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
    )
