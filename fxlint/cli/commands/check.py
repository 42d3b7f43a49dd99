"""`fxlint check`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.config import Options
from fxlint.settings.tables import job_count

_WITHOUT_A_NAME = """\
With a file alone, each module class in it is checked. With no TARGET, those under
[[tool.fxlint.targets]] in pyproject.toml are.

"""


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [TARGET...] [options]"
    parser.epilog = _WITHOUT_A_NAME + flags.TARGETS_HELP + flags.EXIT_STATUS_HELP
    parser.add_argument("targets", nargs="*", default=[], metavar="TARGET", help="what to check")
    flags.add_input_flags(parser)
    flags.add_analysis_flags(parser)
    flags.add_rule_flags(parser)
    parser.section(
        "evidence",
        {
            "--confirm": flags.switch(
                "search for a failing input for each finding (default: a short search, for notes alone)"
            ),
            "--confirm-seconds": {
                "type": float,
                "metavar": "SECONDS",
                "help": f"how long to search for each warning (default: {Options.confirm_seconds:g})",
            },
            "--write-tests": {"metavar": "DIR", "help": "write each confirmed finding as a pytest file"},
        },
    )
    flags.add_report_flags(parser)
    flags.add_settings_flags(parser)
    flags.add_worker_flags(parser, with_jobs=True)


def run(arguments: argparse.Namespace) -> int:
    # Reading specs takes sympy, which --help should not wait for.
    from fxlint.cli.baselines import BaselineUse
    from fxlint.cli.delivery import Delivery
    from fxlint.cli.execution import execute, with_names, with_unused_comments
    from fxlint.cli.job import Job
    from fxlint.cli.plan import Planner
    from fxlint.cli.process.pool import Pool

    project = flags.project_of(arguments)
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
        checked = with_unused_comments(checked)
    reports = baseline.apply(checked, judged_comments=covers_project)
    try:
        return delivery.deliver(reports)
    finally:
        baseline.show_remark()
