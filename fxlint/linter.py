"""The pipeline: capture, analysis and rules, from a program to its report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fxlint.analysis.layers import layer_ranges
from fxlint.analysis.paths import Exploration, explore, explore_example
from fxlint.analysis.reach import Reach
from fxlint.analysis.result import Analysis
from fxlint.analysis.summary import assumptions_of, output_bounds, tensor_ranges
from fxlint.capture.copies import in_dtype, materialised
from fxlint.capture.program import Program
from fxlint.capture.tracer import Tracer
from fxlint.config import Options
from fxlint.finding import Finding, Severity
from fxlint.ops.table import has_model
from fxlint.policy import Policy
from fxlint.report.baseline import read_baseline
from fxlint.report.result import Report
from fxlint.rules._findings import findings_from_events, findings_from_searches
from fxlint.witness.verdicts import OnConfirmed, confirmer


def lint(
    program: Program,
    options: Options,
    *,
    ranges: bool = False,
    layers: bool = False,
    on_confirmed: OnConfirmed | None = None,
) -> Report:
    """Check a program. Raises `TargetError` if it fails on its own example."""
    program = materialised(program)
    if options.dtype is not None:
        program = in_dtype(program, options.dtype)
    found = _explored(program, options)
    confirm = confirmer(program, found, options, on_confirmed) if options.confirm else None
    report = report_on(found, options, ranges=ranges, revise=confirm)
    report = replace(report, inferred=program.inferred, assumptions=(*report.assumptions, *program.assumed))
    return replace(report, layers=layer_ranges(found.paths[0])) if layers else report


def report_on(
    found: Exploration,
    options: Options,
    *,
    ranges: bool = False,
    revise: Callable[[Finding], Finding] | None = None,
) -> Report:
    policy, reach = Policy(options), Reach(found.paths)
    findings = [*findings_in(found.paths), *_at_other_batch_sizes(found)]
    findings = policy.apply(
        [*(map(revise, findings) if revise else findings), *policy.invalid_comments(reach.files)]
    )
    report = Report(
        findings=tuple(findings),
        unchecked=tuple(dict.fromkeys(found.unchecked)),
        outputs=output_bounds(found),
        assumptions=assumptions_of(found, options),
        proven_safe=found.paths[0].proven_safe,
        suppressed=policy.suppressed,
        comment_use=policy.comment_use(reach.files, reach.lines_of),
        ranges=tensor_ranges(found.paths[0]) if ranges else (),
        strict=options.strict,
    )
    if options.baseline is None:
        return report
    return read_baseline(options.baseline).subtracted_from(report, options.root or Path.cwd())


def findings_in(paths: Sequence[Analysis]) -> Iterator[Finding]:
    for path in paths:
        yield from findings_from_events(path)
        yield from findings_from_searches(path)


def selected(findings: Iterable[Finding], options: Options) -> list[Finding]:
    """The findings that the settings and the source's comments let through, one for each rule and line."""
    return Policy(options).apply(findings)


def _explored(program: Program, options: Options) -> Exploration:
    if options.capture == "dynamo":
        from fxlint.capture.dynamo.tracer import DynamoTracer  # Importing dynamo takes seconds.

        tracer = DynamoTracer(program, options, has_model)
        return explore_example(tracer.record_example(), options, tracer)
    return explore(Tracer(program, options, has_model), options)


def _at_other_batch_sizes(found: Exploration) -> Iterator[Finding]:
    for rows, path in found.other_batches.items():
        note = f"this happens with a batch of {rows}, as the last one of an epoch may be"
        for finding in findings_from_events(path):
            message = finding.message.replace(" is ", " can be ", 1)
            # Any deviation over the batch fails for one row; a slice that is left with one is the surprise.
            severity: Severity = "warning" if rows > 1 else "note"
            yield replace(finding, severity=severity, message=message, notes=(*finding.notes, note))
