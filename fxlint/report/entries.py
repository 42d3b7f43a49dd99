"""The reports of a run as one flat list, for the formats that attach each entry to a line."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fxlint.finding import Finding, Location, Severity
from fxlint.report.causes import by_root_cause
from fxlint.report.result import Report
from fxlint.report.source import project_path
from fxlint.source.syntax import own_location

FAILED = "not-checked"
UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Entry:
    """A finding, a target that failed, or a part that went unchecked."""

    name: str
    """The rule, or one of this module's names for what is not a finding."""
    severity: Severity
    message: str
    location: Location | None
    """The user's own line, if there is one."""
    targets: tuple[str, ...]
    finding: Finding | None = None


def entries_of(reports: Sequence[Report]) -> list[Entry]:
    """What the text report shows. Whatever several targets share is listed once."""
    merged: dict[object, Entry] = {}
    for entry in (entry for report in by_root_cause(reports) for entry in _entries(report)):
        fault = entry.finding and (entry.finding.location, entry.finding.phase)
        key = (entry.name, entry.severity, entry.message, entry.location, fault)
        known = merged.setdefault(key, entry)
        merged[key] = replace(known, targets=tuple(dict.fromkeys(known.targets + entry.targets)))
    return list(merged.values())


def _entries(report: Report) -> Iterator[Entry]:
    targets = (report.target,)
    if report.error is not None:
        message = f"{report.target}: {report.error}" if report.target else report.error
        yield Entry(FAILED, "error", message, report.error_location, targets)
    for finding in report.shown:
        location = own_location(finding) or finding.location
        severity = "note" if finding.advisory else finding.severity
        yield Entry(finding.rule, severity, finding.message, location, targets, finding)
    for gap in report.unchecked:
        location = Location(gap.file, gap.line or 1) if gap.file else None
        yield Entry(UNCHECKED, "warning" if report.strict else "note", gap.detail, location, targets)


def repository_root(root: Path) -> Path:
    """GitHub wants paths from the top of the repository, of which the project may be one directory."""
    root = Path(os.path.realpath(root))
    for directory in (root, *root.parents):
        if os.path.exists(directory / ".git"):
            return directory
    workspace = os.environ.get("GITHUB_WORKSPACE")  # A checkout from an archive has no .git.
    if workspace and root.is_relative_to(os.path.realpath(workspace)):
        return Path(os.path.realpath(workspace))
    return root


def repository_path(file: str, repository: Path) -> str | None:
    """GitHub cannot annotate a symbolic link, so this is the path of the file that it points to."""
    real = project_path(os.path.realpath(file), repository) if os.path.islink(file) else None
    return real or project_path(file, repository)


def anchor(entry: Entry, root: Path, repository: Path) -> Location | None:
    """A line of the repository to attach an entry to: its own, a caller's, its target's or the config's."""
    callers = entry.finding.stack if entry.finding else ()
    for location in (entry.location, *callers):
        if location and repository_path(location.file, repository):
            return location
    files = [name for target in entry.targets for name in (target.rpartition(":")[0], target) if name]
    for file in (*files, *(os.path.join(root, name) for name in (*files, "pyproject.toml"))):
        if os.path.isfile(file) and repository_path(file, repository):
            return Location(os.path.abspath(file), 1)
    return None
