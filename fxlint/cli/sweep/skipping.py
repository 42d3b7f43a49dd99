"""Decides what becomes of the targets that a sweep found and could not analyse."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fxlint.cli.execution import Checked, checked_from, show_failure
from fxlint.cli.job import Job, Outcome
from fxlint.cli.sweep.obstacles import Obstacle
from fxlint.finding import Location, Unchecked
from fxlint.report.result import Report
from fxlint.targets.discovery.definitions import Definition

_real_path = cache(os.path.realpath)
_LONGEST_DETAIL = 300


def _reached_by(checked: Sequence[Checked]) -> set[tuple[str, str]]:
    return {(_real_path(file), name) for each in checked for file, name in each.report.reached}


def _identity_of(definition: Definition) -> tuple[str, str]:
    return _real_path(str(definition.file)), definition.name


def settled(checked: Sequence[Checked], definitions: Collection[Definition]) -> list[Checked]:
    """Such a target is dropped if it ran inside another. Otherwise it is skipped or, rarely, fails."""
    known = {_identity_of(each): (str(each.file), each.name) for each in definitions}
    results = []
    for each in _settled(checked):
        if each.report.is_swept:
            reached = frozenset(known[key] for key in _reached_by([each]) if key in known)
            each = replace(each, report=replace(each.report, reached=reached))
        results.append(each)
    for each in results:
        if each.job and each.job.is_found:
            show_failure(each.report, is_alone=len(results) == 1)
    return results


def left_to_callers(helper: Job) -> Checked:
    reason = "it is private, and no caller that was analysed reached it"
    return checked_from(helper, Outcome(Report(error=reason), Obstacle("arguments", reason)))


def skipped(report: Report, name: str, reason: str, file: Path, line: int | None = None) -> Report:
    headline, *lines = (report.error or reason).splitlines()
    notes = [each.removeprefix("note: ") for each in lines if each.startswith("note: ")]
    detail = "; ".join([headline, *notes])[:_LONGEST_DETAIL]
    place = report.error_location or Location(str(file), line or 1)
    place = place if _real_path(place.file) == _real_path(str(file)) else Location(str(file), line or 1)
    gap = Unchecked.at(place, "branch", f"all of `{name}`: {detail}")
    return replace(report, error=None, error_location=None, unchecked=(gap,), skipped=reason, is_swept=True)


def _settled(checked: Sequence[Checked]) -> Iterator[Checked]:
    reached, has_result = _reached_by(checked), any(each.report.error is None for each in checked)
    failed_files = set()
    for each in checked:
        sweep, obstacle = each.job and each.job.sweep, each.obstacle
        if not (each.job and sweep and sweep.definition and obstacle):
            yield each
            continue
        definition = sweep.definition
        if obstacle.kind == "no target" or _identity_of(definition) in reached:
            continue
        # Whoever names a file wants to hear that it is broken, or that none of its classes could be built.
        if sweep.is_named and obstacle.kind == "import":
            if sweep.file not in failed_files:
                failed_files.add(sweep.file)
                name = each.job.address.container
                yield replace(each, report=replace(each.report, target=name, definition=name))
        elif (
            sweep.is_named
            and definition.is_class
            and (obstacle.kind == "failure" or (obstacle.kind == "arguments" and not has_result))
        ):
            yield each
        elif definition.is_certain or obstacle.kind != "import":
            yield replace(
                each,
                report=skipped(each.report, definition.name, obstacle.reason, sweep.file, definition.line),
            )
