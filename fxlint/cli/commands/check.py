"""`fxlint check`."""

from __future__ import annotations

import argparse

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.config import Options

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
            "--confirm": flags.switch("search for an input on which each finding really happens"),
            "--confirm-seconds": {
                "type": float,
                "metavar": "SECONDS",
                "help": f"how long to search for each warning (default: {Options.confirm_seconds:g})",
            },
            "--write-tests": {"metavar": "DIR", "help": "write each confirmed finding as a pytest file"},
        },
    )
    flags.add_report_flags(parser)
    parser.section(
        "baseline",
        {
            "--baseline": {"metavar": "FILE", "help": "report only the findings that this file lacks"},
            "--write-baseline": {"metavar": "FILE", "help": "accept the present findings, in this file"},
            "--no-baseline": {"action": "store_true", "help": "do not use the baseline of the settings"},
        },
    )
    flags.add_settings_flags(parser)
    flags.add_worker_flags(parser, with_jobs=True)


def run(arguments: argparse.Namespace) -> int:
    from fxlint.cli.commands.checking import (
        check,  # Reading specs takes sympy, which --help should not wait for.
    )

    return check(arguments)
