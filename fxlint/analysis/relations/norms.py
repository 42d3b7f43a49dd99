"""Likely bounds on the norm of a tensor's rows, which keep dot products and weighted sums small."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.relations.normalization import normalization_of
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.domain.arrays import highest
from fxlint.ops.traits import Trait


@relation(Trait.CONTRACTION, proves=False)
def matrix_product(value: Value, known: Known) -> Bound | None:
    if not value.dtype.is_float:
        return None
    a, b = match.factors_of(value)
    size = _product_bound((a, len(a.shape) - 1), (b, max(len(b.shape) - 2, 0)), value, known)
    if bias := match.bias_of(value):
        size = size * abs(bias.alpha) + _largest(bias.value, known) * abs(bias.beta)
    return (-size, size) if size < math.inf else None


@relation("sum", "cumsum", proves=False)
def sum_along_one_axis(value: Value, known: Known) -> Bound | None:
    axes, terms = index_maps.reduced_axes(value), value.args[0]
    if len(axes) != 1 or not value.dtype.is_float:
        return None
    (axis,) = axes
    size = _norm_bound(terms, axis, 1, known)
    if match.is_square(terms):
        size = min(size, _norm_bound(terms.args[0], axis, 2, known) ** 2)
    elif terms.name == "mul" and len(terms.inputs) == 2:
        factors = [(factor, axis - len(terms.shape) + len(factor.shape)) for factor in terms.inputs]
        if all(inner >= 0 and factor.shape[inner] == terms.shape[axis] for factor, inner in factors):
            size = min(size, _product_bound(factors[0], factors[1], value, known))
    return (-size, size) if size < math.inf else None


@relation("sum", proves=False)
def sum_of_one_term(value: Value, known: Known) -> Bound | None:
    """Times a one-hot code, each line has one term at most."""
    axes, terms = index_maps.reduced_axes(value), value.args[0]
    factors = match.producers([terms], lambda each: each.name == "mul" or each.is_cast, match.NEAR)
    codes = (each for each in factors if each.shape == terms.shape and len(axes) == 1)
    if not any(_is_one_hot_along(each, *axes) for each in codes):
        return None
    return min(known.range_of(terms).min, 0), max(known.range_of(terms).max, 0)


def _product_bound(a: tuple[Value, int], b: tuple[Value, int], value: Value, known: Known) -> float:
    bounds = [
        _norm_bound(*a, 1, known) * _largest(b[0], known),
        _norm_bound(*b, 1, known) * _largest(a[0], known),
        # The dot product of two unit vectors does round to just above 1.
        _norm_bound(*a, 2, known) * _norm_bound(*b, 2, known) * (1 + 2 * value.dtype.eps),
    ]
    return _least(bounds)


def _norm_bound(value: Value, axis: int, order: int, known: Known, depth: int = match.DEPTH) -> float:
    """A bound on the 1-norm or 2-norm of each line along an axis, or inf if only the trivial one is known."""
    source = value.first
    if not depth or source is None:
        return math.inf
    if value.has(Trait.SOFTMAX) or (value.name == "exp" and source.name == "_log_softmax"):
        return 1.0 if axis in index_maps.reduced_axes(source if value.name == "exp" else value) else math.inf
    if _is_one_hot_along(value, axis):
        return 1.0
    if value.name == "mean":  # A mean of lines is no longer than they are.
        kept = (
            each for each in range(len(source.shape)) if index_maps.intact_target(value, source, each) == axis
        )
        return _least(_norm_bound(source, each, order, known, depth - 1) for each in kept)
    if value.is_movement:
        inner = index_maps.source_axis(value, source, axis)
        return math.inf if inner is None else _norm_bound(source, inner, order, known, depth)
    if found := normalization_of(value, known):
        bound, (_, index_map) = found.divisor, found.top.element
        reduced = [i for i, label in enumerate(bound.index_map) if label == index_maps.EVERY]
        label = axis - len(value.shape)
        is_shared = label not in found.quotient.bottom[1] and value.shape[axis] != 1
        if bound.order <= order and (is_shared or any(index_map[i] == label for i in reduced)):
            return found.limit

    def of_operand(operand: object) -> float:
        if not isinstance(operand, Value):
            return math.inf
        inner = axis - len(value.shape) + len(operand.shape)
        is_spanned = inner >= 0 and operand.shape[inner] == value.shape[axis]
        return _norm_bound(operand, inner, order, known, depth - 1) if is_spanned else math.inf

    if value.is_copy or value.name in ("abs", "relu") or (value.name == "clamp" and value.args[1:] == (0,)):
        return of_operand(source)
    if selection := match.selection_of(value):
        sides = selection[1:]
        return _least(of_operand(kept) for kept, other in (sides, sides[::-1]) if number_in(other) == 0)
    if multiple := match.multiple_of(value):
        return of_operand(source) * abs(float(multiple[1]))
    factors = match.factors_of(value) if value.is_pointwise else ()
    return _least(of_operand(a) * _largest(b, known) for a, b in zip(factors, factors[::-1], strict=True))


def _is_one_hot_along(value: Value, axis: int) -> bool:
    if value.name == "fxlint::one_hot":
        return axis == len(value.shape) - 1
    scatter = match.scatter_of(value) if value.has(Trait.SCATTER) else None
    if scatter is None or scatter.axis != axis or scatter.shape[axis] != 1:
        return False
    return number_in(scatter.start) == 0 and number_in(scatter.source) == 1


def _largest(value: Value, known: Known) -> float:
    return float(highest(known.range_of(value).magnitude))


def _least(bounds: Iterable[float]) -> float:
    return min((each for each in bounds if not math.isnan(each)), default=math.inf)
