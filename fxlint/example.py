"""The user's own batch as evidence: what goes wrong on it is an error, at the op where that starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch

from fxlint.analysis.alarms.observed import Failure, failures_in
from fxlint.analysis.engine.fixpoint import analyse
from fxlint.analysis.engine.paths import Exploration
from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.result import Analysis
from fxlint.capture.core.graph import NodeInfo, Recording, info_of
from fxlint.capture.core.observations import Observations, has_non_finite
from fxlint.capture.core.program import Program, is_weightless
from fxlint.capture.eager.peaks import Peaks
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.domain.hazards import Hazard
from fxlint.finding import Finding, Step
from fxlint.ops.table import has_model
from fxlint.repairs.choosing import with_advice
from fxlint.rules import backward_error, non_finite_input
from fxlint.rules._findings import alarm_at, explained, finding_of
from fxlint.rules._words import result_name
from fxlint.sandbox.structure import found_in, modules_of
from fxlint.sandbox.weightless.costs import THOROUGH, Limits
from fxlint.source.sites import Site, Spot, raised_at
from fxlint.witness.search import really_running
from fxlint.witness.trial import Runner

_BY_DEFAULT = replace(THOROUGH, total_bytes=1 << 31, total_work=1 << 38)
_TO_MEASURE = replace(THOROUGH, total_bytes=1 << 28, total_work=1 << 33)
_MOST_READ = 16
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


def sizes_on_example(
    program: Program, recording: Recording, options: Options
) -> Callable[[Value], float | None]:
    """Gives the largest magnitude of a value. The example is run for that when first asked."""

    @cache
    def sizes() -> dict[object, float]:
        found: dict[object, float] = {}
        if not (is_weightless(program) or recording.is_cut_off) and _fits(recording, _TO_MEASURE):
            Tracer(program, options, has_model).record_in_full(observations := Observations())
            for node, tensor in observations.tensors.items():
                if tensor.is_floating_point() and tensor.numel():
                    key, size = _place_of(info_of(node)), float(tensor.nan_to_num(0, 0, 0).abs().max())
                    found[key] = max(found.get(key, 0), size)
        return found

    return lambda value: sizes().get(_place_of(value.info))


def peaks_of_frozen(program: Program, options: Options) -> dict[Spot, float]:
    """Weights that will not move give sizes that are worth more than `--scale`. Empty for any other model."""
    modules = modules_of(program.function)
    weights = [
        each for module in modules.values() for each in torch.nn.Module.parameters(module, recurse=False)
    ]
    is_narrow = options.autocast == "float16" or any(each.dtype is torch.float16 for each in weights)
    is_frozen = bool(weights) and not any(each.requires_grad for each in weights)
    if not (is_narrow and is_frozen) or is_weightless(program):
        return {}
    if not options.eval and any(each.training for each in modules.values()):
        return {}
    with really_running():
        outcome = Runner(program, options, ()).run({}, watcher := Peaks(modules, math.inf), by=())
    return {} if outcome.error else {spot: peak.size for spot, peak in watcher.found.items()}


def _place_of(info: NodeInfo) -> object:
    """What the nodes of two recordings share if they stand for the same op or source."""
    return info.source.name if info.source else (info.site.stack, info.site.module, info.name, info.phase)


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


def nan_behind_exception(program: Program, failed: Recording, options: Options) -> list[Finding]:
    """Where the NaN starts, if the example raises at one, as a distribution's argument check does."""
    if program.is_made_up or is_weightless(program) or not _fits(failed, _BY_DEFAULT):
        return []
    observations = Observations()
    recording = Tracer(program, options, has_model).record_in_full(observations)
    if (error := recording.error) is None:
        return []
    # The last op raised, or is the test that did. What it read is behind the masks that it was given.
    read = [node for node in recording.graph.nodes if node.op != "output"][-1:]
    for node in read:
        tensor = observations.tensors.get(node)
        if tensor is None or not tensor.is_floating_point():
            read += [each for each in node.all_input_nodes if each not in read and len(read) < _MOST_READ]
    seen = {node: observations.tensors[node] for node in read if node in observations.tensors}
    outputs = [node for node, tensor in seen.items() if has_non_finite(tensor, only_nan=True)]
    if not outputs:
        return []
    recording = replace(recording, error=None, is_cut_off=True, outputs=outputs, differentiable_outputs=[])
    location = raised_at(error.__traceback__)
    where = f" on line {location.line}" if location else ""
    symptom = f"the NaN makes the program raise {type(error).__name__}{where}"
    return [
        _on_the_example(each, symptom) for each, _ in _explained(program, recording, observations, options)
    ]


def _non_finite(program: Program, recording: Recording, options: Options) -> Iterator[Finding]:
    tracer = Tracer(program, options, has_model)
    if (recording if recording.is_real else tracer.record_in_full()).has_non_finite_result:
        observations = Observations()
        recording = tracer.record_in_full(observations)
        yield from (_on_the_example(*each) for each in _explained(program, recording, observations, options))


def _explained(
    program: Program, recording: Recording, observations: Observations, options: Options
) -> Iterator[tuple[Finding, str]]:
    """A finding for each place at which a NaN or inf starts, with what it leads to."""
    analysis = analyse(recording, options)
    failures = failures_in(analysis, observations.tensors)
    if (names := _spoilt_arguments(program)) and (
        not failures or any(each.is_from_outside for each in failures)
    ):
        yield (
            finding_of(non_finite_input.RULE.name, non_finite_input.in_arguments(names, Site())),
            "a result is not finite",
        )
        failures = [each for each in failures if not each.is_from_outside]
    # Only those that do the harm are named.
    origins = [each.origin for each in failures]
    analysis.spoilt_sources = [
        each for each in origins if each in analysis.spoilt_sources or each.is_meant_non_finite
    ]
    for failure in failures:
        flagged = next(filter(None, (explained(each, analysis) for each in _alarms(failure, analysis))))
        advised = with_advice(flagged._replace(finding=replace(flagged.finding, severity="error")), analysis)
        finding = replace(flagged.finding, help=advised.help)
        if failure.origin.info.source and failure.contents is not None:
            finding = replace(finding, notes=(_census(failure), *finding.notes))
        for value, held in failure.expected.items():
            story = Step("cause", f"{result_name(value, 'an input')} holds {held} in the example", None)
            finding = replace(finding, steps=(story, *finding.steps))
        yield finding, f"{failure.outlet} holds {failure.held}"


def _spoilt_arguments(program: Program) -> list[str]:
    """The arguments that hold NaN and are no source of the graph: numbers, arrays and nested tensors."""
    named = [*zip(program.positional_names, program.args, strict=True), *program.kwargs.items()]
    found = [path for path, each in program.inputs.items() if each.is_nested and has_non_finite(each)]
    for name, value in named:
        found += [name] * any(math.isnan(each) for _, each in found_in(value, float))
        arrays = found_in(value, np.ndarray, name)
        found += [path for path, each in arrays if each.dtype.kind in "fc" and np.isnan(each).any()]
    return found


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
    return replace(
        finding,
        severity="error",
        confirmed=True,
        failure=failure,
        trigger="example",
        condition="on this batch",
    )
