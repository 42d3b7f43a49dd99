"""The pipeline: capture, analysis and rules, from a program to its report."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fxlint.analysis.coverage import Coverage, modules_run
from fxlint.analysis.engine.paths import Exploration, explore, explore_example
from fxlint.analysis.layer_ranges import layer_ranges
from fxlint.analysis.result import Analysis
from fxlint.analysis.summary import assumptions_of, output_bounds, tensor_ranges
from fxlint.capture.core.program import Program
from fxlint.capture.eager.copies import in_dtype, materialised
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.example import (
    evidence_from_example,
    nan_behind_exception,
    peaks_of_frozen,
    runs_unrecorded,
    sizes_on_example,
)
from fxlint.finding import Finding, Severity
from fxlint.ops.table import has_model
from fxlint.policy import Policy
from fxlint.repairs.choosing import with_advice
from fxlint.report.baseline import read_baseline
from fxlint.report.result import Report
from fxlint.rules import non_finite_result
from fxlint.rules._findings import finding_of, flagged_alarms, flagged_in
from fxlint.sandbox.structure import modules_of
from fxlint.spelling import quoted
from fxlint.targets.signatures import Call, Parameters
from fxlint.witness.verdicts import OnConfirmed, confirmer


def lint(
    program: Program,
    options: Options,
    *,
    ranges: bool = False,
    layers: bool = False,
    on_confirmed: OnConfirmed | None = None,
    on_explored: Callable[[Exploration], None] = lambda _: None,
) -> Report:
    """Check a program. Raises `TargetError` if it fails on its own example."""
    program = materialised(program)
    if options.dtype is not None:
        program = in_dtype(program, options.dtype)
    found, fatal = _explored(program, options)
    on_explored(found)
    size_now = sizes_on_example(program, found.paths[0].recording, options)
    for path in found.paths:
        path.size_now = size_now
    confirm = confirmer(program, found, options, on_confirmed) if options.confirm is not False else None
    evidence = evidence_from_example(program, found, options)
    report = report_on(found, options, ranges=ranges, revise=confirm, seen=[*fatal, *evidence.findings])
    assumed = (*report.assumptions, *program.assumed, *evidence.assumptions, *_left_out(program))
    report = replace(
        report,
        inferred=program.inferred,
        inferred_init=program.inferred_init,
        assumptions=assumed,
        reached=report.reached | set(_classes_that_ran(program, found)),
    )
    return replace(report, layers=layer_ranges(found.paths[0])) if layers else report


def report_on(
    found: Exploration,
    options: Options,
    *,
    ranges: bool = False,
    revise: Callable[[Finding], Finding] | None = None,
    seen: Sequence[Finding] = (),
) -> Report:
    """`seen` has what went wrong on the example."""
    findings = [*seen, *_at_larger_lengths(found), *findings_in(found), *_at_other_batch_sizes(found)]
    return report_of(map(revise, findings) if revise else findings, found, options, ranges=ranges)


def report_of(
    raw: Iterable[Finding],
    found: Exploration,
    options: Options,
    *,
    ranges: bool = False,
    also: Sequence[Analysis] = (),
) -> Report:
    """The findings that the settings let through. The comments on the lines of `also` count too."""
    policy, coverage = Policy(options), Coverage([*found.paths, *also])
    findings = policy.apply([*raw, *policy.invalid_comments(coverage.files)])
    report = Report(
        findings=tuple(findings),
        unchecked=tuple(dict.fromkeys(found.unchecked)),
        outputs=output_bounds(found),
        assumptions=assumptions_of(found, options),
        proven_safe=found.paths[0].proven_safe,
        suppressed=policy.suppressed,
        comment_use=policy.comment_use(coverage.files, coverage.lines_of),
        ranges=tensor_ranges(found.paths[0]) if ranges else (),
        strict=options.strict,
        reached=frozenset(coverage.definitions()),
    )
    if options.baseline is None:
        return report
    return read_baseline(options.baseline).subtracted_from(report, options.root or Path.cwd())


def findings_in(found: Exploration) -> Iterator[Finding]:
    for path in found.paths:
        yield from (with_advice(each, path) for each in flagged_in(path))
    if found.untried_at is not None:
        yield finding_of(
            non_finite_result.RULE.name, non_finite_result.untried_combinations(found.untried_at)
        )


def selected(findings: Iterable[Finding], options: Options) -> list[Finding]:
    """The findings that the settings and the source's comments let through, one for each rule and line."""
    return Policy(options).apply(findings)


def _explored(program: Program, options: Options) -> tuple[Exploration, list[Finding]]:
    """The paths, and the findings on any NaN that makes the example raise."""
    if options.capture == "dynamo":
        from fxlint.capture.dynamo.tracer import DynamoTracer  # Importing dynamo takes seconds.

        tracer = DynamoTracer(program, options, has_model)
        return explore_example(tracer.record_example(), options, tracer), []
    recorder = Tracer(program, options, has_model)
    recorder.peaks = peaks_of_frozen(program, options)
    try:
        return explore(recorder, options), []
    except (TargetError, RuntimeError):
        if (failed := recorder.failed) is None:
            raise
        fatal = nan_behind_exception(program, failed, options)
        if not (fatal or runs_unrecorded(program, options)):
            raise
    why = "where the example raises" if fatal else "which runs but cannot be recorded"
    return explore_example(recorder.unfinished(failed, why), options), fatal


def _classes_that_ran(program: Program, found: Exploration) -> Iterator[tuple[str, str]]:
    """A class that only has a constructor is in no frame."""
    ran = modules_run(found.paths)
    for path, module in modules_of(program.function).items():
        file = getattr(sys.modules.get(type(module).__module__), "__file__", None)
        if file and path in ran:
            yield file, type(module).__name__


def _left_out(program: Program) -> Iterator[str]:
    """The optional arguments that may switch code on, such as the `targets` that a loss needs."""
    parameters = Parameters(program.function)
    given = parameters.by_name(Call(program.args, program.kwargs))
    defaults = {name: each.default for name, each in parameters.named.items() if name not in given}
    names = [name for name in defaults if defaults[name] is None]
    names += [name for name in defaults if isinstance(defaults[name], bool)]
    if names:
        is_one = len(names) == 1
        yield (
            f"{quoted(names, limit=12)} {'is' if is_one else 'are'} not passed, "
            f"so code that needs {'it' if is_one else 'them'} is not analysed"
        )


def _at_other_batch_sizes(found: Exploration) -> Iterator[Finding]:
    for rows, path in found.other_batches.items():
        when = f"with a batch of {rows}, as the last one of an epoch may be"
        for finding in (with_advice(each, path) for each in flagged_alarms(path)):
            # Any deviation over the batch fails for one row; a slice that is left with one is the surprise.
            severity: Severity = "warning" if rows > 1 else "note"
            yield replace(finding, severity=severity, trigger="size", condition=when)


def _at_larger_lengths(found: Exploration) -> Iterator[Finding]:
    for path in found.larger_lengths:
        ((size, (_, most)),) = path.options.dims.items()
        for finding in (with_advice(each, path) for each in flagged_alarms(path)):
            when = (
                finding.condition if finding.trigger == "size" else f"as {size} grows, before it is {most:,}"
            )
            yield replace(finding, trigger="size", condition=when)
