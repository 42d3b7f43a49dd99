"""The commands and their flags."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from fxlint._version import __version__
from fxlint.cli.stray_words import reject_stray_words
from fxlint.config import CAPTURES, Options
from fxlint.errors import UsageError
from fxlint.spelling import suggest

_TARGETS = """\
A TARGET is file.py:Name, package.module:name or an exported .pt2 file. The name is a
module class, a module, a function of tensors, or a function without arguments that
returns a module or (module, inputs). Checking a target runs its code.

Inputs come from --input, from the function that built the module, or from get_inputs()
in the target's file. A SPEC is one of:
  x=float32[B,3,224,224]        a tensor; B is a named size
  "logits=float32[B,19] grad"   one that requires gradient
  "row=int32[E] in 0..N-1"      one with a range
  gamma=0.5                     a Python value
  n=N                           a named size, as a Python int
"""

_EXIT_STATUS = """
Exit status: 0 nothing to report, 1 warnings or errors, 2 a target or the call could
not be handled.
"""


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the wall of usage text."""

    def __init__(self, **settings: Any) -> None:
        self.flags: list[str] = ["--help"]
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nhelp: see `{self.prog} --help`")

    def section(self, title: str, flags: dict[str, dict[str, Any]]) -> None:
        group = self.add_argument_group(title)
        for flag, settings in flags.items():
            group.add_argument(flag, **settings)
            self.flags.append(flag)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if argv and argv[0] not in commands and not argv[0].startswith("-"):
        is_target = ":" in argv[0] or argv[0].endswith((".py", ".pt2"))
        hint = f"; did you mean `fxlint check {argv[0]}`?" if is_target else ""
        raise UsageError(f"unknown command `{argv[0]}`{hint or suggest(argv[0], commands, 'there are')}")

    arguments, leftover = parser.parse_known_args(argv)
    command = commands.get(arguments.command, parser)
    for word in leftover:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            command.error(f"unknown option `{flag}`{suggest(flag, command.flags)}")
    if arguments.command is None:
        parser.error("name a command: check, ranges or explain")
    reject_stray_words(argv, [*getattr(arguments, "targets", ()), *leftover])
    if arguments.command == "check":
        arguments.targets += leftover  # Targets may come after flags too.
    elif leftover:
        command.error(f"unexpected argument `{leftover[0]}`")
    return arguments


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog="fxlint",
        description="Find a PyTorch model's NaNs, overflows and lost gradients before a batch does.",
        epilog="Start with: fxlint check model.py:Model",
    )
    parser.add_argument("-V", "--version", action="version", version=f"fxlint {__version__}")
    parser.flags.append("--version")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    commands: dict[str, _Parser] = {}

    def add(name: str, summary: str, usage: str, epilog: str | None = None) -> _Parser:
        description = f"{summary[0].upper()}{summary[1:]}."
        commands[name] = subparsers.add_parser(
            name, help=summary, description=description, usage=f"%(prog)s {usage}", epilog=epilog
        )
        return commands[name]

    check = add("check", "report numerical hazards", "TARGET... [options]", _TARGETS + _EXIT_STATUS)
    check.add_argument("targets", nargs="+", metavar="TARGET", help="what to check")
    _add_program_flags(check)
    _add_report_flags(check)

    ranges = add("ranges", "show what is known about each tensor, line by line", "TARGET [options]", _TARGETS)
    ranges.add_argument("targets", nargs=1, metavar="TARGET", help="what to analyse")
    _add_program_flags(ranges)

    explain = add("explain", "describe a rule, or list them all", "[RULE]")
    explain.add_argument("rule", nargs="?", metavar="RULE", help="a rule's name, such as div-by-zero")
    return parser, commands


def _repeated(dest: str, metavar: str, text: str) -> dict[str, Any]:
    return {"dest": dest, "action": "append", "metavar": metavar, "help": text}


def _add_program_flags(parser: _Parser) -> None:
    parser.section(
        "inputs (each may be repeated)",
        {
            "--input": _repeated("inputs", "SPEC", "describe one argument; see below"),
            "--init": _repeated(
                "init",
                "NAME=VALUE",
                "pass an argument to the constructor or factory; config.n_layer=2 sets a field",
            ),
            "--dim": _repeated(
                "dims", "N=LO..HI", "check every value of a named size; N=LO..HI@64 runs the example with 64"
            ),
        },
    )
    parser.section(
        "analysis",
        {
            "--dtype": {"metavar": "DTYPE", "help": "check the model and its float inputs in this dtype"},
            "--autocast": {"metavar": "DTYPE", "help": "check under autocast to float16 or bfloat16"},
            "--eval": {"action": "store_true", "help": "check the model in eval mode"},
            "--capture": {"choices": CAPTURES, "help": f"how to get the graph (default: {Options.capture})"},
            "--scale": {
                "type": float,
                "metavar": "X",
                "help": f"how large inputs and activations are likely to get (default: {Options.scale:g})",
            },
            "--max-paths": {
                "type": int,
                "metavar": "N",
                "help": f"how many untaken sides of branches to follow (default: {Options.max_paths})",
            },
            "--no-overflow-assumption": {
                "dest": "assume_no_overflow",
                "action": "store_false",
                "help": "do not assume that float32, bfloat16 and float64 sums and products stay finite",
            },
        },
    )


def _add_report_flags(parser: _Parser) -> None:
    parser.section(
        "report",
        {
            "--select": _repeated("select", "RULES", "run only these rules, separated by commas"),
            "--ignore": _repeated("ignore", "RULES", "skip these rules"),
            "--strict": {"action": "store_true", "help": "show notes; fail on notes and on unchecked parts"},
            "--exit-zero": {"action": "store_true", "help": "exit with 0 even if there are findings"},
            "--format": {"choices": ("text", "json"), "default": "text", "help": "(default: text)"},
            "--output": {"metavar": "FILE", "help": "write the report to a file"},
        },
    )
