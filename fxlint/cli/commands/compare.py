"""`fxlint compare`."""

from __future__ import annotations

import argparse

from fxlint.cli import flags
from fxlint.cli.arguments import Parser

_ABOUT = """\
Both run on the same inputs, as written and in float64. The float64 results give the
verdict, so a bug that is smaller than the rounding is still found.

"""
_EXIT_STATUS = """
Exit status: 0 equivalent, 1 different, 2 a target or the call could not be handled.
"""


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s TARGET TARGET [options]"
    parser.epilog = _ABOUT + flags.TARGETS_HELP + _EXIT_STATUS
    parser.add_argument("targets", nargs="*", default=[], metavar="TARGET", help="the two implementations")
    parser.section(
        "inputs (each may be repeated)",
        {
            "--input": flags.repeated("inputs", "SPEC", "describe one argument of the first; see below"),
            "--init": flags.repeated(
                "init", "NAME=VALUE", "pass an argument to both constructors or factories"
            ),
            "--dim": flags.repeated("dims", "N=SIZE", "give a named size its value"),
        },
    )
    parser.section(
        "comparison",
        {
            "--dtype": {"metavar": "DTYPE", "help": "cast the modules and the float inputs to this dtype"},
            "--autocast": {"metavar": "DTYPE", "help": "run both under autocast to float16 or bfloat16"},
            "--eval": flags.switch("run modules in eval mode"),
            "--no-share-weights": {"action": "store_true", "help": "let the second keep its own weights"},
            "--no-edges": {"action": "store_true", "help": "skip inputs such as a mask that is all false"},
            "--strict": {"action": "store_true", "help": "count warnings as differences"},
            "--format": {"choices": ("text", "json"), "type": str.lower, "help": "(default: text)"},
        },
    )
    flags.add_settings_flags(parser)
    flags.add_worker_flags(parser, with_jobs=False)


def run(arguments: argparse.Namespace) -> int:
    from fxlint.cli.commands.comparing import (
        compare,  # Reading specs takes sympy, which --help should not wait for.
    )

    return compare(arguments)
