"""`fxlint compare`."""

from __future__ import annotations

import argparse
import sys

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.cli.streams import show
from fxlint.equivalence.json_format import format_comparison, format_failure
from fxlint.equivalence.result import Comparison
from fxlint.equivalence.text import render_comparison
from fxlint.errors import UsageError
from fxlint.report.result import Report
from fxlint.report.text import render_error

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
    if len(arguments.targets) != 2:
        raise UsageError("name two targets, as in `fxlint compare old.py:attention new.py:attention`")
    targets = arguments.targets[0], arguments.targets[1]
    result = _result(arguments)
    if isinstance(result, Comparison):
        is_json = arguments.format == "json"
        show(format_comparison(targets, result) if is_json else render_comparison(result), sys.stdout)
        return 0 if result.equivalent else 1
    show(render_error(result.error or "", result.error_location), sys.stderr)
    if arguments.format == "json":
        show(format_failure(targets, result.error or ""), sys.stdout)
    return 2


def _result(arguments: argparse.Namespace) -> Comparison | Report:
    """A report stands for a failure."""
    # Reading specs takes sympy, which --help should not wait for.
    from fxlint.cli.job import CompareJob
    from fxlint.cli.plan import Planner
    from fxlint.cli.process.pool import Pool
    from fxlint.cli.process.supervision import Death

    pool = Pool()  # Before the flags are read: --init can import torch, after which no worker is forked.
    planner = Planner(arguments, flags.project_of(arguments))
    first, second = (planner.named(target)[0] for target in arguments.targets)
    if isinstance(first, Report):
        return first
    if isinstance(second, Report):
        return second
    task = CompareJob(first, second, arguments.strict, not arguments.no_share_weights, not arguments.no_edges)
    with pool:
        (result,) = pool.run([task])
    return result.report if isinstance(result, Death) else result
