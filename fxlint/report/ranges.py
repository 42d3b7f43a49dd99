"""The table that `fxlint ranges` prints."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from itertools import groupby

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from fxlint.finding import Bounds, TensorRange
from fxlint.report.result import Report
from fxlint.report.source import display_path, printable
from fxlint.report.text import render_assumptions, render_unchecked

_HEADINGS = ("line", "expression", "type", "proven", "likely")
_MAX_EXPRESSION = 44
_LEGEND = (
    "proven: for every finite input and every value of the weights\n"
    "likely: under ordinary conditions\n"
    "     *: an exact value that the tensor takes for a reason"
)


def render_ranges(report: Report) -> Text:
    """One row for each tensor, in the order in which the program computes them."""
    blocks = _tables(report.ranges) or [Text("The target computes no tensors.")]
    if report.unchecked:
        blocks.append(render_unchecked(report.unchecked))
    footer = [Text(_LEGEND, "dim")] if report.ranges else []
    footer += render_assumptions(report.assumptions)
    return Text("\n\n").join([*blocks, Text("\n").join(footer)] if footer else blocks)


def format_bounds(bounds: Bounds) -> str:
    """Such as `[0, 1]`, `>= 0 or inf` or `finite`."""
    low = -math.inf if bounds.min is None else bounds.min
    high = math.inf if bounds.max is None else bounds.max
    if low > high:
        finite = None
    elif low == high:
        finite = _number(low)
    elif low == -math.inf:
        finite = "finite" if high == math.inf else f"<= {_number(high)}"
    else:
        finite = f">= {_number(low)}" if high == math.inf else f"[{_number(low)}, {_number(high)}]"
    parts = [finite, "inf" if bounds.inf else None, "NaN" if bounds.nan else None]
    return " or ".join(filter(None, parts)) or "empty"


def _tables(ranges: Sequence[TensorRange]) -> list[Text]:
    rows = [(item, _cells(item)) for item in ranges]
    widths = [max(map(cell_len, column)) for column in zip(_HEADINGS, *(row for _, row in rows), strict=True)]
    tables = []
    for (file, phase), section in groupby(rows, key=lambda row: (_file(row[0]), row[0].phase)):
        title = f"{printable(display_path(file))}, {phase} pass" if file else f"{phase} pass"
        lines = [Text(title, "bold"), Text(_aligned(_HEADINGS, widths), "dim")]
        for item, row in section:
            lines.append(Text(_aligned(row, widths), "yellow" if item.likely.nan or item.likely.inf else ""))
            lines += [Text(f"{'':{widths[0]}}    * {printable(value)}", "cyan") for value in item.specials]
        tables.append(Text("\n").join(lines))
    return tables


def _file(item: TensorRange) -> str | None:
    return item.location.file if item.location else None


def _cells(item: TensorRange) -> tuple[str, ...]:
    name = printable(" ".join(item.name.split()))
    if cell_len(name) > _MAX_EXPRESSION:
        name = set_cell_size(name, _MAX_EXPRESSION - 3) + "..."
    line = str(item.location.line) if item.location else ""
    kind = f"{item.dtype}[{','.join(item.shape)}]"
    return line, name, kind, format_bounds(item.proven), format_bounds(item.likely)


def _aligned(row: Sequence[str], widths: Sequence[int]) -> str:
    rest = (set_cell_size(cell, width) for cell, width in zip(row[1:], widths[1:], strict=True))
    return "  ".join([row[0].rjust(widths[0]), *rest]).rstrip()


def _number(value: float) -> str:
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if abs(value) >= 1e9:
        return f"{value:.4g}"
    if value == int(value):
        return str(int(value))
    # Whether a bound is 1 or just short of it is often the very question, so never round to a whole number.
    candidates = (f"{value:.{digits}g}" for digits in range(4, 18))
    return next(text for text in candidates if not float(text).is_integer())
