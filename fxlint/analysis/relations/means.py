"""A weighted mean lies within the range of its terms."""

from __future__ import annotations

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
