"""A finding's cause chain: the causes lead into the fault, and the effects lead out of it.

The nodes are HTML, since text in SVG cannot wrap. They share their column's height equally, which lets the
SVG between two columns reach them by percentages, without a script.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from fxlint.finding import Finding, Location
from fxlint.report.html.code import code_at
from fxlint.report.html.markup import Html, prose, tag
from fxlint.report.source import portable_position
from fxlint.source.syntax import own_location

_COLUMNS = {"call": 0, "cause": 0, "fault": 1, "effect": 2}
_TITLES = {"call": "your call", "cause": "cause", "fault": "fault", "effect": "effect"}


@dataclass(frozen=True)
class Node:
    role: str
    message: str
    location: Location | None


def nodes_of(finding: Finding) -> list[Node]:
    nodes = [Node(step.role, step.message, step.location) for step in finding.steps]
    nodes.append(Node("fault", finding.message, finding.location))
    if (own := own_location(finding)) and own != finding.location:
        nodes.insert(0, Node("call", "this leads into the dependency", own))
    return sorted(nodes, key=lambda node: _COLUMNS[node.role])


def draw_graph(nodes: Sequence[Node], root: Path) -> Html:
    columns = [list(each) for _, each in groupby(enumerate(nodes, 1), lambda pair: _COLUMNS[pair[1].role])]
    parts = [_column(columns[0], root)]
    for before, after in pairwise(columns):
        parts += [_edges([node for _, node in before], len(after)), _arrow_down(), _column(after, root)]
    return tag("div.graph", parts, role="group", aria_label="Cause chain")


def _column(nodes: Sequence[tuple[int, Node]], root: Path) -> Html:
    return tag("div.column", (tag("div.slot", _node(*each, root)) for each in nodes))


def _node(number: int, node: Node, root: Path) -> Html:
    head = tag("div.role", tag(f"span.step.{node.role}", str(number)), _TITLES[node.role])
    code = code_at(node.location) if node.location else None
    path = portable_position(node.location, root) if node.location else ""
    where = tag("div.where", path.rpartition("/")[2], title=path) if path else None
    expression = tag("code.expression", code) if code else None
    return tag(f"div.node.{node.role}", head, expression, tag("p", prose(node.message)), where)


def _edges(sources: Sequence[Node], targets: int) -> Html:
    starts, ends = _centres(len(sources)), _centres(targets)
    curves = [
        tag(f"path.edge.{node.role}", d=f"M0 {start}C22 {start} 18 {end} 41 {end}")
        for node, start in zip(sources, starts, strict=True)
        for end in ends
    ]
    # Only the curves are stretched to the column's height; the heads keep their shape.
    stretched = tag("svg", curves, viewBox="0 0 48 100", preserveAspectRatio="none")
    heads = (tag("svg", tag("path.head", d="M39 -5L48 0L39 5z"), y=f"{end}%") for end in ends)
    return tag("div.edges", tag("svg", stretched, heads, aria_hidden="true"))


def _arrow_down() -> Html:
    """Stands in for the edges on a narrow screen, where the columns are stacked."""
    paths = tag("path.edge", d="M6 0V16"), tag("path.head", d="M1 14L6 23L11 14z")
    return tag("svg.down", paths, viewBox="0 0 12 24", aria_hidden="true")


def _centres(count: int) -> list[float]:
    return [round(100 * (position + 0.5) / count, 2) for position in range(count)]
