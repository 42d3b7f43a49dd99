"""Likely bounds on the norm of a tensor's rows, which keep dot products and weighted sums small."""

from __future__ import annotations

import math

from fxlint.analysis import index_maps
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.relations.order import RangeOf, is_square, normalization_of
from fxlint.domain.arrays import highest

_DEPTH = 16
_CONTRACTED = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "mv": 0, "dot": 0}
"""The matrix products, each with the position of its first factor."""


def _largest(value: Value, range_of: RangeOf) -> float:
    return float(highest(range_of(value).magnitude))


def norm_bound(value: Value, axis: int, order: int, range_of: RangeOf, depth: int = _DEPTH) -> float:
    """A bound on the 1-norm or 2-norm of each line along an axis, or inf if only the trivial one is known."""
    source = value.first
    if not depth or source is None:
        return math.inf
    if value.name in ("_softmax", "_safe_softmax") or (value.name == "exp" and source.name == "_log_softmax"):
        return 1.0 if axis in index_maps.reduced_axes(source if value.name == "exp" else value) else math.inf
    if value.is_movement:
        inner = index_maps.source_axis(value, source, axis)
        return math.inf if inner is None else norm_bound(source, inner, order, range_of, depth - 1)
    if found := normalization_of(value, range_of):
        bound, (_, index_map) = found.divisor, found.top.element
        reduced = [i for i, label in enumerate(bound.index_map) if label == index_maps.EVERY]
        if bound.order <= order and any(index_map[i] == axis - len(value.shape) for i in reduced):
            return found.limit

    def of_operand(operand: Value) -> float:
        inner = axis - len(value.shape) + len(operand.shape)
        is_spanned = inner >= 0 and operand.shape[inner] == value.shape[axis]
        return norm_bound(operand, inner, order, range_of, depth - 1) if is_spanned else math.inf

    if value.is_cast or value.name in ("neg", "abs", "relu", "fxlint::approximately"):
        return of_operand(source)
    if value.name == "masked_fill" and number_in(value.args[2]) == 0:
        return of_operand(source)
    if value.name == "div" and (divisor := number_in(value.args[1])):
        return of_operand(source) / abs(float(divisor))
    if value.name == "mul":
        sizes = [_largest(arg, range_of) if isinstance(arg, Value) else abs(arg) for arg in value.args[:2]]
        products = (
            of_operand(arg) * size
            for arg, size in zip(value.args, sizes[::-1], strict=False)
            if isinstance(arg, Value)
        )
        return min((product for product in products if product == product), default=math.inf)
    return math.inf


def dot_bound(value: Value, range_of: RangeOf) -> tuple[float, float] | None:
    """Bounds on a matrix product, or on the sum of a product, from the norms of its factors."""
    if value.name in _CONTRACTED:
        a, b = value.args[_CONTRACTED[value.name] :][:2]
        size = _product_bound((a, len(a.shape) - 1), (b, max(len(b.shape) - 2, 0)), value, range_of)
        if _CONTRACTED[value.name]:
            alpha, beta = (number_in(value.kwargs.get(name, 1)) for name in ("alpha", "beta"))
            size = (
                math.inf
                if alpha is None or beta is None
                else size * abs(alpha) + _largest(value.args[0], range_of) * abs(beta)
            )
        return (-size, size) if size < math.inf else None
    axes = index_maps.reduced_axes(value) if value.name in ("sum", "cumsum") else ()
    if len(axes) != 1:
        return None
    (axis,) = axes
    terms = value.args[0]
    size = norm_bound(terms, axis, 1, range_of)
    if is_square(terms):
        size = min(size, norm_bound(terms.args[0], axis, 2, range_of) ** 2)
    elif terms.name == "mul" and len(terms.inputs) == 2:
        factors = [(factor, axis - len(terms.shape) + len(factor.shape)) for factor in terms.inputs]
        if all(inner >= 0 and factor.shape[inner] == terms.shape[axis] for factor, inner in factors):
            size = min(size, _product_bound(factors[0], factors[1], value, range_of))
    return (-size, size) if size < math.inf else None


def _product_bound(a: tuple[Value, int], b: tuple[Value, int], value: Value, range_of: RangeOf) -> float:
    bounds = [
        norm_bound(*a, 1, range_of) * _largest(b[0], range_of),
        norm_bound(*b, 1, range_of) * _largest(a[0], range_of),
        # The dot product of two unit vectors does round to just above 1.
        norm_bound(*a, 2, range_of) * norm_bound(*b, 2, range_of) * (1 + 2 * value.dtype.eps),
    ]
    return min((bound for bound in bounds if bound == bound), default=math.inf)
