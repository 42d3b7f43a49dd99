"""A value minus itself rounded, as in the weights of an interpolation or a straight-through estimator."""

from __future__ import annotations

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.registry import Bound, Known, relation

_LEFT_BY = {"floor": (0.0, 1.0), "ceil": (-1.0, 0.0), "round": (-0.5, 0.5), "trunc": (-1.0, 1.0)}


@relation("sub", proves=False)
def fractional_part(difference: Value, known: Known) -> Bound | None:
    if difference.kwargs or len(difference.inputs) != 2:
        return None
    x, whole = difference.inputs
    steps = match.producers([whole], lambda each: each is not x and (each.is_cast or each.name in _LEFT_BY))
    if steps[-1] is not x:
        return None
    # The first rounding decides. A cast to an integer is one too.
    ways = [each.name if each.name in _LEFT_BY else "trunc" for each in steps[:-1] if _rounds(each)]
    if not ways:
        return None
    return _LEFT_BY["floor" if ways[-1] == "trunc" and known.range_of(x).is_nonnegative else ways[-1]]


def _rounds(step: Value) -> bool:
    return not (step.is_cast and step.dtype.is_float)


@relation("add", proves=False)
def straight_through(total: Value, known: Known) -> Bound | None:
    kept = match.passed_straight_through(total)
    return (known.range_of(kept).min, known.range_of(kept).max) if kept else None
