"""The findings of a sweep by root cause. Many targets may reach one line, each with a story of its own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from fxlint.config import COMMENT_RULES
from fxlint.finding import SEVERITY_RANK, Finding, Location
from fxlint.report.coverage import is_sweep
from fxlint.report.data import ReportData
from fxlint.source.syntax import own_location

_Report = TypeVar("_Report", bound=ReportData)


@dataclass(frozen=True)
class RootCause(Generic[_Report]):
    finding: Finding
    """The gravest telling, and of those the most direct."""
    reports: list[_Report]
    """The first is the one that has this finding."""


def root_causes(reports: Sequence[_Report]) -> list[RootCause[_Report]]:
    """In the order of the source."""
    groups: dict[Hashable, list[tuple[Finding, _Report]]] = {}
    for report in reports:
        for finding in report.findings:
            groups.setdefault(_cause_of(finding), []).append((finding, report))
    causes = []
    for group in groups.values():
        group.sort(key=lambda each: (-SEVERITY_RANK[each[0].severity], each[0].advisory, len(each[0].stack)))
        alike = [
            report for each, report in group if (each.severity == "note") == (group[0][0].severity == "note")
        ]
        causes.append(RootCause(group[0][0], alike))
    return sorted(causes, key=lambda each: _position(each.finding))


def by_root_cause(reports: Sequence[_Report]) -> Sequence[_Report]:
    """The reports of a sweep, with each finding left only in the one that tells it best."""
    if not is_sweep(reports):
        return reports
    kept = {id(each.finding) for each in root_causes(reports)}
    return [replace(each, findings=tuple(f for f in each.findings if id(f) in kept)) for each in reports]


def _cause_of(finding: Finding) -> Hashable:
    if finding.location is None or finding.rule in COMMENT_RULES:
        return finding.rule, finding.location, finding.message
    return finding.rule, finding.file, finding.line, _position(finding)[:2]


def _position(finding: Finding) -> tuple[str, int, int]:
    place = own_location(finding) or finding.location or Location("", 0)
    return place.file, place.line, place.column or 0
