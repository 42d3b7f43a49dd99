"""Applies the repairs that the workers offer, round after round, until none is left."""

from __future__ import annotations

import argparse
import linecache
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from fxlint.cli.baselines import BaselineUse
from fxlint.cli.delivery import Delivery
from fxlint.cli.execution import Checked
from fxlint.cli.fixing.files import CannotEdit, Files
from fxlint.cli.fixing.targets import Targets
from fxlint.cli.streams import show
from fxlint.errors import UsageError
from fxlint.finding import Edit, Finding, Fix
from fxlint.fixes.request import Fixing
from fxlint.report.fixes import headline
from fxlint.report.source import display_path, position, printable
from fxlint.source.edits import unified_diff
from fxlint.source.overlay import overlaid
from fxlint.spelling import counted

_MOST_ROUNDS = 12
FORMATS_WITH_FIXES = ("json", "sarif", "html")
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class Fixer:
    def __init__(self, arguments: argparse.Namespace, delivery: Delivery, baseline: BaselineUse) -> None:
        self._applies, self._is_dry = arguments.fix or arguments.diff, arguments.diff
        self._allows_unsafe, self._delivery, self._baseline = arguments.unsafe_fixes, delivery, baseline
        if self._is_dry and arguments.write_baseline:
            raise UsageError("--diff writes nothing, so it cannot go with --write-baseline")
        is_asked_for = self._applies or self._allows_unsafe
        has_room = any(map(delivery.uses, FORMATS_WITH_FIXES))
        self.request = Fixing(is_asked_for) if is_asked_for or has_room else None
        self._files = Files()
        self._applied: list[Finding] = []
        self._refused: dict[object, str] = {}
        """By the text that a repair would write, what to tell the user."""
        self._unsafe: set[object] = set()

    def fixed(self, checked: list[Checked], targets: Targets) -> list[Checked]:
        """The results for the files as they are on disk afterwards."""
        latest = checked
        for _ in range(_MOST_ROUNDS if self._applies else 0):
            with overlaid(self._files.texts):  # The baseline knows a finding by its line's text.
                chosen = list(self._chosen(latest, targets))
            if not chosen:
                break
            if edited := self._accepted(chosen, targets):
                self._files.texts |= edited
                latest = targets.checked_with(self._files.texts, edited)
        if self._is_dry:
            self._delivery.print_instead(self._diff())
            return checked
        unwritten = [file for file in list(self._files.texts) if not self._write(file)]
        for file in self._files.texts:
            linecache.checkcache(file)
        return targets.checked_with(self._files.texts, unwritten) if unwritten else latest

    def show_remarks(self) -> None:
        lines = []
        for finding in self._applied:
            assert finding.fix is not None
            head = "would fix" if self._is_dry else "fixed"
            where = f" at {position(finding.location)}" if finding.location else ""
            lines.append(
                Text.assemble(
                    (f"{head}[{finding.rule}]", "bold green"), printable(f"{where}: {headline(finding.fix)}")
                )
            )
            lines.append(Text(f"  {finding.fix.evidence}", "dim"))
        lines += [
            Text.assemble(("not fixed: ", "bold"), printable(each))
            for each in dict.fromkeys(self._refused.values())
        ]
        if self._applies:
            summary = counted(len(self._applied), "repair") if self._applied else "no repair"
            summary = f"{summary} to apply" if self._is_dry else f"applied {summary}"
            summary += f" in {counted(len(self._files.texts), 'file')}" * bool(self._applied)
            more = f"; --unsafe-fixes has {len(self._unsafe)}{' more' * bool(self._applied)}" * bool(
                self._unsafe
            )
            show(Text("\n").join([Text(), *lines, Text(summary + more, "bold")]), sys.stderr)

    def _chosen(self, checked: Sequence[Checked], targets: Targets) -> Iterator[Finding]:
        """Those that touch no line of an earlier one. The others come again in the next round."""
        taken: list[Edit] = []
        self._unsafe = set()
        for finding in (
            each for one in checked for each in self._baseline.without_known(one.report).findings
        ):
            if (fix := finding.fix) is None or _identity(fix) in self._refused:
                continue
            if fix.applicability == "unsafe" and not self._allows_unsafe:
                self._unsafe.add(_identity(fix))
                continue
            try:
                if not all(targets.may_edit(Path(file)) for file, _ in fix.digests):
                    raise CannotEdit("it is not one of the project's own files")
                self._files.check(fix)
            except CannotEdit as reason:
                self._refused[_identity(fix)] = f"{display_path(fix.digests[0][0])}, as {reason}"
                continue
            new = [each for each in fix.edits if each not in taken]
            if new and not any(_touch(each, other) for each in new for other in taken):
                taken += new
                yield finding

    def _accepted(self, chosen: list[Finding], targets: Targets) -> dict[str, str]:
        """The texts with the repairs that hold for every target. After an objection, one is tried alone."""
        accepted: dict[str, str] = {}
        while chosen:
            edited = self._files.with_fixes(each.fix for each in chosen if each.fix)
            objections = targets.objections(self._files.texts | accepted, edited)
            doubted = [each for each in chosen if not objections.keys().isdisjoint(_files_of(each))]
            passed = [each for each in chosen if each not in doubted]
            self._applied += passed
            accepted |= self._files.with_fixes(each.fix for each in passed if each.fix)
            if len(doubted) == 1 and (fix := doubted[0].fix):
                reason = next(objections[file] for file in _files_of(doubted[0]) if file in objections)
                where = position(doubted[0].location) if doubted[0].location else fix.title
                self._refused[_identity(fix)] = f"{where}, as {reason}"
            chosen = [
                each for each in doubted[: len(doubted) > 1] if accepted.keys().isdisjoint(_files_of(each))
            ]
        return accepted

    def _write(self, file: str) -> bool:
        try:
            self._files.write(file)
        except CannotEdit as reason:
            self._refused[file] = f"{display_path(file)}, as {reason}"
            self._applied = [each for each in self._applied if file not in _files_of(each)]
            del self._files.texts[file]
            return False
        return True

    def _diff(self) -> Text:
        diff = "".join(
            unified_diff(display_path(file), *self._files.as_stored(file))
            for file in sorted(self._files.texts)
        )
        lines = diff.removesuffix("\n").split("\n") if diff else []
        return Text("\n").join(Text(each, _DIFF_STYLES.get(each[:1], "")) for each in lines)


def _identity(fix: Fix) -> object:
    """The same in a later round, in which its lines may have moved."""
    return fix.title, tuple((each.file, each.column, each.text) for each in fix.edits)


def _files_of(finding: Finding) -> list[str]:
    return [file for file, _ in finding.fix.digests] if finding.fix else []


def _touch(first: Edit, second: Edit) -> bool:
    return first.file == second.file and first.line <= second.end_line and second.line <= first.end_line
