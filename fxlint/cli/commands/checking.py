"""The course of one `fxlint check`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace

from fxlint.cli.baselines import BaselineUse
from fxlint.cli.delivery import Delivery
from fxlint.cli.execution import Checked, execute, with_names
from fxlint.cli.flags import project_of
from fxlint.cli.job import Job
from fxlint.cli.plan import Planner
from fxlint.cli.process.pool import Pool
from fxlint.policy import in_source_order, unused_comments
from fxlint.settings.tables import job_count


def check(arguments: argparse.Namespace) -> int:
    project = project_of(arguments)
    pool = Pool(project.jobs if arguments.jobs is None else job_count(arguments.jobs))
    planner = Planner(arguments, project)
    baseline = BaselineUse(arguments, project)
    delivery = Delivery(arguments, project.root, keep=[project.file, baseline.file, project.options.baseline])
    plan = [each for target in arguments.targets for each in planner.named(target)] or planner.configured()
    covers_project = planner.covers_project(each for each in plan if isinstance(each, Job))

    with pool:
        plan = with_names(plan, planner, pool)
        if delivery.uses("html"):
            plan = [replace(each, layers=True) if isinstance(each, Job) else each for each in plan]
        checked = execute(plan, planner, pool)

    if covers_project:  # Otherwise a comment may be there for a target that was left out.
        checked = _with_unused_comments(checked)
    reports = baseline.apply(checked, judged_comments=covers_project)
    try:
        return delivery.deliver(reports)
    finally:
        baseline.show_remark()


def _with_unused_comments(checked: Sequence[Checked]) -> list[Checked]:
    options = [each.job.options for each in checked if each.job]
    unused = unused_comments([each.report for each in checked], options)
    return [
        Checked(
            each.job, replace(each.report, findings=tuple(in_source_order([*each.report.findings, *more])))
        )
        for each, more in zip(checked, unused, strict=True)
    ]
