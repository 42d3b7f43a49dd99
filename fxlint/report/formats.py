"""The report formats by name. Each is imported when it is first used."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fxlint.report.result import Report

FORMATS = ("text", "json", "concise", "sarif", "github", "html")


def render(name: str, reports: Sequence[Report], root: Path) -> str:
    """The whole report, without colour or a final newline. `root` is the project's directory."""
    match name:
        case "text":
            from fxlint.report.text import render_reports

            return render_reports(reports).plain
        case "json":
            from fxlint.report.json_format import format_json

            return format_json(reports)
        case "concise":
            from fxlint.report.concise import render_concise

            return render_concise(reports).plain
        case "sarif":
            from fxlint.report.sarif import format_sarif

            return format_sarif(reports, root)
        case "github":
            from fxlint.report.github import format_github

            return format_github(reports, root)
        case "html":
            from fxlint.report.html.page import format_html

            return format_html(reports, root)
    raise ValueError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
