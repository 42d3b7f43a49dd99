"""Runs the jobs of a plan, and gives each target its report."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from fxlint.cli.cache import Cache
from fxlint.cli.job import Job, Outcome
from fxlint.cli.plan import Planned
from fxlint.cli.process.pool import ENOUGH_TO_SHARE, Pool
from fxlint.cli.process.supervision import Death
from fxlint.cli.streams import show
from fxlint.cli.sweep.groups import Group
from fxlint.cli.sweep.obstacles import Obstacle
from fxlint.cli.sweep.survey import Survey
from fxlint.config import Options
from fxlint.policy import in_source_order, unused_comments
from fxlint.report.result import Report
from fxlint.report.source import display_path
from fxlint.report.text import render_error


@dataclass(frozen=True)
class Checked:
    job: Job | None
    """None if the target failed before it had one."""
    report: Report
    obstacle: Obstacle | None = None
    taken: frozenset[str] = frozenset()


def execute(plan: Sequence[Planned], pool: Pool, cache: Cache | None = None) -> list[Checked]:
    """A failure goes to standard error at once, so that it is seen wherever the report goes.

    That of a target which a sweep found waits, as it may only be a reason to skip it.
    """
    jobs = [each for each in plan if isinstance(each, Job)]
    outcomes = _outcomes(jobs, pool, cache)
    checked = []
    for each in plan:
        done = checked_from(each, next(outcomes)) if isinstance(each, Job) else Checked(None, each)
        if not (done.job and done.job.is_found):
            show_failure(done.report, is_alone=len(plan) == 1)
        checked.append(done)
    return checked


def show_failure(report: Report, *, is_alone: bool) -> None:
    if report.error is not None:
        text = render_error(
            report.error if is_alone else f"{report.target}: {report.error}", report.error_location
        )
        show(text if is_alone else text.append("\n"), sys.stderr)


def _outcomes(jobs: Sequence[Job], pool: Pool, cache: Cache | None) -> Iterator[Outcome]:
    known = [cache.outcome_of(job) if cache else None for job in jobs]
    waiting = [job for job, outcome in zip(jobs, known, strict=True) if outcome is None]
    surveyed = _surveyed(waiting, pool)
    failed = {group: each for group, each in surveyed.items() if each.obstacle}
    results = pool.run([job for job in waiting if job.source not in failed])
    for job, outcome in zip(jobs, known, strict=True):
        result = outcome or failed.get(job.source) or next(results)
        # A crash or a lack of memory may not happen again. A timeout would cost as much on every run.
        is_lasting = not isinstance(result, Death) or result.is_timeout
        if isinstance(result, Death):
            result = Outcome(result.report, Obstacle.of_death(result))
        if cache and outcome is None and is_lasting:
            shared = surveyed[job.source].files if job.source in surveyed else frozenset()
            cache.store(job, replace(result, files=result.files | shared))
        yield result


def _surveyed(jobs: Sequence[Job], pool: Pool) -> dict[Hashable, Outcome]:
    """Import each group's files once, so that its targets start with the libraries and the package loaded."""
    groups: dict[Group, list[Job]] = {}
    for job in jobs:
        if job.sweep and job.is_found:
            groups.setdefault(job.sweep.group, []).append(job)
    surveys = [
        Survey(group, tuple(members)) for group, members in groups.items() if len(members) >= ENOUGH_TO_SHARE
    ]
    results = zip(surveys, list(pool.run(surveys, as_scouts=True)), strict=True)
    found: dict[Hashable, Outcome] = {}
    for survey, result in results:
        if isinstance(result, Outcome):
            found[survey.source] = result
            pool.share(survey.source, survey.prepare)
    return found


def checked_from(job: Job, outcome: Outcome) -> Checked:
    for name, lines in outcome.generated_sources.items():
        linecache.cache[name] = (0, None, lines, name)
    file = job.sweep.file if job.sweep else job.address.file
    definition = (
        f"{display_path(str(file))}:{job.address.name}" if file and job.address.name else str(job.address)
    )
    report = replace(
        outcome.report,
        target=job.label,
        strict=job.options.strict,
        definition=definition,
        is_swept=bool(job.sweep),
    )
    return Checked(job, report, outcome.obstacle, outcome.taken)


def with_unused_comments(checked: Sequence[Checked]) -> list[Checked]:
    options = [each.job.options if each.job else Options() for each in checked]
    unused = unused_comments([each.report for each in checked], options)
    return [
        replace(
            each, report=replace(each.report, findings=tuple(in_source_order([*each.report.findings, *more])))
        )
        for each, more in zip(checked, unused, strict=True)
    ]
