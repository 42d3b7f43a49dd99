"""`fxlint explain`."""

from __future__ import annotations

import argparse
import sys

from rich.console import Console
from rich.text import Text

from fxlint.cli.arguments import Parser
from fxlint.cli.streams import show, wants_colour
from fxlint.config import rule_name
from fxlint.rules._comments import every_rule

_MAX_WIDTH = 100


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [RULE]"
    parser.add_argument("rule", nargs="?", metavar="RULE", help="a rule's name, such as div-by-zero")


def run(arguments: argparse.Namespace) -> int:
    rules = every_rule()
    if arguments.rule is None:
        width = max(map(len, rules))
        lines = [Text.assemble((name.ljust(width + 2), "bold"), rule.summary) for name, rule in rules.items()]
        show(Text("\n").join([*lines, Text("\n`fxlint explain RULE` describes one.", "dim")]), sys.stdout)
        return 0

    rule = rules[rule_name(arguments.rule, rules)]
    page = f"# {rule.name}\n\n{rule.summary}\n\n{rule.explanation.strip()}"
    if wants_colour(sys.stdout):
        from rich.markdown import Markdown  # slow to import, and only a terminal needs it

        console = Console()
        console.print(Markdown(page, code_theme="ansi_dark"), width=min(console.width, _MAX_WIDTH))
    else:
        show(page, sys.stdout)
    return 0
