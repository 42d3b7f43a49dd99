"""Which classes and functions a run analysed, and which it skipped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlint.report.data import ReportData
from fxlint.report.source import display_path, is_generated
from fxlint.source.syntax import is_dependency

_MOST_LISTED = 8


@dataclass(frozen=True)
class Skipped:
    target: str
    reason: str
    """In words that others may share."""
    detail: str = ""

    @property
    def full_reason(self) -> str:
        return self.detail or self.reason


@dataclass(frozen=True)
class Coverage:
    analysed: list[str]
    skipped: list[Skipped]
    in_part: int
    """How many of the analysed targets have something unchecked."""

    @property
    def sentence(self) -> str:
        total = len(self.analysed) + len(self.skipped)
        text = f"analysed {len(self.analysed):,} of {total:,} classes and functions"
        text += f", {self.in_part:,} of them in part" if self.in_part else ""
        return text + (f"; {len(self.skipped):,} skipped" if self.skipped else "")

    @property
    def by_reason(self) -> dict[str, list[str]]:
        """The skipped targets, with the commonest reason first."""
        groups: dict[str, list[str]] = {}
        for each in self.skipped:
            groups.setdefault(each.reason, []).append(each.target)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def coverage_of(reports: Sequence[ReportData]) -> Coverage:
    analysed, skipped, in_part = set[str](), {}, set[str]()
    for report in reports:
        name = report.definition or report.target
        if report.skipped:
            skipped[name] = Skipped(name, report.skipped, report.unchecked[0].detail.partition(": ")[2])
        elif report.error is not None:
            skipped[name] = Skipped(name, "it failed", report.error.partition("\n")[0])
        else:
            analysed.update(filter(None, [report.definition]), _inside(report))
            in_part.update([name] * bool(report.unchecked))
    left = [each for name, each in skipped.items() if name not in analysed]
    return Coverage(sorted(analysed), left, len(in_part))


def is_sweep(reports: Sequence[ReportData]) -> bool:
    return any(report.is_swept for report in reports)


def is_large(reports: Sequence[ReportData]) -> bool:
    """Whether a line for each target would bury the findings."""
    return len(reports) > _MOST_LISTED and is_sweep(reports)


def _inside(report: ReportData) -> list[str]:
    return [
        f"{display_path(file)}:{name}"
        for file, name in report.reached
        if name.isidentifier() and (report.is_swept or not (is_dependency(file) or is_generated(file)))
    ]
