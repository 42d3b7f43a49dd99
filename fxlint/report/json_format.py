"""The JSON report. Other programs read it: add keys freely, and never rename one."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fxlint.finding import Bounds, Finding, Fix, Location, Unchecked
from fxlint.report.coverage import coverage_of
from fxlint.report.result import Report
from fxlint.report.source import display_path, json_text

SCHEMA = 1


def format_json(reports: Sequence[Report]) -> str:
    document = {
        "schema": SCHEMA,
        "coverage": _coverage(reports),
        "targets": [_target(report) for report in reports],
    }
    return json_text(document)


def _coverage(reports: Sequence[Report]) -> dict[str, Any]:
    coverage = coverage_of(reports)
    skipped = [{"target": each.target, "reason": each.full_reason} for each in coverage.skipped]
    return {"analysed": coverage.analysed, "skipped": skipped}


def _target(report: Report) -> dict[str, Any]:
    entry: dict[str, Any] = {"target": report.target, "status": report.status}
    if report.error is not None:
        entry["error"] = report.error
        entry["error_location"] = _location(report.error_location) if report.error_location else None
    return entry | {
        "unchecked": [_unchecked(gap) for gap in report.unchecked],
        "outputs": [_bounds(bounds) for bounds in report.outputs],
        "findings": [_finding(finding) for finding in report.findings],
        "assumptions": list(report.assumptions),
        "proven_safe": report.proven_safe,
        "inferred": list(report.inferred),
        "inferred_init": list(report.inferred_init),
        "suppressed": report.suppressed,
        "baselined": report.baselined,
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "phase": finding.phase,
        "message": finding.message,
        "help": finding.help,
        **_location(finding.location),
        "stack": [{"file": display_path(caller.file), "line": caller.line} for caller in finding.stack],
        "confirmed": finding.confirmed,
        "failure": finding.failure,
        "trigger": finding.trigger,
        "condition": finding.condition,
        "advisory": finding.advisory,
        "steps": [
            {"role": step.role, "message": step.message, **_location(step.location)} for step in finding.steps
        ],
        "notes": list(finding.notes),
        "module": finding.module,
        "dtype": finding.dtype,
        "fix": _fix(finding.fix) if finding.fix else None,
    }


def _fix(fix: Fix) -> dict[str, Any]:
    return {
        "applicability": fix.applicability,
        "title": fix.title,
        "choice": fix.choice,
        "evidence": fix.evidence,
        "edits": [asdict(edit) | {"file": display_path(edit.file)} for edit in fix.edits],
    }


def _location(location: Location | None) -> dict[str, Any]:
    if location is None:
        return {"file": None, "line": None, "column": None}
    return {"file": display_path(location.file), "line": location.line, "column": location.column}


def _unchecked(gap: Unchecked) -> dict[str, Any]:
    file = display_path(gap.file) if gap.file else None
    return {"kind": gap.kind, "detail": gap.detail, "file": file, "line": gap.line}


def _bounds(bounds: Bounds) -> dict[str, Any]:
    return {
        "min": _end(bounds.min),
        "max": _end(bounds.max),
        "nan": bool(bounds.nan),
        "inf": bool(bounds.inf),
    }


def _end(value: float | None) -> float | None:
    if isinstance(value, numbers.Integral):
        return int(value)  # A float cannot tell 2**63 - 1 from 2**63.
    return float(value) if value is not None and math.isfinite(value) else None
