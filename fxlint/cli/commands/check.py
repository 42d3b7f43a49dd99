"""`fxlint check`."""

from __future__ import annotations

import argparse
import sys

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.cli.streams import show
from fxlint.settings.tables import job_count

_WITHOUT_A_NAME = """\
With a directory, a package, a glob or a file alone, each module class and function of
tensors in it is checked. With no TARGET, those under [[tool.fxlint.targets]] are.

"""


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [TARGET...] [options]"
    parser.epilog = _WITHOUT_A_NAME + flags.TARGETS_HELP + flags.EXIT_STATUS_HELP
    parser.add_argument("targets", nargs="*", default=[], metavar="TARGET", help="what to check")
    parser.section(
        "directories and files",
        {
            "--exclude": flags.repeated("exclude", "GLOB", "leave out the files and directories that match"),
            "--no-cache": {"action": "store_true", "help": "check everything again, and write no cache"},
        },
    )
    flags.add_input_flags(parser)
    flags.add_analysis_flags(parser)
    flags.add_rule_flags(parser)
    parser.section(
        "evidence",
        {
            "--confirm": flags.switch(
                "search for a failing input for each finding (default: a short search, for notes alone)"
            ),
            "--confirm-seconds": flags.CONFIRM_SECONDS,
            "--write-tests": {"metavar": "DIR", "help": "write each confirmed finding as a pytest file"},
        },
    )
    flags.add_fix_flags(parser)
    flags.add_report_flags(parser)
    flags.add_settings_flags(parser)
    flags.add_worker_flags(parser, with_jobs=True)


def run(arguments: argparse.Namespace) -> int:
    # Reading specs takes sympy, which --help should not wait for.
    from fxlint.cli.baselines import BaselineUse
    from fxlint.cli.delivery import Delivery
    from fxlint.cli.execution import with_unused_comments
    from fxlint.cli.fixing.fixer import Fixer
    from fxlint.cli.fixing.targets import SweptTargets
    from fxlint.cli.plan import Planner
    from fxlint.cli.process.pool import Pool
    from fxlint.cli.sweep.driver import Sweep

    project = flags.project_of(arguments)
    pool = Pool(project.jobs if arguments.jobs is None else job_count(arguments.jobs))
    planner = Planner(arguments, project)
    baseline = BaselineUse(arguments, project)
    delivery = Delivery(arguments, project.root, keep=[project.file, baseline.file, project.options.baseline])
    fixer = Fixer(arguments, delivery, baseline)
    with Sweep(arguments, project, planner) as sweep, pool:
        checked = sweep.check(pool, layers=delivery.uses("html"), fixing=fixer.request)
        checked = fixer.fixed(checked, SweptTargets(sweep, pool))
    if sweep.covers_project:  # Otherwise a comment may be there for a target that was left out.
        checked = with_unused_comments(checked)
    reports = baseline.apply(
        checked, judged_comments=sweep.covers_project, is_whole_project=sweep.is_whole_project
    )
    if not reports:
        show("no module class or function of tensors was found", sys.stderr)
    try:
        return delivery.deliver(reports)
    finally:
        fixer.show_remarks()
        baseline.show_remark()
