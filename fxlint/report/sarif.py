"""SARIF 2.1.0, within what GitHub's code scanning accepts."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fxlint._version import __version__
from fxlint.finding import Edit, Finding, Fix, Location
from fxlint.report.entries import (
    FAILED,
    UNCHECKED,
    Entry,
    anchor,
    entries_of,
    repository_path,
    repository_root,
)
from fxlint.report.fingerprint import fingerprint
from fxlint.report.fixes import headline
from fxlint.report.result import Report
from fxlint.report.source import is_generated, json_text, package_path, portable_position, printable_lines
from fxlint.rules._comments import every_rule
from fxlint.source.syntax import is_dependency, source_lines

Json = dict[str, Any]

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_FINGERPRINT = "fxlint/v1"
_MAX_DESCRIPTION = 1024
_BASES = {
    "%SRCROOT%": {"description": {"text": "The top of the repository."}},
    "SITEPACKAGES": {"description": {"text": "The directory of the installed Python packages."}},
}
# Code scanning makes no alert of a notification, so these are results too: else a gap would read as clean.
_OTHER_RULES = {
    FAILED: (
        "A target that could not be checked.",
        "The target could not be loaded, built or run, so nothing is known of its hazards.",
    ),
    UNCHECKED: (
        "A part of the program that was not analysed.",
        "An op without a model, a branch that was not followed or a value that left for plain Python "
        "may hide a hazard. With `--strict` it fails the check.",
    ),
}


def format_sarif(reports: Sequence[Report], root: Path) -> str:
    entries = entries_of(reports)
    rules = _rules({entry.name for entry in entries})
    writer = _Writer(root, [rule["id"] for rule in rules])
    run = {
        "tool": {"driver": {"name": "fxlint", "version": __version__, "rules": rules}},
        "invocations": [
            {
                "executionSuccessful": all(report.error is None for report in reports),
                "toolExecutionNotifications": [
                    writer.notification(entry) for entry in entries if entry.name in (FAILED, UNCHECKED)
                ],
            }
        ],
        "originalUriBaseIds": _BASES,
        "columnKind": "unicodeCodePoints",
        "results": [writer.result(entry) for entry in entries],
        "properties": {"targets": [_target(report) for report in reports]},
    }
    return json_text({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})


def _target(report: Report) -> Json:
    return {
        "target": report.target,
        "status": report.status,
        "provenSafe": report.proven_safe,
        "suppressed": report.suppressed,
        "baselined": report.baselined,
        "inferredInputs": list(report.inferred),
        "inferredInit": list(report.inferred_init),
        "assumptions": list(report.assumptions),
    }


def _rules(used: set[str]) -> list[Json]:
    texts = {name: (rule.summary, rule.explanation) for name, rule in every_rule().items()} | _OTHER_RULES
    texts |= {name: (name, name) for name in sorted(used - texts.keys())}
    return [_rule(name, *text) for name, text in texts.items()]


def _rule(name: str, summary: str, explanation: str) -> Json:
    first_paragraph = re.sub(r"\A#.*\n+", "", explanation).partition("\n\n")[0]
    page = f"{summary}\n\n{explanation}"
    return {
        "id": name,
        "name": name.title().replace("-", ""),
        "shortDescription": {"text": summary},
        "fullDescription": {"text": " ".join(first_paragraph.split())[:_MAX_DESCRIPTION]},
        "help": {"text": re.sub(r"(?m)^(## |```\w*\n?)", "", page), "markdown": page},
        "defaultConfiguration": {"level": {FAILED: "error", UNCHECKED: "note"}.get(name, "warning")},
        "properties": {"tags": ["correctness", "numerical"]},
    }


class _Writer:
    def __init__(self, root: Path, rules: list[str]) -> None:
        self._root = root
        self._repository = repository_root(root)
        self._rules = rules
        self._seen: Counter[str] = Counter()

    def notification(self, entry: Entry) -> Json:
        return {
            "level": "error" if entry.name == FAILED else "warning",
            "message": _message(entry.message),
            "locations": [self._location(entry.location)] if entry.location else [],
        }

    def result(self, entry: Entry) -> Json:
        # Code scanning rejects the whole file for one result without a place.
        place = anchor(entry, self._root, self._repository) or entry.location
        place = place or Location(str(self._root / "pyproject.toml"), 1)
        result: Json = {
            "ruleId": entry.name,
            "ruleIndex": self._rules.index(entry.name),
            "level": entry.severity,
            "message": _message("\n".join(self._story(entry, place))),
            "locations": [self._location(place)],
            "partialFingerprints": {_FINGERPRINT: self._fingerprint(entry, place)},
            "properties": {"targets": list(entry.targets)},
        }
        if (finding := entry.finding) is None:
            return result
        details = {"phase": finding.phase, "dtype": finding.dtype, "module": finding.module}
        result["properties"] |= {key: value for key, value in details.items() if value}
        result["properties"]["confirmed"] = finding.confirmed
        if finding.location and finding.location != place:
            result["relatedLocations"] = [{"id": 1, **self._location(finding.location, finding.message)}]
        if finding.fix:
            result["fixes"] = [self._fix(finding.fix)]
        if len(flow := self._flow(finding, place)) > 1:
            result["codeFlows"] = [{"threadFlows": [{"locations": flow}]}]
        return result

    def _fix(self, fix: Fix) -> Json:
        def replacement(edit: Edit) -> Json:
            span = Location(edit.file, edit.line, edit.column, edit.end_line, edit.end_column)
            return {"deletedRegion": _region(span), "insertedContent": {"text": edit.text}}

        changes = [
            {
                "artifactLocation": self._artifact(file),
                "replacements": [replacement(each) for each in fix.edits if each.file == file],
            }
            for file, _ in fix.digests
        ]
        return {
            "description": _message(f"{headline(fix)}; {fix.evidence}"),
            "artifactChanges": changes,
            "properties": {"applicability": fix.applicability},
        }

    def _story(self, entry: Entry, place: Location) -> Iterator[str]:
        yield entry.message
        fault = entry.finding.location if entry.finding else entry.location
        if fault and fault != place:
            yield f"This is at {portable_position(fault, self._repository)}."
        if finding := entry.finding:
            yield from (f"{step.role}: {step.message}" for step in finding.steps if step.location is None)
            if finding.condition:
                yield f"happens: {finding.condition}"
            yield from (f"note: {note}" for note in finding.notes)
            if finding.help:
                yield f"help: {finding.help}"

    def _fingerprint(self, entry: Entry, place: Location) -> str:
        finding = entry.finding or Finding(entry.name, entry.severity, "", "", place)
        digest = fingerprint(finding, self._root)
        self._seen[digest] += 1
        return f"{digest}:{self._seen[digest]}"

    def _flow(self, finding: Finding, place: Location) -> list[Json]:
        """The causes, the fault and the effects. An input has no line, so it is told at the result's."""

        def steps(role: str) -> list[tuple[Location, str]]:
            return [(step.location or place, step.message) for step in finding.steps if step.role == role]

        fault = finding.location or place
        call = [(place, f"this calls {fault.function or 'the dependency'}")] if fault != place else []
        links = [*call, *steps("cause"), (fault, finding.message), *steps("effect")]
        return [{"location": self._location(*link)} for link in links]

    def _location(self, location: Location, message: str | None = None) -> Json:
        physical = {"artifactLocation": self._artifact(location.file), "region": _region(location)}
        described: Json = {"physicalLocation": physical}
        if location.function not in (None, "<module>"):
            described["logicalLocations"] = [{"fullyQualifiedName": location.function, "kind": "function"}]
        return described | ({"message": _message(message)} if message else {})

    def _artifact(self, file: str) -> Json:
        if path := repository_path(file, self._repository):
            return {"uri": quote(os.fsencode(path)), "uriBaseId": "%SRCROOT%"}
        if is_dependency(file):
            return {"uri": quote(os.fsencode(package_path(file))), "uriBaseId": "SITEPACKAGES"}
        return {"uri": quote(file) if is_generated(file) else Path(os.path.abspath(file)).as_uri()}


def _region(location: Location) -> Json:
    ends = {"startColumn": location.column, "endLine": location.end_line, "endColumn": location.end_column}
    region: Json = {"startLine": max(location.line, 1), **{key: end for key, end in ends.items() if end}}
    # A viewer has the repository's files, but not those of a dependency.
    if is_dependency(location.file) and (lines := list(source_lines(location).values())):
        if location.end_column:
            lines[-1] = lines[-1][: location.end_column - 1]
        lines[0] = lines[0][(location.column or 1) - 1 :]
        region["snippet"] = {"text": "\n".join(lines)}
    return region


def _message(text: str) -> Json:
    """Even in plain text, SARIF reads `{0}` as a placeholder and `[a](b)` as a link."""
    text = re.sub("[{}]", r"\g<0>\g<0>", printable_lines(text))
    return {"text": re.sub(r"[][\\]", r"\\\g<0>", text) if "](" in text else text}
