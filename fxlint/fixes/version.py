"""One version of a program's source, with what the linter and the search find in it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

from fxlint.analysis.engine.paths import Exploration
from fxlint.analysis.result import Analysis
from fxlint.capture.core.program import Program
from fxlint.config import COMMENT_RULES, Options
from fxlint.finding import Finding
from fxlint.linter import lint
from fxlint.repairs.choosing import proposals_for
from fxlint.repairs.proposal import Proposal
from fxlint.rules._findings import Flagged, flagged_alarms, flagged_in
from fxlint.source.edits import earlier_lines
from fxlint.source.overlay import Texts
from fxlint.witness.budgets import Budget
from fxlint.witness.result import Witness
from fxlint.witness.search import Key, find_witnesses, key_of, suspects_in

_RUNS, _SECONDS = 400, 4.0
"""What the search for one finding may take. A small program counts only runs, as every machine does alike."""


class Version:
    """Make it, and use it, under the overlay of its texts."""

    def __init__(self, program: Program, options: Options, texts: Texts, originals: Texts) -> None:
        """`originals` has the texts before any edit of this trial."""
        self.program, self.options, self.texts = program, options, texts
        self._lines = {file: earlier_lines(originals[file], text) for file, text in texts.items()}
        explored: list[Exploration] = []
        self.report = lint(program, options, on_explored=explored.append)
        self.found = explored[0]
        self.warnings = [
            each
            for each in self.report.findings
            if each.severity != "note" and each.rule not in COMMENT_RULES
        ]

    def key(self, finding: Finding) -> Key:
        """The same for a finding in every version."""
        rule, file, line = key_of(finding)
        return rule, file, self._lines.get(os.path.realpath(file or ""), {}).get(line or 0, line)

    def proposals(self, finding: Finding) -> list[Proposal]:
        matches = [(each, path) for each, path in self._flagged if key_of(each.finding) == key_of(finding)]
        matches.sort(
            key=lambda each: (each[0].finding.column != finding.column, each[0].finding.severity == "note")
        )
        return proposals_for(*matches[0]) if matches else []

    def follows_from(self, finding: Finding, rules: Collection[str]) -> bool:
        """Whether one of its causes is on a line that has a warning of these rules."""
        lines = {(each.file, each.line) for each in self.warnings if each.rule in rules}
        causes = (each.location for each in finding.steps if each.role == "cause")
        return any(each and (each.file, each.line) in lines for each in causes)

    def witnesses(self, is_wanted: Callable[[Finding], bool], *, alone: bool = False) -> list[Witness]:
        suspects = suspects_in(self.found, lambda each: is_wanted(each.finding))
        budget = Budget(
            lambda runner: runner.runs + time.process_time() * self._runs_per_second,
            _RUNS,
            _RUNS / 2,
            4 * _RUNS,
        )
        return list(
            find_witnesses(
                self.program, self.found, self.options, suspects, replace(budget, wants_sole_cause=alone)
            ).values()
        )

    @cached_property
    def _runs_per_second(self) -> float:
        cost = self.found.paths[0].recording.cost
        return (
            0 if cost and cost.bytes < 1 << 22 and len(self.found.paths[0].values) < 500 else _RUNS / _SECONDS
        )

    @cached_property
    def _flagged(self) -> list[tuple[Flagged, Analysis]]:
        resized = [*self.found.larger_lengths, *self.found.other_batches.values()]
        flagged = [(each, path) for path in self.found.paths for each in flagged_in(path)]
        return flagged + [(each, path) for path in resized for each in flagged_alarms(path)]


def for_trials(options: Options) -> Options:
    """The cast to `dtype` is made once, so that every version runs the same model."""
    return replace(options, confirm=False if options.confirm is False else None, baseline=None, dtype=None)
