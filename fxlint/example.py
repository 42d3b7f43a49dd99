"""The user's own batch as evidence: what goes wrong on it is an error, at the op where that starts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fxlint.analysis.alarms.observed import Failure, failures_in
from fxlint.analysis.engine.fixpoint import analyse
from fxlint.analysis.engine.paths import Exploration
from fxlint.analysis.ir import Alarm
from fxlint.analysis.result import Analysis
from fxlint.capture.core.graph import Recording, info_of
from fxlint.capture.core.observations import Observations
from fxlint.capture.core.program import Program, is_weightless
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.domain.hazards import Hazard
from fxlint.finding import Finding, Step
from fxlint.ops.table import has_model
from fxlint.rules import backward_error
from fxlint.rules._findings import alarm_at, explained, finding_of
from fxlint.rules._words import result_name
from fxlint.sandbox.weightless.costs import THOROUGH, Limits
from fxlint.witness.search import really_running
from fxlint.witness.trial import Runner

_BY_DEFAULT = replace(THOROUGH, total_bytes=1 << 31, total_work=1 << 38)
_TO_CONFIRM = replace(THOROUGH, total_bytes=1 << 33, total_work=1 << 44)


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)


def evidence_from_example(program: Program, found: Exploration, options: Options) -> Evidence:
    path, evidence = found.paths[0], Evidence()
    recording = path.recording
    if program.is_made_up or recording.is_cut_off:
        return evidence
    can_run = not is_weightless(program) and _fits(recording, _TO_CONFIRM if options.confirm else _BY_DEFAULT)
    evidence.findings += _failed_backward(program, path, options, can_run)
    if can_run:
        evidence.findings += _non_finite(program, recording, options)
    elif not is_weightless(program):
        hint = "" if options.confirm else " without `confirm`"
        evidence.assumptions.append(f"the example gives finite results, as it is too large to run{hint}")
    return evidence


def runs_unrecorded(program: Program, options: Options) -> bool:
    """Whether the forward pass works with nothing watching."""
    if is_weightless(program):
        return False
    with really_running():
        return Runner(program, options, ()).run({}, by=()).error is None


def _fits(recording: Recording, limits: Limits) -> bool:
    return recording.is_real or recording.cost is None or recording.cost.would_fit(limits)


def _failed_backward(program: Program, path: Analysis, options: Options, can_run: bool) -> Iterator[Finding]:
    error = path.recording.backward_error
    sources = (info_of(node).source for node in path.recording.graph.find_nodes(op="placeholder"))
    if error is None or any(source.gradient_is_assumed for source in sources if source):
        return
    if can_run:
        with really_running():
            is_real = (
                Runner(program, options, [replace(path.recording, backward_error=None)]).run({}).error
                is not None
            )
    else:
        is_real = not error.may_be_ours
    if is_real:
        finding = finding_of(backward_error.RULE.name, backward_error.diagnosis_of(error, path))
        yield _on_the_example(finding, f"the backward pass raises {error.kind}")


def _non_finite(program: Program, recording: Recording, options: Options) -> Iterator[Finding]:
    tracer = Tracer(program, options, has_model)
    if not (recording if recording.is_real else tracer.record_in_full()).has_non_finite_result:
        return
    observations = Observations()
    analysis = analyse(tracer.record_in_full(observations), options)
    failures = failures_in(analysis, observations.tensors)
    # Only those that do the harm are named.
    spoilt = {
        *analysis.spoilt_sources,
        *(each.origin for each in failures if each.origin.is_meant_non_finite),
    }
    analysis.spoilt_sources = [each.origin for each in failures if each.origin in spoilt]
    for failure in failures:
        finding = next(
            filter(None, (explained(each, analysis) for each in _alarms(failure, analysis)))
        ).finding
        if failure.origin.info.source and failure.contents is not None:
            finding = replace(finding, notes=(_census(failure), *finding.notes))
        for value, held in failure.expected.items():
            story = Step("cause", f"{result_name(value, 'an input')} holds {held} in the example", None)
            finding = replace(finding, steps=(story, *finding.steps))
        yield _on_the_example(finding, f"{failure.outlet} holds {failure.held}")


def _alarms(failure: Failure, analysis: Analysis) -> Iterator[Alarm]:
    """Ways to tell of a failure, the best first. The analysis may know its cause, or a guard that failed."""
    value, hazards = failure.origin, {flag.hazard for flag in failure.flags}
    forward = (
        analysis.by_node.get(value.info.forward) if value.info.is_derivative and value.info.forward else None
    )
    known = [each.alarm for each in (value, forward) if each and each.alarm and not each.info.source]
    known = [
        each for each in known if each.has_evidence and (each.hazard in hazards or value is not each.value)
    ]
    # An input whose NaN the program expects has rules of its own for the ways in which that gets out.
    known += [
        each for each in value.fact.taint if each.hazard is Hazard.NAN_INPUT and each.value is not value
    ]
    if value.info.is_derivative and value.alarm and value.alarm.slope_of and value.alarm.hazard in hazards:
        known.append(value.alarm)
    fresh = [alarm_at(value, flag, failure.outlet, analysis) for flag in (*failure.flags[:1], None)]
    for alarm in (*known, *fresh):
        alarm.is_observed = True
        yield alarm


def _census(failure: Failure) -> str:
    source, tensor = failure.origin.info.source, failure.contents
    assert source is not None
    assert tensor is not None
    places = (~tensor.isfinite()).nonzero()
    first = f"{source.name}[{', '.join(map(str, places[0].tolist()))}]" if tensor.dim() else source.name
    others = f", and so are {len(places) - 1:,} more of its {tensor.numel():,} elements" * (len(places) > 1)
    return f"`{first}` is not finite{others}"


def _on_the_example(finding: Finding, symptom: str) -> Finding:
    failure = f"fails on the example input: {symptom}"
    return replace(finding, severity="error", confirmed=True, failure=failure, trigger="example")
