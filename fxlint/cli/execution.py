"""Runs the jobs of a plan, and gives each target its report."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from fxlint.cli.job import Job, Listing, Outcome
from fxlint.cli.plan import Planned, Planner
from fxlint.cli.process.pool import Pool
from fxlint.cli.process.supervision import Death
from fxlint.cli.streams import show
from fxlint.finding import Unchecked
from fxlint.policy import in_source_order, unused_comments
from fxlint.report.result import Report
from fxlint.report.text import render_error


@dataclass(frozen=True)
class Checked:
    job: Job | None
    """None if the target failed before it had one."""
    report: Report


def with_names(plan: Sequence[Planned], planner: Planner, pool: Pool) -> list[Planned]:
    """Put the models of a file in the place of each job that names only the file."""
    wholes = [each for each in plan if isinstance(each, Job) and _names_nothing(each)]
    listings = pool.run([Listing(job) for job in wholes], as_scouts=True)
    taken = {each.key for each in plan if isinstance(each, Job)}
    named: list[Planned] = []
    for each in plan:
        if isinstance(each, Report) or not _names_nothing(each):
            named.append(each)
            continue
        names = next(listings)
        jobs = planner.found_in(each, names if isinstance(names, list) else [])
        # A file that holds no class, only functions that the settings name, has not failed.
        if not isinstance(names, list) and (not jobs or isinstance(names, Death)):
            named.append(replace(_report(names), target=each.label))
            continue
        named += [job for job in jobs if isinstance(job, Report) or job.key not in taken]
        taken.update(job.key for job in jobs if isinstance(job, Job))
    return named


def execute(plan: Sequence[Planned], planner: Planner, pool: Pool) -> list[Checked]:
    """A failure goes to standard error at once, so that it is seen wherever the report goes."""
    checked: list[Checked] = []
    for each in _in_order(plan, planner, pool):
        checked.append(each)
        if (error := each.report.error) is not None:
            is_alone = len(plan) == 1
            message = error if is_alone else f"{each.report.target}: {error}"
            text = render_error(message, each.report.error_location)
            show(text if is_alone else text.append("\n"), sys.stderr)
    return checked


def _in_order(plan: Sequence[Planned], planner: Planner, pool: Pool) -> Iterator[Checked]:
    results = pool.run([each for each in plan if isinstance(each, Job)])
    for _, group in groupby(plan, key=_file_if_listed):
        together = list(group)
        done = [(each, _outcome(each, next(results))) for each in together if isinstance(each, Job)]
        yield from _settled(done, planner.describes_inputs)
        yield from (Checked(None, each) for each in together if isinstance(each, Report))


def _file_if_listed(planned: Planned) -> object:
    """The models that were found in one file are judged together; any other target stands alone."""
    return planned.source if isinstance(planned, Job) and planned.is_from_file else object()


def _settled(done: Sequence[tuple[Job, Outcome]], flags_describe_inputs: bool) -> Iterator[Checked]:
    """A class that nobody named does not fail the run for needing arguments, unless nothing else ran."""
    parts = {name for _, outcome in done for name in outcome.parts}
    has_result = any(outcome.report.error is None for _, outcome in done)
    for job, outcome in done:
        report = outcome.report
        if job.is_discovered and report.error is not None:
            # Flags that describe the whole model need not fit its parts.
            if job.address.name in parts and (outcome.needs_arguments or flags_describe_inputs):
                continue
            if outcome.needs_arguments and has_result:
                report = _skipped(job, report)
        yield Checked(job, report)


def _skipped(job: Job, report: Report) -> Report:
    reason = (report.error or "").partition("\n")[0]
    detail = f"all of `{job.address.name}`: {reason}\n`fxlint check {job.address}` says what to give it"
    gap = Unchecked("branch", detail, str(job.address.file) if job.address.file else None)
    return replace(report, error=None, error_location=None, unchecked=(gap,), skipped=True)


def _outcome(job: Job, result: Outcome | Death) -> Outcome:
    outcome = result if isinstance(result, Outcome) else Outcome(_report(result))
    for file, lines in outcome.generated_sources.items():
        linecache.cache[file] = (0, None, lines, file)
    return replace(outcome, report=replace(outcome.report, target=job.label, strict=job.options.strict))


def _report(failure: Report | Death) -> Report:
    return failure if isinstance(failure, Report) else failure.report


def _names_nothing(job: Job) -> bool:
    return not job.address.name and not job.address.is_exported


def with_unused_comments(checked: Sequence[Checked]) -> list[Checked]:
    options = [each.job.options for each in checked if each.job]
    unused = unused_comments([each.report for each in checked], options)
    return [
        Checked(
            each.job, replace(each.report, findings=tuple(in_source_order([*each.report.findings, *more])))
        )
        for each, more in zip(checked, unused, strict=True)
    ]
