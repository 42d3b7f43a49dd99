"""Relations that hold in real arithmetic but not to the last bit, and so bound likely ranges only."""

from __future__ import annotations

import numpy as np

from fxlint.analysis import index_maps
from fxlint.analysis.ir import Value, number_in, unmoved
from fxlint.analysis.relations.order import RangeOf
from fxlint.analysis.relations.segments import index_identity, segments_of
from fxlint.domain.arrays import MAX_POSITIONS, Array, pick
from fxlint.domain.ranges import INF


def weighted_mean(quotient: Value, range_of: RangeOf) -> tuple[float, float] | None:
    """`sum(x * w) / sum(w)`, also by segments, lies within the range of `x`, or is 0."""
    if quotient.name != "div" or quotient.kwargs or len(quotient.inputs) != 2:
        return None
    total, weight = unmoved(quotient.inputs[0]), _unguarded(quotient.inputs[1])
    terms = None
    if (summed := segments_of(total)) and (counted := segments_of(weight)):
        is_same = summed.reduce == counted.reduce == "sum" and index_identity(summed.index) == index_identity(
            counted.index
        )
        terms = (
            summed.source
            if number_in(counted.source) == 1
            else _weighted(summed.source, counted.source, range_of)
        )
        terms = terms if is_same else None
    elif weight.name == "sum" and total.name in ("sum", "mm", "bmm"):
        terms = _weighted(unmoved(total.args[0]) if total.name == "sum" else total, weight.args[0], range_of)
    if terms is None or not range_of(terms).is_finite:
        return None
    return min(float(range_of(terms).min), 0.0), max(float(range_of(terms).max), 0.0)


def _unguarded(divisor: Value) -> Value:
    """A divisor without the epsilon or the clamp that keeps it from 0."""
    divisor = unmoved(divisor)
    while divisor.name in ("add", "clamp", "clamp_min", "maximum") and divisor.first:
        guard = number_in(divisor.argument(1))
        if guard is None or guard < 0:
            break
        divisor = unmoved(divisor.first)
    return divisor


def _weighted(product: Value, weights: Value, range_of: RangeOf) -> Value | None:
    """The other factor of a product with these weights."""
    if (
        product.name not in ("mul", "mm", "bmm")
        or len(product.inputs) != 2
        or not range_of(weights).is_nonnegative
    ):
        return None
    pairs = (product.inputs, product.inputs[::-1])
    return next((terms for terms, factor in pairs if unmoved(factor) is unmoved(weights)), None)


def ordered_difference(difference: Value, range_of: RangeOf) -> tuple[Array, Array] | None:
    """In `t[:, None] - t[None]` for sorted `t` or a running sum of one sign, the position gives the sign."""
    if difference.name != "sub" or difference.kwargs or len(difference.inputs) != 2:
        return None
    index_map = index_maps.identity_map(difference)
    (a, a_map), (b, b_map) = (index_maps.original(*each) for each in index_maps.behind(difference, index_map))
    direction = _direction(a, range_of) if a is b else 0
    differing = [
        axis for axis, labels in enumerate(zip(a_map, b_map, strict=False)) if labels[0] != labels[1]
    ]
    if not direction or frozenset(differing) != index_maps.reduced_axes(a) or len(differing) != 1:
        return None
    length = a.shape[differing[0]]
    labels = (a_map[differing[0]], b_map[differing[0]])
    if (
        not isinstance(length, int)
        or length**2 > MAX_POSITIONS
        or not all(isinstance(each, int) for each in labels)
    ):
        return None
    first, second = (np.arange(length).reshape((-1,) + (1,) * (-label - 1)) for label in labels)  # type: ignore[operator]
    ahead = direction * (first - second)
    return pick(ahead >= 0, 0.0, -INF), pick(ahead <= 0, 0.0, INF)


def _direction(value: Value, range_of: RangeOf) -> int:
    """1 if a value rises along the axis that its op works on, -1 if it falls, and 0 if that is not known."""
    if value.name == "sort" and not value.position:
        return -1 if value.argument(2, "descending") else 1
    if value.name != "cumsum":
        return 0
    terms = range_of(value.args[0])
    return 1 if terms.min >= 0 else -1 if terms.max <= 0 else 0


def fraction(difference: Value, range_of: RangeOf) -> tuple[float, float] | None:
    """A value minus itself rounded, as in the weights of an interpolation."""
    if difference.name != "sub" or difference.kwargs or len(difference.inputs) != 2:
        return None
    value, whole = difference.inputs
    way = None
    while (
        whole is not value
        and whole.first
        and (whole.is_cast or whole.name in ("floor", "trunc", "round", "ceil"))
    ):
        way = whole.name if not whole.is_cast else way if whole.dtype.is_float else way or "trunc"
        whole = whole.first
    if whole is not value or way is None:
        return None
    downward = way == "floor" or (way == "trunc" and range_of(value).is_nonnegative)
    return (
        (0.0, 1.0) if downward else (-0.5, 0.5) if way == "round" else (-1.0, 0.0 if way == "ceil" else 1.0)
    )
