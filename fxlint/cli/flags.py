"""The groups of flags that commands share. A flag that is not given is None, so settings show through."""

from __future__ import annotations

import argparse
from typing import Any

from fxlint.cli.arguments import Parser
from fxlint.config import CAPTURES, OPTION_NAMES, Options
from fxlint.errors import UsageError
from fxlint.report.formats import FORMATS
from fxlint.rules import all_rules
from fxlint.settings import Project, find_project, read_project
from fxlint.settings.project import DEFAULT_TIMEOUT, TIMEOUT_IF_FOUND
from fxlint.settings.reading import default_project

TARGETS_HELP = """\
A TARGET is file.py:Name, package.module:name or an exported .pt2 file. The name is a
module class, a module, a function of tensors, or a function without arguments that
returns a module or (module, inputs). Checking a target runs its code.

Inputs come from --input, [tool.fxlint] in pyproject.toml, the function that built the
module, or get_inputs() in the target's file; otherwise they are inferred. A SPEC is one of:
  x=float32[B,3,224,224]        a tensor; B is a named size
  "logits=float32[B,19] grad"   one that requires gradient
  "row=int32[E] in 0..N-1"      one with a range
  gamma=0.5                     a Python value
  n=N                           a named size, as a Python int
"""

EXIT_STATUS_HELP = """
Exit status: 0 nothing to report, 1 warnings or errors, 2 a target or the call could
not be handled.
"""
SCALE = {
    "type": float,
    "metavar": "X",
    "help": f"how large inputs and activations are likely to get (default: {Options.scale:g})",
}
CONFIRM_SECONDS = {
    "type": float,
    "metavar": "SECONDS",
    "help": f"how long to search for each warning (default: {Options.confirm_seconds:g})",
}
NO_OVERFLOW_ASSUMPTION = {
    "dest": "assume_no_overflow",
    "action": "store_false",
    "default": None,
    "help": "do not assume that float32, bfloat16 and float64 sums and products stay finite",
}


def repeated(dest: str, metavar: str, text: str) -> dict[str, Any]:
    return {"dest": dest, "action": "append", "metavar": metavar, "help": text}


def switch(text: str) -> dict[str, Any]:
    """A flag with a `--no-` form, which overrides the settings."""
    return {"action": argparse.BooleanOptionalAction, "help": text}


def add_input_flags(parser: Parser) -> None:
    parser.section(
        "inputs (each may be repeated)",
        {
            "--input": repeated("inputs", "SPEC", "describe one argument; see below"),
            "--init": repeated(
                "init",
                "NAME=VALUE",
                "pass an argument to the constructor or factory; config.n_layer=2 sets a field",
            ),
            "--dim": repeated(
                "dims", "N=LO..HI", "check every value of a named size; N=LO..HI@64 runs the example with 64"
            ),
        },
    )


def add_analysis_flags(parser: Parser) -> None:
    parser.section(
        "analysis",
        {
            "--dtype": {"metavar": "DTYPE", "help": "check the model and its float inputs in this dtype"},
            "--autocast": {"metavar": "DTYPE", "help": "check under autocast to float16 or bfloat16"},
            "--eval": switch("check the model in eval mode"),
            "--capture": {"choices": CAPTURES, "help": f"how to get the graph (default: {Options.capture})"},
            "--scale": SCALE,
            "--max-paths": {
                "type": int,
                "metavar": "N",
                "help": f"how many untaken sides of branches to follow (default: {Options.max_paths})",
            },
            "--no-overflow-assumption": NO_OVERFLOW_ASSUMPTION,
        },
    )


def add_rule_flags(parser: Parser) -> None:
    parser.section(
        "rules",
        {
            "--select": repeated("select", "RULES", "run only these rules, separated by commas"),
            "--ignore": repeated("ignore", "RULES", "skip these rules"),
            "--strict": switch("show notes; fail on notes and on unchecked parts"),
        },
    )


def add_fix_flags(parser: Parser) -> None:
    texts = {
        "--fix": "apply the repairs that compute the same function more stably, once they have been tried",
        "--unsafe-fixes": "also those that choose a value where there was none, or change a dtype",
        "--diff": "print what --fix would change, and write nothing",
    }
    parser.section("repairs", {flag: {"action": "store_true", "help": text} for flag, text in texts.items()})


def add_report_flags(parser: Parser) -> None:
    """The flags that `Delivery` and `BaselineUse` read."""
    parser.section(
        "report",
        {
            "--format": {
                "choices": FORMATS,
                "type": str.lower,
                "metavar": "FORMAT",
                "help": f"{', '.join(FORMATS)} (default: text)",
            },
            "--output": repeated(
                "outputs", "FILE", "write the report to a file, and print text; sarif=FILE adds another file"
            ),
            "--exit-zero": {"action": "store_true", "help": "exit with 0 even if there are findings"},
        },
    )
    parser.section(
        "baseline",
        {
            "--baseline": {"metavar": "FILE", "help": "report only the findings that this file lacks"},
            "--write-baseline": {"metavar": "FILE", "help": "accept the present findings, in this file"},
            "--no-baseline": {"action": "store_true", "help": "do not use the baseline of the settings"},
        },
    )


def add_settings_flags(parser: Parser) -> None:
    """The flags that `project_of` reads."""
    parser.section(
        "settings",
        {
            "--config": {"metavar": "FILE", "help": "read [tool.fxlint] from this file"},
            "--isolated": {"action": "store_true", "help": "read no pyproject.toml"},
        },
    )


def add_worker_flags(parser: Parser, *, with_jobs: bool) -> None:
    flags: dict[str, dict[str, Any]] = {
        "--timeout": {
            "type": float,
            "metavar": "SECONDS",
            "help": "give up on a target after this long; 0 for never "
            f"(default: {DEFAULT_TIMEOUT:g}, or {TIMEOUT_IF_FOUND:g} for one found in a sweep)",
        }
    }
    if with_jobs:
        text = "how many targets to check at once (default: the cores, up to 8)"
        flags["--jobs"] = {"type": int, "metavar": "N", "help": text}
    parser.section("processes", flags)


def project_of(arguments: argparse.Namespace) -> Project:
    if arguments.config is None:
        return default_project() if arguments.isolated else find_project(all_rules())
    if arguments.isolated:
        raise UsageError("--isolated reads no settings, so it cannot go with --config")
    return read_project(arguments.config, all_rules())


def option_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that the flags give, for `make_options`. `dims` is left to the caller."""
    return {name: getattr(arguments, name, None) for name in OPTION_NAMES if name != "dims"}
