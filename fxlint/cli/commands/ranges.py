"""`fxlint ranges`."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.cli.streams import show


def add_arguments(parser: Parser) -> None:
    parser.usage, parser.epilog = "%(prog)s TARGET [options]", flags.TARGETS_HELP
    parser.add_argument("targets", nargs=1, metavar="TARGET", help="what to analyse")
    flags.add_input_flags(parser)
    flags.add_analysis_flags(parser)
    flags.add_settings_flags(parser)
    flags.add_worker_flags(parser, with_jobs=False)


def run(arguments: argparse.Namespace) -> int:
    # Reading specs takes sympy, which --help should not wait for.
    from fxlint.cli.execution import execute
    from fxlint.cli.job import Job
    from fxlint.cli.plan import Planner
    from fxlint.cli.process.pool import Pool
    from fxlint.report.ranges import render_ranges

    with Pool() as pool:
        planner = Planner(arguments, flags.project_of(arguments))
        first = planner.named(arguments.targets[0])[0]
        (checked,) = execute([replace(first, ranges=True) if isinstance(first, Job) else first], pool)
    if checked.report.status == "failed":
        return 2
    show(render_ranges(checked.report), sys.stdout)
    return 0
