"""Evidence that comes from rounding: guards that vanish, and differences that cancel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fxlint.analysis.ir import FactOf, LostGuard, Value, number_in, unmoved, values_in
from fxlint.analysis.relations.order import is_square
from fxlint.domain.arrays import highest

_GUARD_DEPTH = 8
_TAKE_GUARDS = {
    "add", "sub", "rsub", "mul", "clamp", "clamp_min", "clamp_max", "hardtanh", "masked_fill",
    "full", "full_like", "fill", "scalar_tensor",
}  # fmt: skip
_LARGEST_GUARD = 0.01

_AVERAGES = {
    "sum",
    "mean",
    "avg_pool2d",
    "avg_pool3d",
    "_adaptive_avg_pool2d",
    "cumsum",
    "scatter_add",
    "index_add",
}
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot"}
_TERM_DEPTH = 12
_ROUNDING_STEPS = 4
"""How many units of rounding error a short sum of squares is likely to pick up."""


def lost_guard(value: Value) -> LostGuard | None:
    """A small constant, shortly before this op or in it, that its dtype rounds away."""
    frontier, seen = [value], {value}
    for _ in range(_GUARD_DEPTH):
        for each in frontier:
            if guard := _guard_in(each):
                return guard
        steps = (each for each in frontier if each is value or each.is_pointwise or each.is_movement)
        frontier = [operand for each in steps for operand in each.inputs if operand not in seen]
        seen.update(frontier)
    return None


def _guard_in(value: Value) -> LostGuard | None:
    if not value.dtype.is_float:
        return None
    written: list[float] = []
    if value.name in _TAKE_GUARDS:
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


@dataclass(frozen=True)
class _Term:
    factor: float
    value: Value
    joined_at: Value | None
    """The addition or subtraction that brings it in."""


def cancellation(operand: Value, fact_of: FactOf) -> Value | None:
    """The subtraction, if an operand is `E[x²] - E[x]²` or `x² + y² - 2xy`, and can round to below 0.

    An added constant that is larger than the rounding error clears it.
    """
    constants: list[float] = []
    terms = list(_terms(operand, 1.0, None, constants, _TERM_DEPTH))
    squares = [term for term in terms if term.factor > 0 and _is_average_of_squares(term.value, _TERM_DEPTH)]
    origins = 0
    for term in squares:
        origins |= term.value.origins
    for term in terms:
        if term.factor < 0 and term.value.origins & origins and _is_cross_term(term, squares):
            size = max(float(highest(fact_of(each.value).likely.magnitude)) * each.factor for each in squares)
            error = _ROUNDING_STEPS * term.value.dtype.eps * size
            if sum(constants) < error:
                return term.joined_at
    return None


def _terms(
    value: Value, factor: float, joined_at: Value | None, constants: list[float], depth: int
) -> Iterator[_Term]:
    """An expression as a weighted sum. Its constant terms go to `constants`."""
    name = value.name
    scale = (
        next((n for arg in value.args[:2] if (n := number_in(arg)) is not None), None)
        if name in ("mul", "div")
        else None
    )
    parts: list[tuple[object, float]] = []
    if name in ("add", "sub", "rsub") and (alpha := number_in(value.argument(2, "alpha", 1))) is not None:
        signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[name]
        parts, joined_at = list(zip(value.args, signs, strict=False)), value
    elif name in ("addmm", "baddbmm") and isinstance(alpha := value.kwargs.get("alpha", 1), int | float):
        yield _Term(factor * alpha, value, value)
        parts = [(value.args[0], value.kwargs.get("beta", 1))]
    elif scale and math.isfinite(scale) and (name == "mul" or number_in(value.args[1]) is not None):
        parts = [
            (arg, scale if name == "mul" else 1 / scale) for arg in value.args[:2] if number_in(arg) is None
        ]
    elif name == "neg":
        parts = [(value.first, -1)]
    elif (
        value.is_cast
        or (name in ("view", "_unsafe_view", "unsqueeze", "squeeze", "expand", "t", "transpose", "clone"))
        or (name in ("sum", "mean") and value.args[0].name in ("add", "sub"))
    ):
        parts = [(value.first, 1)]
    if not (parts and depth):
        yield _Term(factor, value, joined_at)
        return
    for part, weight in parts:
        if (constant := number_in(part)) is not None:
            constants.append(factor * weight * float(constant))
        elif isinstance(part, Value):
            yield from _terms(part, factor * weight, joined_at, constants, depth - 1)


def _is_average_of_squares(value: Value, depth: int) -> bool:
    value = unmoved(value)
    if is_square(value):
        return True
    if value.name in ("mm", "bmm") and unmoved(value.args[0]) is unmoved(value.args[1]):
        return True  # The diagonal of a Gram matrix.
    is_linear = value.name in _AVERAGES | {
        "add",
        "convolution",
        "cat",
        "stack",
        "mul",
        "div",
        "mm",
        "bmm",
        "constant_pad_nd",
    }
    operands = values_in(value.args[:1] if value.name == "div" else value.args)
    return bool(depth and is_linear) and any(_is_average_of_squares(each, depth - 1) for each in operands)


def _is_cross_term(term: _Term, squares: list[_Term]) -> bool:
    value, factor = unmoved(term.value), -term.factor
    while value.name in ("sum", "mean", "div") and value.first:
        value = unmoved(value.first)
    if is_square(value):
        first = unmoved(squares[0].value)
        # With a smaller factor, as in mean(d²) - 0.5 * mean(d)², nothing cancels. Sums carry factors of n.
        are_means = first.name == "mean" and unmoved(value.args[0]).name == "mean"
        return not (is_square(first) or (are_means and factor < 0.999 * squares[0].factor))
    if value.name not in _PRODUCTS | {"addmm", "baddbmm"}:
        return False
    if any(is_square(unmoved(operand)) for operand in value.inputs):
        return True  # n * mean²
    for operand in map(unmoved, value.inputs):
        if operand.name == "mul" and (inner := next((n for a in operand.args if (n := number_in(a))), None)):
            factor *= abs(inner)  # (2 * x) @ y.T
    # With a smaller factor, as in the Tanimoto denominator x² + y² - xy, nothing cancels.
    return math.isclose(factor, 2 * max(each.factor for each in squares)) and len(squares) > 1
