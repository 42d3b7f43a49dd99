"""Where the reports go: `--format` and `--output`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from fxlint.cli.output import OutputFile
from fxlint.cli.streams import show
from fxlint.errors import UsageError
from fxlint.report.formats import FORMATS, render
from fxlint.report.result import Report
from fxlint.report.text import render_reports
from fxlint.spelling import nearest

_FOR_THE_LOG = ("github", "concise")
_BY_SUFFIX = {".sarif.json": "sarif", ".sarif": "sarif", ".json": "json", ".html": "html", ".htm": "html"}


class Delivery:
    """Refuses a file that cannot or must not be written before any work is done."""

    def __init__(self, arguments: argparse.Namespace, root: Path, keep: Sequence[Path | None] = ()) -> None:
        """`keep` holds the files that the run reads, besides its targets."""
        self._root, self._exit_zero = root, arguments.exit_zero
        self._printed: str | None = arguments.format or "text"
        self._files: list[tuple[str, OutputFile]] = []
        for value in arguments.outputs or ():
            format_, name = _split(value)
            if name == "-":
                self._printed = format_ or self._printed
                continue
            if format_ is None and arguments.format in _FOR_THE_LOG and _format_of(name) != "text":
                format_ = _format_of(name)
            if format_ is None:
                format_ = arguments.format or _format_of(name)
                self._printed = "text"
            file = OutputFile(name, getattr(arguments, "targets", ()), keep=keep)
            if any(file.path == other.path for _, other in self._files):
                raise UsageError(f"two reports cannot both go to `{name}`")
            self._files.append((format_, file))
        if any(file.is_standard_output for _, file in self._files):
            self._printed = None

    def uses(self, format_: str) -> bool:
        return format_ == self._printed or any(format_ == each for each, _ in self._files)

    def print_instead(self, text: Text) -> None:
        """In place of the text report. Another format keeps standard output to itself."""
        is_free = self._printed in ("text", "concise")
        if text:
            show(text, sys.stdout if is_free else sys.stderr)
        self._printed = None if is_free else self._printed

    def deliver(self, reports: Sequence[Report]) -> int:
        """Print and write the reports, and return the exit status. Failures have been shown already."""
        failed = any(report.status == "failed" for report in reports)
        self._print(reports, failed)
        self.write(reports)
        if self.uses("github"):
            from fxlint.report.github import write_step_summary

            write_step_summary(reports, self._root)
        if failed:
            return 2
        return 0 if self._exit_zero or all(report.passed for report in reports) else 1

    def write(self, reports: Sequence[Report]) -> None:
        for format_, file in self._files:
            file.write(render(format_, reports, self._root))

    def _print(self, reports: Sequence[Report], failed: bool) -> None:
        if self._printed == "text":
            if len(reports) > 1 or (reports and not failed):
                show(render_reports(reports, with_errors=False), sys.stdout)
        elif self._printed == "concise":
            from fxlint.report.concise import render_concise

            show(render_concise(reports), sys.stdout)
        elif self._printed is not None:
            show(render(self._printed, reports, self._root), sys.stdout)


def _split(value: str) -> tuple[str | None, str]:
    """`sarif=FILE`, or a file alone."""
    word, equals, name = value.partition("=")
    if equals and word.lower() in FORMATS:
        return word.lower(), name
    # A file can be in a directory such as lr=0.1.
    if (
        equals
        and word.isalpha()
        and not os.path.isdir(os.path.dirname(value))
        and (meant := nearest(word, FORMATS))
    ):
        raise UsageError(f"unknown format `{word}`; did you mean `{meant}`?")
    return None, value


def _format_of(name: str) -> str:
    return next((each for suffix, each in _BY_SUFFIX.items() if name.lower().endswith(suffix)), "text")
