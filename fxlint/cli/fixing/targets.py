"""What `--fix` asks of the things that were checked."""

from __future__ import annotations

import ast
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from fxlint.cli.execution import Checked, checked_from
from fxlint.cli.job import Job, Outcome
from fxlint.cli.process.pool import Pool
from fxlint.cli.script_job import run_script
from fxlint.cli.script_request import ScriptRequest
from fxlint.cli.sweep.driver import Sweep
from fxlint.fixes.request import Fixing
from fxlint.fixes.scripts import with_fixes
from fxlint.report.result import Report
from fxlint.source.edits import text_of
from fxlint.source.frames import is_installed
from fxlint.source.overlay import Texts, overlaid


class Targets(Protocol):
    def may_edit(self, file: Path) -> bool: ...

    def objections(self, texts: Texts, edited: Texts) -> dict[str, str]:
        """For each file of `edited`, why some target that runs through it cannot have the edit."""

    def checked_with(self, texts: Texts, changed: Collection[str]) -> list[Checked]:
        """All results, those for the targets that run through the changed files anew."""


class SweptTargets:
    def __init__(self, sweep: Sweep, pool: Pool) -> None:
        self._sweep, self._pool = sweep, pool
        self.may_edit = sweep.may_edit

    def objections(self, texts: Texts, edited: Texts) -> dict[str, str]:
        asked = self._reaching(edited, texts)
        jobs = [
            replace(job, fixing=Fixing(True, texts, {each: edited[each] for each in files}))
            for job, files in asked
        ]
        found: dict[str, str] = {}
        for (job, files), outcome in zip(asked, self._pool.run(jobs), strict=True):
            failure = (
                outcome.report.error and f"it could not be checked: {outcome.report.error.splitlines()[0]}"
            )
            if reason := failure or (outcome.objection if isinstance(outcome, Outcome) else None):
                found |= dict.fromkeys(files, f"for {job.label}, {reason}")
        return found

    def checked_with(self, texts: Texts, changed: Collection[str]) -> list[Checked]:
        # Even a target that runs through no edit has lines that may have moved.
        jobs = [
            replace(job, fixing=Fixing(True, texts))
            for job in self._jobs()
            if self._files_of(job) & {*changed}
        ]
        outcomes = (
            each if isinstance(each, Outcome) else Outcome(each.report) for each in self._pool.run(jobs)
        )
        return self._sweep.again([checked_from(job, each) for job, each in zip(jobs, outcomes, strict=True)])

    def _jobs(self) -> Sequence[Job]:
        return [each.job for each in self._sweep.ran if each.job and each.report.error is None]

    def _definitions_of(self, job: Job) -> set[tuple[str, str]]:
        report = next(each.report for each in self._sweep.ran if each.job is job)
        return {(os.path.realpath(file), name) for file, name in report.reached}

    def _files_of(self, job: Job) -> set[str]:
        own = [os.path.realpath(job.address.file)] if job.address.file else []
        return {*own, *(file for file, _ in self._definitions_of(job))}

    def _reaching(self, edited: Texts, texts: Texts) -> list[tuple[Job, set[str]]]:
        with overlaid(texts):
            changed = {
                (file, name) for file, text in edited.items() for name in _changed_in(text_of(file), text)
            }
        found = [(job, {file for file, _ in self._definitions_of(job) & changed}) for job in self._jobs()]
        return [(job, files) for job, files in found if files]


def _changed_in(old: str, new: str) -> set[str]:
    """The names of the top-level classes and functions that differ."""
    before, after = (
        {(getattr(each, "name", ""), ast.dump(each)) for each in ast.parse(text).body} for text in (old, new)
    )
    return {name for name, _ in after - before}


class Script:
    """A repair has been tried on the whole script, so no other target can object."""

    def __init__(self, job: Job, request: ScriptRequest, root: Path) -> None:
        self._job, self._request, self._root = job, request, root

    def may_edit(self, file: Path) -> bool:
        roots = [self._root, *([self._job.address.file.parent] if self._job.address.file else [])]
        return not is_installed(file) and any(file.is_relative_to(each.resolve()) for each in roots)

    def objections(self, texts: Texts, edited: Texts) -> dict[str, str]:
        return {}

    def checked_with(self, texts: Texts, changed: Collection[str]) -> list[Checked]:
        return [Checked(self._job, with_fixes(self._run(texts), texts, self._run))]

    def _run(self, texts: Texts) -> Report:
        return run_script(replace(self._request, fixing=Fixing(True, texts)), self._job.timeout)
