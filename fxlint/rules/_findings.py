"""Running the rules over an analysis, and completing what they say into findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from fxlint.analysis.values import Event, Value, unmoved
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.finding import SEVERITY_RANK, Finding, Severity, Step
from fxlint.rules import all_rules
from fxlint.rules._rule import Diagnosis
from fxlint.rules._words import likely_span, op_name

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis
    from fxlint.capture.sites import Site
    from fxlint.rules._rule import Link

_MAX_TRAIL = 24


def findings_from_events(analysis: Analysis) -> Iterator[Finding]:
    rules = sorted(all_rules().values(), key=lambda rule: -rule.precedence)
    for event in sorted(analysis.events, key=lambda each: (each.slope_of or each.value).index):
        if event.has_evidence and not (event.reaches_output or event.reaches_gradient or event.raises_at):
            continue  # Both passes discard the bad value.
        for rule in rules:
            if rule.diagnose and (diagnosis := rule.diagnose(event, analysis)):
                yield _finding(rule.name, _completed(diagnosis, event, analysis))
                break


def findings_from_searches(analysis: Analysis) -> Iterator[Finding]:
    for rule in all_rules().values():
        yield from (
            _finding(rule.name, diagnosis) for diagnosis in (rule.search(analysis) if rule.search else ())
        )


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
        effects=diagnosis.effects or tuple(_effects(event)),
        notes=notes,
    )


def _severity(event: Event, analysis: Analysis) -> Severity:
    if not event.has_cause or event.on_unlikely_path:
        return "note"
    is_only_path = all(each.is_check or each.node in analysis.decided for each in analysis.recording.branches)
    fails = event.always_shows or event.raises_at is event.value
    return "error" if event.is_certain and fails and is_only_path else "warning"


def causes_of(event: Event, analysis: Analysis) -> Iterator[Link]:
    """Where the bad value comes from."""
    if event.witnesses and not (event.is_certain or (event.by_range and event.hazard.is_a_limit)):
        # A cause inside the program says more than "the input can be 0".
        def telling(causes: Iterable[object]) -> tuple[int, int]:
            origins = [analysis.values[cause.origin] for cause in causes]  # type: ignore[attr-defined]
            return len(origins), sum(each.info.source is not None for each in origins)

        causes = min((witness.causes for witness in event.witnesses), key=telling)
        for cause in sorted(causes, key=lambda each: (each.origin, each.text)):
            yield analysis.values[cause.origin], cause.text
    elif event.by_range and event.hazard.is_a_limit:
        operands = event.value.inputs if event.hazard in (Hazard.OVERFLOW, Hazard.WRAP) else [event.operand]
        origins = dict.fromkeys(
            _origin_of_range(each) for each in operands if each and not each.fact.is_constant
        )
        yield from ((origin, _range_story(origin)) for origin in list(origins)[:2])


def _origin_of_range(value: Value) -> Value:
    """The nearest op or source that sets how large a value gets."""
    for _ in range(_MAX_TRAIL):
        value = unmoved(value)
        varying = [each for each in value.inputs if not each.fact.is_constant and each.dtype.kind != "bool"]
        if not (
            varying and (value.is_pointwise or value.name in ("cat", "stack", "sum", "max", "amax", "mean"))
        ):
            break
        if value.name.startswith("clamp") and len(value.args) > 2 and None not in value.args:
            break
        value = max(varying, key=lambda each: max(-each.fact.likely.min, each.fact.likely.max))
    return value


def _range_story(value: Value) -> str:
    span = likely_span(value)
    if source := value.info.source:
        if value.fact.vague:
            return f"nothing bounds `{source.name}`, so it is taken to span {span}"
        return f"`{source.name}` is taken to span {span}"
    if value.model and value.model.factors and any(each.is_weight for each in value.inputs):
        return f"a learned layer's output can grow to {span} in training"
    return f"this {op_name(value)} spans {span}"


def _effects(event: Event) -> Iterator[Link]:
    told: set[Hazard] = set()
    for value, hazard in event.consequences:
        if hazard is Hazard.INVALID and (
            anywhere(event.value.fact.likely.nan) or not anywhere(event.value.fact.likely.inf)
        ):
            continue  # There is no inf of its own to turn into NaN.
        if hazard not in told and (text := _effect(value, hazard, told)) and value.info.phase == "forward":
            told.add(hazard)
            yield value, text


def _effect(value: Value, hazard: Hazard, told: set[Hazard]) -> str | None:
    if hazard is Hazard.BAD_CAST:
        result = value.dtype.min if value.dtype.name in ("int64", "int32") else "an arbitrary number"
        return f"the cast to {value.dtype} turns it into {result}"
    if hazard is Hazard.BAD_INDEX:
        return (
            "indexing with that fails" if Hazard.BAD_CAST in told else "this index can then be out of range"
        )
    if hazard is Hazard.ALL_MASKED:
        return "a softmax over a row of -inf is NaN"
    if hazard is Hazard.INVALID and not told:
        return f"this {op_name(value)} turns the inf into NaN"
    return None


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
