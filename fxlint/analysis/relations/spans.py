"""A position within a span is at most 1: `(x - min(x)) / (max(x) - min(x))`."""

from __future__ import annotations

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.order import is_at_least
from fxlint.analysis.relations.registry import Bound, Known, relation


@relation("div", proves=False)
def share_of_span(quotient: Value, known: Known) -> Bound | None:
    if (
        quotient.kwargs
        or len(quotient.inputs) != 2
        or not quotient.inputs[0].origins & quotient.inputs[1].origins
    ):
        return None
    offset, span = map(_sides, index_maps.behind(quotient, index_maps.identity_map(quotient)))
    if offset is None or span is None or offset[1] != span[1]:
        return None
    is_inside = is_at_least(span[0], offset[0], known) and is_at_least(offset[0], offset[1], known)
    return (0.0, 1.0) if is_inside else None


def _sides(element: Element) -> list[Element] | None:
    """The operands of a difference, which an epsilon may guard."""
    value, index_map = element
    difference = match.unguarded(value)
    while value is not difference:
        value, index_map = next(index_maps.behind(value, index_map))
    if difference.name != "sub" or difference.kwargs or len(difference.inputs) != 2:
        return None
    return [index_maps.original(*each) for each in index_maps.behind(difference, index_map)]
