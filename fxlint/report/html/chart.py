"""The chart of each layer's range against the limits of its dtype."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from fxlint.config import COMMENT_RULES
from fxlint.domain.dtypes import DType, dtype_named
from fxlint.finding import Bounds, Finding, LayerRange
from fxlint.report.html.axis import Axis
from fxlint.report.html.blocks import Row, folded, hull
from fxlint.report.html.code import code_at
from fxlint.report.html.markup import Content, Html, tag
from fxlint.report.ranges import format_bounds
from fxlint.report.source import portable_position
from fxlint.spelling import counted, number

_TIGHT = 16
"""A likely range within this factor of the limit is drawn as a tight one."""
_KEY = {
    "likely": "likely",
    "tight": f"likely, within {_TIGHT}× of the limit",
    "proven": "proven",
    "beyond": "beyond the dtype",
}
_EXPLANATION = (
    "What each layer returns, and in italics its widest steps, on the path that the example takes. Proven "
    "ranges hold under the assumptions above, and likely ones under ordinary conditions. The scale is "
    "logarithmic on both sides of 0"
)


def draw_chart(layers: Sequence[LayerRange], findings: Mapping[str, Finding], root: Path) -> Html:
    """`findings` holds those that the page shows, by the id of their element."""
    axis = Axis.fitting(layers)
    chart = _Chart(axis, layers, findings, root)
    sections = [
        chart.section(block, list(rows)) for block, rows in groupby(folded(layers), lambda r: r.block)
    ]
    key = (tag("span", tag(f"i.{kind}"), text) for kind, text in _KEY.items())
    squeezed = ", and squeezed past the dashed lines." if axis.end > axis.knee else "."
    return tag(
        "div",
        tag("p.muted", _EXPLANATION, squeezed),
        tag("div.key", key),
        tag("div.chart", chart.heading(), sections, style=f"--grid:{_grid(axis)}"),
    )


class _Chart:
    def __init__(
        self, axis: Axis, layers: Sequence[LayerRange], findings: Mapping[str, Finding], root: Path
    ) -> None:
        self._axis = axis
        self._steps = {(layer.module, layer.location) for layer in layers if layer.inner}
        self._findings = {key: each for key, each in findings.items() if each.rule not in COMMENT_RULES}
        self._root = root

    def heading(self) -> Html:
        ticks = (tag("span", label, style=f"left:{at}%") for at, label in self._axis.ticks())
        cells = tag("span.name", "layer"), tag("span.depth"), tag("span.dtype", "dtype")
        return tag("div.row.axis", cells, tag("span.ticks", ticks), tag("span.values", "likely"))

    def section(self, block: str, rows: Sequence[Row]) -> Html:
        if not block:
            return tag("div", map(self._row, rows))
        depth = block.count(".") + 1
        copies = {tuple(layer.module.split(".")[:depth]) for row in rows for layer in row.layers}
        hint = f"{counted(len(copies), 'block')} drawn as one; open a row to see each"
        return tag("div.block", tag("div.title", tag("code", block), tag("span", hint)), map(self._row, rows))

    def _row(self, row: Row) -> Html:
        name = row.name or ("" if row.layers[0].inner else "block output" if row.block else "output")
        if len(row.layers) == 1:
            return tag("div.row", self._cells(name, row.layers))
        each = (tag("div.row", self._cells(layer.module, [layer])) for layer in row.layers)
        return tag("details", tag("summary.row", self._cells(name, row.layers)), tag("div.members", each))

    def _cells(self, name: str, layers: Sequence[LayerRange]) -> Iterator[Html]:
        layer = replace(
            layers[0],
            proven=hull([each.proven for each in layers]),
            likely=hull([each.likely for each in layers]),
        )
        where = portable_position(layer.location, self._root) if layer.location else None
        step = (layer.location and code_at(layer.location)) or "a step on the way" if layer.inner else None
        label = tag("span.step-name", name and f"{name}: ", tag("em", step)) if step else tag("span", name)
        yield tag("span.name", label, self._links(layers), title=where)
        yield tag("span.depth", self._by_depth(layers) if len(layers) > 1 else None)
        yield tag("span.dtype", layer.dtype)
        yield self._track(layer)
        yield tag(f"span.values.is-{_kind(layer)}", _briefly(layer.likely))

    def _links(self, layers: Sequence[LayerRange]) -> Iterator[Html]:
        """A finding is marked at its own step if that has a row, and else at its module's result."""
        here = {(layer.module, layer.location if layer.inner else None) for layer in layers}
        for element, finding in self._findings.items():
            step = (finding.module or "", finding.location)
            if (step if step in self._steps else (step[0], None)) in here:
                yield tag(f"a.flag.{finding.severity}", "!", href=f"#{element}", title=finding.rule)

    def _track(self, layer: LayerRange) -> Html:
        dtype = dtype_named(layer.dtype)
        words = (
            f"likely: {format_bounds(layer.likely)}\nproven: {format_bounds(layer.proven)}\n"
            f"{dtype.name}: {number(dtype.min)} to {number(dtype.max)}"
        )
        bars = [
            self._bar("beyond.low", 0, self._axis.percent(dtype.min)),
            self._bar("beyond.high", self._axis.percent(dtype.max), 100),
            self._bar("proven", *map(self._axis.percent, _ends(layer.proven, dtype))),
            self._bar(_kind(layer), *map(self._axis.percent, _ends(layer.likely, dtype))),
        ]
        return tag("span.track", bars, title=words, role="img", aria_label=words)

    def _bar(self, kind: str, start: float, end: float) -> Html:
        return tag(f"i.{kind}", style=f"left:{start}%;width:{max(end - start, 0):.2f}%")

    def _by_depth(self, layers: Sequence[LayerRange]) -> Html:
        """A bar for each block, as a share of the largest, which shows growth with depth."""
        sizes = [_magnitude(layer) for layer in layers]
        largest = max(sizes) or 1
        heights = [round(max(16 * size / largest, 1), 1) for size in sizes]
        bars = (
            tag(f"rect.{_kind(layer)}", x=position, y=round(16 - height, 1), width=0.8, height=height)
            for position, (layer, height) in enumerate(zip(layers, heights, strict=True))
        )
        words = (
            f"Likely size, block by block: {number(sizes[0])} in the first, {number(sizes[-1])} in the last"
        )
        box = f"0 0 {max(len(layers), 12)} 16"
        return tag("svg", tag("title", words), bars, viewBox=box, preserveAspectRatio="none", role="img")


def _ends(bounds: Bounds, dtype: DType) -> tuple[float, float]:
    return dtype.min if bounds.min is None else bounds.min, dtype.max if bounds.max is None else bounds.max


def _magnitude(layer: LayerRange) -> float:
    return max(map(abs, _ends(layer.likely, dtype_named(layer.dtype))))


def _kind(layer: LayerRange) -> str:
    return "tight" if _magnitude(layer) >= dtype_named(layer.dtype).max / _TIGHT else "likely"


def _briefly(bounds: Bounds) -> Content:
    low, high = (None if end is None else _rounded(end) for end in (bounds.min, bounds.max))
    if low is None or high is None:
        text = f"≥ {low}" if low else f"≤ {high}" if high else "full range"
    else:
        text = low if low == high else f"±{high}" if low == f"-{high}" else f"{low} to {high}"
    specials = [name for name, present in (("inf", bounds.inf), ("NaN", bounds.nan)) if present]
    return [text.replace("-", "−"), *(tag("b", name) for name in specials)]


def _rounded(value: float) -> str:
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value or 0:.3g}")


def _grid(axis: Axis) -> str:
    """The lines behind every track, as CSS background layers."""
    lines = [f"var(--tick) {at}% 0/1px 100% no-repeat" for at, _ in axis.ticks()]
    if axis.end > axis.knee:
        knees = (axis.percent(sign * 10**axis.knee) for sign in (-1, 1))
        lines[:0] = [f"var(--dash) {at}% 0/1px 6px repeat-y" for at in knees]
    return ",".join(lines)
