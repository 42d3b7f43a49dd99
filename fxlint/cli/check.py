"""`fxlint check` and `fxlint ranges`."""

from __future__ import annotations

import argparse
import sys

from fxlint.cli.job import Job
from fxlint.cli.output import OutputFile
from fxlint.cli.streams import show
from fxlint.report.json_format import format_json
from fxlint.report.ranges import render_ranges
from fxlint.report.result import Report
from fxlint.report.text import render_error, render_reports


def check(arguments: argparse.Namespace) -> int:
    job = Job.from_arguments(arguments)
    targets = arguments.targets
    output = OutputFile(arguments.output, targets) if arguments.output not in (None, "-") else None
    reports = [_run(job, target, is_alone=len(targets) == 1) for target in targets]
    failed = any(report.status == "failed" for report in reports)

    if output:
        output.write(format_json(reports) if arguments.format == "json" else render_reports(reports).plain)
    elif arguments.format == "json":
        show(format_json(reports), sys.stdout)
    elif len(reports) > 1 or not failed:
        show(render_reports(reports, with_errors=False), sys.stdout)

    if failed:
        return 2
    return 0 if arguments.exit_zero or all(report.passed for report in reports) else 1


def ranges(arguments: argparse.Namespace) -> int:
    report = _run(Job.from_arguments(arguments), arguments.targets[0], is_alone=True)
    if report.status == "failed":
        return 2
    show(render_ranges(report), sys.stdout)
    return 0


def _run(job: Job, target: str, *, is_alone: bool) -> Report:
    """A failure goes to standard error at once, so that it is seen wherever the report goes."""
    report = job.run(target)
    if report.error is not None:
        message = render_error(
            report.error if is_alone else f"{target}: {report.error}", report.error_location
        )
        show(message if is_alone else message.append("\n"), sys.stderr)
    return report
