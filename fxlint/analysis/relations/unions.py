"""The union of two soft masks, `a + b - a * b`, as in a soft IoU or a noisy OR."""

from __future__ import annotations

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.ops.traits import Trait


@relation(Trait.ADDITION)
def soft_union(value: Value, known: Known) -> Bound | None:
    """For `a` and `b` in [0, 1] it lies between the greater of them and 1."""
    form = match.linear_form(value, lambda _: False, depth=2)
    terms = sorted(form.terms, key=lambda term: term.factor)
    if not value.dtype.is_float or form.constant or [term.factor for term in terms] != [-1, 1, 1]:
        return None
    product, a, b = (term.value for term in terms)
    if not product.is_pointwise or set(match.factors_of(product)) != {a, b}:
        return None
    steps = [product, *(term.joined_at for term in terms)]
    if not all(step and step.dtype is value.dtype and step.name != "lerp" for step in steps):
        return None
    masks = [known.range_of(each) for each in (a, b)]
    if not all(each.is_nonnegative and each.max <= 1 for each in masks):
        return None
    # Three roundings, each of a number that is at most twice the greater mask.
    slack = known.proving * value.dtype.eps
    return min(max(each.min for each in masks), 1) * (1 - 4 * slack), 1 + slack
