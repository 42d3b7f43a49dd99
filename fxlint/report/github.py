"""Annotations for GitHub Actions, and the summary of the step."""

from __future__ import annotations

import html
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fxlint.errors import UsageError
from fxlint.finding import Location
from fxlint.report.entries import (
    FAILED,
    UNCHECKED,
    Entry,
    anchor,
    entries_of,
    repository_path,
    repository_root,
)
from fxlint.report.result import Report
from fxlint.report.source import portable_position, printable, printable_lines
from fxlint.report.text import render_error, render_finding, render_summary
from fxlint.spelling import counted

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_SIGNS = {"error": "❌", "warning": "⚠️", "note": "ℹ️"}
# GitHub's limits, for one step.
_MAX_ANNOTATIONS_OF_A_KIND = 10
_MAX_MESSAGE = 4096
_MAX_SUMMARY_BYTES = 1 << 20


def format_github(reports: Sequence[Report], root: Path) -> str:
    """Workflow commands, then the closing summary for the log."""
    repository = repository_root(root)
    entries = _by_urgency(entries_of(reports))
    lines = [_annotation(entry, root, repository) for entry in entries]
    kinds = Counter(entry.severity for entry in entries)
    if gaps := sum(entry.name == UNCHECKED for entry in entries):
        # It comes first, so that it is among the ten that are shown.
        message = f"{counted(gaps, 'place')} went unchecked, so there may be more than is reported."
        lines.insert(0, _command("warning", {"title": "fxlint: partial result"}, message))
        kinds["warning"] += 1
    if any(count > _MAX_ANNOTATIONS_OF_A_KIND for count in kinds.values()):
        lines.append("GitHub shows ten annotations of each kind; the job's summary lists the rest too.")
    return "\n".join([*lines, render_summary(reports).plain])


def write_step_summary(reports: Sequence[Report], root: Path) -> None:
    """Add the report to the file that `$GITHUB_STEP_SUMMARY` names, if it names one."""
    if not (file := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with open(file, "ab") as stream:
            room = _MAX_SUMMARY_BYTES - os.fstat(stream.fileno()).st_size
            stream.write(_step_summary(reports, root, room))
    except OSError as error:
        raise UsageError(
            f"cannot write to `{file}`, which GITHUB_STEP_SUMMARY names: {error.strerror or error}"
        ) from None


def _by_urgency(entries: list[Entry]) -> list[Entry]:
    kinds = list(_COMMANDS)
    return sorted(
        entries, key=lambda each: (kinds.index(each.severity), each.name != FAILED, each.name == UNCHECKED)
    )


def _annotation(entry: Entry, root: Path, repository: Path) -> str:
    properties: dict[str, object] = {}
    if location := anchor(entry, root, repository):
        properties = {"file": repository_path(location.file, repository), **_span(location)}
    properties["title"] = f"fxlint: {entry.name}"
    return _command(_COMMANDS[entry.severity], properties, "\n".join(_story(entry, repository)))


def _span(location: Location) -> dict[str, int]:
    if location.end_line not in (None, location.line):
        return {"line": location.line, "endLine": location.end_line}  # Columns need a single line.
    if location.column is None:
        return {"line": location.line}
    last = max(location.column, (location.end_column or 0) - 1)
    return {"line": location.line, "col": location.column, "endColumn": last}


def _story(entry: Entry, repository: Path) -> Iterator[str]:
    # The log shows the message alone, so it repeats the place and the rule.
    where = f"{portable_position(entry.location, repository)}: " if entry.location else ""
    yield f"{where}[{entry.name}] {entry.message}"
    if (finding := entry.finding) is None:
        return
    if finding.location and finding.location != entry.location:
        yield f"inside a dependency, at {portable_position(finding.location, repository)}"
    if finding.help:
        yield f"help: {finding.help}"
    for step in finding.steps:
        at = f" ({portable_position(step.location, repository)})" if step.location else ""
        yield f"{step.role}: {step.message}{at}"
    if finding.condition:
        yield f"happens: {finding.condition}"
    yield from (f"note: {note}" for note in finding.notes)


def _command(name: str, properties: dict[str, object], message: str) -> str:
    message = printable_lines(message)
    if len(units := message.encode("utf-16-le")) > 2 * _MAX_MESSAGE:
        message = units[: 2 * (_MAX_MESSAGE - 1)].decode("utf-16-le", "ignore") + "…"
    pairs = ",".join(f"{key}={_escaped(printable(str(value)), ':,')}" for key, value in properties.items())
    return f"::{name} {pairs}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    return text.translate({ord(sign): f"%{ord(sign):02X}" for sign in f"%\r\n{also}"})


def _step_summary(reports: Sequence[Report], root: Path, room: int) -> bytes:
    """At most `room` bytes, since GitHub drops the whole of a summary that is too long."""
    repository = repository_root(root)
    entries = _by_urgency(entries_of(reports))
    parts = [f"\n## fxlint\n\n{_fenced(render_summary(reports).plain)}\n\n".encode()]
    room -= len(parts[0]) + len(_left_out(len(entries)))
    if room < 0:
        return b""
    for count, entry in enumerate(entries):
        section = _section(entry, repository).encode()
        if (room := room - len(section)) < 0:
            return b"".join([*parts, _left_out(len(entries) - count)])
        parts.append(section)
    return b"".join(parts)


def _left_out(count: int) -> bytes:
    return f"**{count:,} more did not fit here; the log lists them.**\n".encode()


def _section(entry: Entry, repository: Path) -> str:
    """Markdown is not read inside an HTML line or a fence, so no text of the user's can become markup."""
    headline, _, rest = entry.message.partition("\n")
    where = portable_position(entry.location, repository) if entry.location else ""
    words = [_SIGNS[entry.severity], f"<b>{entry.name}</b>", where and f"<code>{html.escape(where)}</code>"]
    words.append(re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(printable(headline))))
    title = " ".join(filter(None, words))
    if entry.finding:
        body = render_finding(entry.finding)
    elif rest or (entry.name == FAILED and entry.location):
        body = render_error(entry.message, entry.location)
    else:
        return f"<p>{title}</p>\n\n"
    return f"<details><summary>{title}</summary>\n\n{_fenced(body.plain)}\n\n</details>\n\n"


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
