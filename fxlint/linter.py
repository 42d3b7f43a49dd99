"""The pipeline: capture, analysis and rules, from a program to its report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fxlint.analysis.paths import Exploration, explore, explore_example
from fxlint.analysis.result import Analysis
from fxlint.analysis.summary import assumptions_of, output_bounds, tensor_ranges
from fxlint.capture.copies import in_dtype, materialised
from fxlint.capture.program import Program
from fxlint.capture.tracer import Tracer
from fxlint.config import Options
from fxlint.finding import Finding, Severity
from fxlint.ops.table import has_model
from fxlint.report.result import Report
from fxlint.rules._findings import distinct, findings_from_events, findings_from_searches


def lint(program: Program, options: Options, *, ranges: bool = False) -> Report:
    """Check a program. Raises `TargetError` if it fails on its own example."""
    program = materialised(program)
    if options.dtype is not None:
        program = in_dtype(program, options.dtype)
    if options.capture == "dynamo":
        from fxlint.capture.dynamo.tracer import DynamoTracer  # Importing dynamo takes seconds.

        tracer = DynamoTracer(program, options, has_model)
        return report_on(explore_example(tracer.record_example(), options, tracer), options, ranges=ranges)
    return report_on(explore(Tracer(program, options, has_model), options), options, ranges=ranges)


def report_on(found: Exploration, options: Options, *, ranges: bool = False) -> Report:
    unchecked = tuple(dict.fromkeys(found.unchecked))
    return Report(
        findings=tuple(selected([*findings_in(found.paths), *_at_other_batch_sizes(found)], options)),
        unchecked=unchecked,
        outputs=output_bounds(found),
        assumptions=assumptions_of(found, options),
        proven_safe=found.paths[0].proven_safe,
        ranges=tensor_ranges(found.paths[0]) if ranges else (),
        strict=options.strict,
    )


def findings_in(paths: Sequence[Analysis]) -> Iterator[Finding]:
    for path in paths:
        yield from findings_from_events(path)
        yield from findings_from_searches(path)


def selected(findings: Iterable[Finding], options: Options) -> list[Finding]:
    wanted = (each for each in findings if options.select is None or each.rule in options.select)
    return distinct(each for each in wanted if each.rule not in options.ignore)


def _at_other_batch_sizes(found: Exploration) -> Iterator[Finding]:
    for rows, path in found.other_batches.items():
        note = f"this happens with a batch of {rows}, as the last one of an epoch may be"
        for finding in findings_from_events(path):
            message = finding.message.replace(" is ", " can be ", 1)
            # Any deviation over the batch fails for one row; a slice that is left with one is the surprise.
            severity: Severity = "warning" if rows > 1 else "note"
            yield replace(finding, severity=severity, message=message, notes=(*finding.notes, note))
