"""`--baseline` and `--write-baseline`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.text import Text

from fxlint.cli.execution import Checked
from fxlint.cli.job import Job
from fxlint.cli.output import OutputFile
from fxlint.cli.streams import show
from fxlint.config import COMMENT_RULES
from fxlint.errors import UsageError
from fxlint.report.baseline import Baseline, read_baseline
from fxlint.report.result import Report
from fxlint.report.source import display_path, printable
from fxlint.rules._comments import UNUSED, every_rule
from fxlint.settings import Project
from fxlint.spelling import counted


class BaselineUse:
    """The baseline of one run. A broken one is refused before any work is done."""

    def __init__(self, arguments: argparse.Namespace, project: Project) -> None:
        self._root = project.root
        written, read = arguments.write_baseline, arguments.baseline
        if arguments.no_baseline and (written or read):
            raise UsageError("--no-baseline cannot go with --baseline or --write-baseline")
        if written and read and _path(written) != _path(read):
            raise UsageError("--baseline and --write-baseline name different files; give one of them")
        if "" in (written, read):
            raise UsageError("the baseline's name is empty")
        self.file = _path(written or read) if written or read else project.options.baseline
        if arguments.no_baseline:
            self.file = None
        self._output = OutputFile(written, arguments.targets, "baseline") if written else None
        self._baseline = read_baseline(self.file, may_be_new=bool(written)) if self.file else None
        self.remark = ""

    def apply(
        self, checked: Sequence[Checked], *, judged_comments: bool, is_whole_project: bool = False
    ) -> list[Report]:
        """Write the baseline if that was asked for, and take what it holds out of the reports."""
        if self._baseline is None:
            return [each.report for each in checked]
        name = display_path(str(self.file))
        if self._output is None:
            self.remark = self._remark_on_gone(self._baseline, checked, name)
        elif failed := sum(each.report.status == "failed" for each in checked):
            self.remark = f"did not write {name}, as {counted(failed, 'target')} could not be checked"
        else:
            self._baseline = self._updated(self._baseline, checked, judged_comments, is_whole_project)
            self._output.write(self._baseline.to_json())
            self.remark = f"wrote {counted(self._baseline.size, 'finding')} to {name}"
        return [self.without_known(each.report) for each in checked]

    def without_known(self, report: Report) -> Report:
        return self._baseline.subtracted_from(report, self._root) if self._baseline else report

    def show_remark(self) -> None:
        if self.remark:
            show(Text.assemble(("baseline: ", "bold"), printable(self.remark)), sys.stderr)

    def _updated(
        self, baseline: Baseline, checked: Sequence[Checked], judged_comments: bool, is_whole_project: bool
    ) -> Baseline:
        """Only a run of the whole project drops the entries of the targets that it did not check."""
        if is_whole_project:
            keys = {each.job.key for each in checked if each.job}
            baseline = replace(
                baseline, targets={key: baseline.targets[key] for key in keys & {*baseline.targets}}
            )
        for each in checked:
            if each.job and not each.report.skipped:
                rules = _rules_run(each.job) - (set() if judged_comments else {UNUSED.name})
                baseline = baseline.with_target(each.job.key, each.report, self._root, rules)
        return baseline

    def _remark_on_gone(self, baseline: Baseline, checked: Sequence[Checked], name: str) -> str:
        gone = sum(
            baseline.count_gone(
                each.job.key, each.report, self._root, _rules_run(each.job) - {*COMMENT_RULES}
            )
            for each in checked
            if each.job and each.report.status == "complete"
        )
        if not gone:
            return ""
        return f"{counted(gone, 'finding')} in {name} no longer came up; --write-baseline tidies it"


def _path(name: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(name)))


def _rules_run(job: Job) -> set[str]:
    return {rule for rule in every_rule() if job.options.selects(rule)}
