"""One line for each finding, in the form that editors and `grep` know."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from fxlint.report.entries import Entry, entries_of
from fxlint.report.result import Report
from fxlint.report.source import package_path, position, printable
from fxlint.report.text import STYLES, render_summary


def render_concise(reports: Sequence[Report]) -> Text:
    return Text("\n").join([*map(_line, entries_of(reports)), render_summary(reports)])


def _line(entry: Entry) -> Text:
    where = position(entry.location) if entry.location else printable(entry.targets[0] or "fxlint")
    message = " ".join(filter(None, map(str.strip, entry.message.splitlines())))
    if entry.location is None:
        message = message.removeprefix(f"{entry.targets[0]}: ")
    fault = entry.finding.location if entry.finding else None
    if fault and fault != entry.location:
        message += f" (in {package_path(fault.file)}:{fault.line})"
    label = (f"{entry.severity}[{entry.name}]", STYLES[entry.severity])
    return Text.assemble((where, "bold"), ": ", label, " ", printable(message))
