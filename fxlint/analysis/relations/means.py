"""A weighted mean lies within the range of its terms."""

from __future__ import annotations

import itertools

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.relations.normalization import quotient_parts
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.analysis.relations.segments import index_identity


@relation("div", "mul", proves=False)
def weighted_mean(value: Value, known: Known) -> Bound | None:
    """`sum(x * w) / sum(w)`, also by segments, lies within the range of `x`, or is 0."""
    quotient = quotient_parts(value, index_maps.identity_map(value))
    if quotient is None or (quotient.power, quotient.inverse.factor) != (1, 1):
        return None
    total, weight = match.unmoved(quotient.top[0]), match.unguarded(quotient.bottom[0])
    terms = None
    if (summed := match.scatter_of(total)) and (counted := match.scatter_of(weight)):
        is_same = index_identity(summed.index) == index_identity(counted.index)
        if is_same and summed.reduce == counted.reduce == "sum" and isinstance(summed.source, Value):
            is_count = number_in(counted.source) == 1
            terms = summed.source if is_count else _weighted(summed.source, counted.source, known)
    elif weight.name == "sum":
        terms = _weighted(match.unmoved(total.args[0]) if total.name == "sum" else total, weight.first, known)
        terms = None if total.name == "mul" else terms
    if terms is None or not known.range_of(terms).is_finite:
        return None
    return min(float(known.range_of(terms).min), 0.0), max(float(known.range_of(terms).max), 0.0)


def _weighted(product: Value, weights: object, known: Known) -> Value | None:
    """The other factor of a product with these weights."""
    factors = () if match.bias_of(product) else match.factors_of(product)
    if not (factors and isinstance(weights, Value) and known.range_of(weights).is_nonnegative):
        return None
    pairs = (factors, factors[::-1])
    return next((terms for terms, each in pairs if match.unmoved(each) is match.unmoved(weights)), None)


@relation("add", proves=False)
def blend(total: Value, known: Known) -> Bound | None:
    """`a * w + b * (1 - w)` lies between `a` and `b`, for a weight from 0 to 1."""
    pairs = [match.factors_of(each) for each in total.inputs if each.is_pointwise]
    if total.kwargs or len(pairs) != 2 or not all(pairs):
        return None
    for first, second in itertools.permutations(pairs):
        for (a, weight), (b, rest) in itertools.product((first, first[::-1]), (second, second[::-1])):
            is_rest = (
                rest.name == "rsub"
                and rest.args[0] is weight
                and number_in(rest.args[1]) == 1
                and not rest.kwargs
            )
            if is_rest and known.range_of(weight).min >= 0 and known.range_of(weight).max <= 1:
                ends = known.range_of(a), known.range_of(b)
                return min(each.min for each in ends), max(each.max for each in ends)
    return None
