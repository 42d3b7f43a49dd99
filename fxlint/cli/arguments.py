"""The commands, and the reading of a command line."""

from __future__ import annotations

import argparse
import importlib
import re
import shlex
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from fxlint._version import __version__
from fxlint.errors import UsageError
from fxlint.spelling import excerpt, suggest

COMMANDS = {
    "check": "report numerical hazards",
    "run": "check the training iterations of a script",
    "precision": "tell which layers of a checkpoint can run in float16, and plan for the rest",
    "ranges": "show what is known about each tensor, line by line",
    "compare": "tell whether two implementations differ by more than rounding",
    "explain": "describe a rule, or list them all",
}
"""Each is a module in `commands` with `add_arguments(parser)` and `run(arguments) -> exit status`.

Such a module imports torch only inside `run`, which keeps --help instant.
"""
_REPEATED = ("--input", "--init", "--dim")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the wall of usage text."""

    def __init__(self, **settings: Any) -> None:
        self.flags: list[str] = ["--help"]
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{excerpt(message, 300)}\nhelp: see `{self.prog} --help`")

    def section(self, title: str, flags: dict[str, dict[str, Any]]) -> None:
        group = self.add_argument_group(title)
        for flag, settings in flags.items():
            self.flags += group.add_argument(flag, **settings).option_strings

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, leftover = self.parse_known_args(argv)
        for word in leftover:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                self.error(f"unknown option `{flag}`{suggest(flag, self.flags)}")
        _reject_misparsed(argv, [*getattr(arguments, "targets", ()), *leftover])
        if self.get_default("targets") is not None:  # It takes any number, and they may come after flags too.
            arguments.targets = [*arguments.targets, *leftover]
        elif leftover:
            self.error(f"unexpected argument `{leftover[0]}`")
        return arguments


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments of one command, with its name as `command` and its function as `run`."""
    if not argv or argv[0] not in COMMANDS:
        _without_command(argv)
    name, summary = argv[0], COMMANDS[argv[0]]
    command = importlib.import_module(f"{__package__}.commands.{name}")
    parser = Parser(prog=f"fxlint {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    command.add_arguments(parser)
    parser.set_defaults(command=name, run=command.run)
    return parser.parse(argv[1:])


def _without_command(argv: Sequence[str]) -> NoReturn:
    if argv and not argv[0].startswith("-"):
        is_target = argv[0] == "." or ":" in argv[0] or argv[0].endswith((".py", ".pt2"))
        hint = f"; did you mean `fxlint check {argv[0]}`?" if is_target else ""
        raise UsageError(f"unknown command `{argv[0]}`{hint or suggest(argv[0], COMMANDS, 'there are')}")
    listing = "".join(f"  {name:<11}{summary}\n" for name, summary in COMMANDS.items())
    parser = Parser(
        prog="fxlint",
        usage="%(prog)s COMMAND [options]",
        description="Find a PyTorch model's NaNs, overflows and lost gradients before a batch does.",
        epilog=f"commands:\n{listing}\nStart with: fxlint check .",
    )
    parser.add_argument("-V", "--version", action="version", version=f"fxlint {__version__}")
    parser.flags.append("--version")
    if command := next((word for word in argv if word in COMMANDS), None):
        parser.parse_known_args(argv)
        raise UsageError(f"the command comes first, as in `fxlint {command} {argv[0]}`")
    parser.parse(argv)
    parser.error(f"name a command: {', '.join(COMMANDS)}")


def _reject_misparsed(argv: Sequence[str], words: Collection[str]) -> None:
    """Refuse those of `words`, which no flag took, that were meant as part of another argument."""
    flag = previous = ""
    for word in argv:
        if word.startswith("--"):
            flag = word.partition("=")[0]
        elif word in words:
            if flag == "--input" and word in ("grad", "in"):
                raise UsageError(
                    'put an --input that has spaces in quotes, as in --input "x=float32[B,8] grad"'
                )
            if flag in _REPEATED and _is_assignment(word):
                raise UsageError(f"{flag} takes one value; repeat it, as in {flag} {shlex.quote(word)}")
            if previous in words and previous.endswith((".py", ".py:")) and _is_name(word):
                target = shlex.quote(f"{previous.removesuffix(':')}:{word}")
                raise UsageError(f"a colon joins a file and a name; did you mean `{target}`?")
        previous = word


def _is_assignment(word: str) -> bool:
    # A target can be in a directory such as lr=0.1.
    return re.match(r"[\w.]+=", word) is not None and not re.search(r"\.(py|pt2)(:|$)", word)


def _is_name(word: str) -> bool:
    return all(part.isidentifier() for part in word.split(".")) and not word.endswith((".py", ".pt2"))
