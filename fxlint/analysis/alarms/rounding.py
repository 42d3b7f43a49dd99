"""Evidence that comes from rounding: guards that vanish, and differences that cancel."""

from __future__ import annotations

import math

from fxlint.analysis import match
from fxlint.analysis.index_maps import reduced_axes
from fxlint.analysis.ir import FactOf, LostGuard, Value, number_in
from fxlint.analysis.match import Term, is_square, unmoved
from fxlint.domain.arrays import highest
from fxlint.ops.traits import Trait

_LARGEST_GUARD = 0.01
_ROUNDING_STEPS = 4
"""How many units of rounding error a short sum of squares is likely to pick up."""


def lost_guard(value: Value) -> LostGuard | None:
    """A small constant, shortly before this op or in it, that its dtype rounds away."""
    steps = match.producers([value], lambda each: each is value or each.is_pointwise or each.is_movement)
    return next(filter(None, map(_guard_in, steps)), None)


def _guard_in(value: Value) -> LostGuard | None:
    if not value.dtype.is_float:
        return None
    written: list[float] = []
    if value.has(Trait.ADDITION, Trait.CLAMP, Trait.SELECTION, Trait.FILL) or value.name == "mul":
        written = [float(n) for arg in value.args if isinstance(n := number_in(arg), float)]
    elif value.is_cast and value.args[0].dtype.is_float:
        before = value.args[0].fact.proven
        written = [float(end) for end in (before.min, before.max) if abs(end) > before.dtype.smallest_normal]
    for constant in written:
        rounded = float(value.dtype.round(constant))
        if (
            rounded in (0, 1, -1)
            and 0 < abs(constant - rounded) < _LARGEST_GUARD
            and (rounded or value.name != "mul")
        ):
            return LostGuard(value, constant, rounded)
    return None


def cancellation(operand: Value, fact_of: FactOf) -> Value | None:
    """The subtraction, if an operand is `E[x²] - E[x]²` or `x² + y² - 2xy`, and can round to below 0.

    An added constant that is larger than the rounding error clears it.
    """
    form = match.linear_form(operand, _is_transparent)
    squares = [term for term in form.terms if term.factor > 0 and _is_average_of_squares(term.value)]
    origins = 0
    for term in squares:
        origins |= term.value.origins
    for term in form.terms:
        if term.factor < 0 and term.value.origins & origins and _is_cross_term(term, squares):
            size = max(float(highest(fact_of(each.value).likely.magnitude)) * each.factor for each in squares)
            if form.constant < _ROUNDING_STEPS * term.value.dtype.eps * size:
                return term.joined_at
    return None


def _is_transparent(value: Value) -> bool:
    """Whether an op leaves a sum's terms as they are, or adds each up on its own."""
    adds_sums = value.has(Trait.REDUCTION) and value.has(Trait.TOTAL) and value.args[0].has(Trait.ADDITION)
    return value.is_copy or adds_sums


def _is_average_of_squares(value: Value, depth: int = match.DEPTH) -> bool:
    value = unmoved(value)
    factors = match.factors_of(value)
    if is_square(value) or (value.has(Trait.CONTRACTION) and unmoved(factors[0]) is unmoved(factors[1])):
        return True  # The second is the diagonal of a Gram matrix.
    is_linear = value.has(Trait.LINEAR, Trait.JOIN) or value.name == "add" or match.multiple_of(value)
    operands = value.inputs if is_linear else value.inputs[:1] if value.name == "div" else factors
    is_layer = value.has(Trait.CONTRACTION) and match.bias_of(value)
    return bool(depth) and not is_layer and any(_is_average_of_squares(each, depth - 1) for each in operands)


def _is_cross_term(term: Term, squares: list[Term]) -> bool:
    factor = -term.factor
    value = match.through(
        term.value,
        lambda each: (
            each.is_copy or each.name == "div" or (each.has(Trait.TOTAL) and each.has(Trait.REDUCTION))
        ),
    )
    if is_square(value):
        first = unmoved(squares[0].value)
        # With a smaller factor, as in mean(d²) - 0.5 * mean(d)², nothing cancels. Sums carry factors of n.
        share = squares[0].factor * _count_of(first) if match.averaged_by(unmoved(value.args[0])) else 0
        return not (is_square(first) or factor < 0.999 * share)
    factors = [unmoved(each) for each in match.factors_of(value)]
    if any(map(is_square, factors)):
        return True  # n * mean²
    for multiple in filter(None, map(match.multiple_of, factors)):
        factor *= abs(multiple[1])  # (2 * x) @ y.T
    # With a smaller factor, as in the Tanimoto denominator x² + y² - xy, nothing cancels.
    return (
        bool(factors) and math.isclose(factor, 2 * max(each.factor for each in squares)) and len(squares) > 1
    )


def _count_of(total: Value) -> float:
    """How many times the mean of its terms a total is, or 0 if that is not known."""
    count = math.prod(total.args[0].shape[axis] for axis in reduced_axes(total)) if total.name == "sum" else 0
    return 1 if total.name == "mean" else count if isinstance(count, int) else 0
