"""`fxlint run`."""

from __future__ import annotations

import argparse

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.config import Options

_HELP = """\
The script runs as `python SCRIPT ARGS` would run it, until its first backward pass has
ended. No weight is updated. What it prints goes to standard error. fxlint's own options
come before the script; all that follows it is the script's.
"""


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGS...]\n       %(prog)s [options] -m MODULE [ARGS...]"
    parser.epilog = _HELP + flags.EXIT_STATUS_HELP
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.section(
        "analysis",
        {
            "--scale": {
                "type": float,
                "metavar": "X",
                "help": f"how large inputs and activations are likely to get (default: {Options.scale:g})",
            },
            "--no-overflow-assumption": {
                "dest": "assume_no_overflow",
                "action": "store_false",
                "default": None,
                "help": "do not assume that float32, bfloat16 and float64 sums and products stay finite",
            },
        },
    )
    flags.add_rule_flags(parser)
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
    flags.add_worker_flags(parser, with_jobs=False)


def run(arguments: argparse.Namespace) -> int:
    from fxlint.cli.scripts.driver import run_script  # --help should not wait for sympy.

    return run_script(arguments)
