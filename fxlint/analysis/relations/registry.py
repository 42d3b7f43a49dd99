"""Bounds on a result that follow from how its arguments are related, and that their ranges cannot show."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from fxlint.analysis import index_maps
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.relations.complex_parts import growth_bound
from fxlint.analysis.relations.expectations import fraction, ordered_difference, weighted_mean
from fxlint.analysis.relations.norms import dot_bound
from fxlint.analysis.relations.order import (
    Normalization,
    RangeOf,
    gathered_terms,
    is_at_least,
    normalization_of,
    quotient_parts,
)
from fxlint.analysis.relations.segments import leaves_no_slot_empty, same_slots, segments_of
from fxlint.domain.arrays import MAX_POSITIONS, YES, Array, highest, pick
from fxlint.domain.ranges import INF, Range

Bound = tuple[Array, Array]
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


@dataclass
class Learned:
    """What the branches taken so far say about pairs of values, and about values as a whole."""

    differences: dict[tuple[Value, Value], Range] = field(default_factory=dict)
    not_all_zero: set[Value] = field(default_factory=set)


def bound_of(value: Value, range_of: RangeOf, learned: Learned, proving: bool) -> Bound | None:
    """Bounds on the finite values of an op's first result."""
    name = value.name
    if value.first is None or value.info.raised:
        return None
    if value.dtype.kind == "complex":
        return growth_bound(value, range_of, proving)
    for expected in () if proving else (weighted_mean, ordered_difference, fraction):
        if bounds := expected(value, range_of):
            return bounds
    if name == "sub":
        return _difference(value, range_of)
    if name in ("div", "mul"):
        return _quotient(value, range_of, proving)
    if name in COMPARISONS:
        return _comparison(value, range_of)
    if name in ("gather", "index", "index_select"):
        term = gathered_terms(value, index_maps.identity_map(value), range_of, largest=True)
        if term and _is_shifted_in_segments(term[0], value):
            return 1.0, INF
        return (range_of(term[0]).min, INF) if term and range_of(term[0]).is_finite else None
    if name in ("amax", "max") and not value.is_pointwise and _is_softmax_over(value.first, value):
        sizes = [value.first.shape[axis] for axis in index_maps.reduced_axes(value.first)]
        return (
            ((1 - 4 * value.dtype.eps) / math.prod(sizes), INF)
            if all(type(s) is int and s for s in sizes)
            else None
        )
    if name == "sum" and (floor := _least_sum(value, range_of, learned)):
        bound = None if proving else dot_bound(value, range_of)
        return floor, bound[1] if bound else INF
    if leaves_no_slot_empty(value):
        return _least_slot(value, range_of)
    return None if proving or not value.dtype.is_float else dot_bound(value, range_of)


def _pair(value: Value) -> tuple[index_maps.Element, index_maps.Element] | None:
    """The two operands of a pointwise op, if both are tensors that it takes as they are."""
    a, b = value.args[:2]
    if not (isinstance(a, Value) and isinstance(b, Value)) or a.dtype is not b.dtype:
        return None
    index_map = index_maps.identity_map(value)
    return (a, index_maps.broadcast_map(index_map, a)), (b, index_maps.broadcast_map(index_map, b))


def coincidence(value: Value) -> Array | None:
    """If both operands are elements of one tensor, the positions at which they are the same element.

    It is all False where that is not known, as for `x[1:] - x[:-1]`.
    """
    pair = _pair(value)
    if pair is None:
        return None
    (a, a_map), (b, b_map) = (index_maps.original(*element) for element in pair)
    if a is not b:
        return None
    same: Array = YES
    for labels in zip(a_map, b_map, strict=True):
        if labels[0] != labels[1]:
            positions = [_positions_along(label, value) for label in labels]
            if (
                positions[0] is None
                or positions[1] is None
                or positions[0].size ** 2 * same.size > MAX_POSITIONS
            ):
                return ~YES
            same = same & (positions[0] == positions[1])
    return same


def crossed_axes(value: Value) -> set[int]:
    """For `x[:, None] - x[None]`, the axes along which the operands pair every element with every other."""
    pair = _pair(value)
    if pair is None:
        return set()
    (a, a_map), (b, b_map) = (index_maps.original(*element) for element in pair)
    differing = (
        [labels for labels in zip(a_map, b_map, strict=True) if labels[0] != labels[1]] if a is b else []
    )
    axes = {label for labels in differing for label in labels}
    return (
        {axis for axis in axes if isinstance(axis, int)}
        if all(isinstance(axis, int) for axis in axes)
        else set()
    )


def _positions_along(label: Hashable, value: Value) -> Array | None:
    if not isinstance(label, int) or not isinstance(size := value.shape[label], int):
        return None
    return np.arange(size).reshape((-1,) + (1,) * (-label - 1))


def _difference(value: Value, range_of: RangeOf) -> Bound | None:
    pair = _pair(value)
    if pair is None or value.argument(2, "alpha", 1) != 1 or not pair[0][0].origins & pair[1][0].origins:
        return None
    a, b = pair
    if (same := coincidence(value)) is not None:
        return pick(same, 0.0, -INF), pick(same, 0.0, INF)
    if is_at_least(a, b, range_of):
        return 0.0, 1.0 if b[0].name == "floor" and b[0].first is a[0] else INF
    return (-INF, 0.0) if is_at_least(b, a, range_of) else None


def _comparison(value: Value, range_of: RangeOf) -> Bound | None:
    same = coincidence(value)
    if same is None:
        return None
    if value.name in ("lt", "gt"):
        return 0.0, pick(same, 0.0, 1.0)
    same = same & ~np.any(range_of(value.args[0]).nan)
    return (0.0, pick(same, 0.0, 1.0)) if value.name == "ne" else (pick(same, 1.0, 0.0), 1.0)


def _quotient(value: Value, range_of: RangeOf, proving: bool) -> Bound | None:
    parts = quotient_parts(value, index_maps.identity_map(value))
    if parts is None or not parts.top[0].origins & parts.bottom[0].origins:
        return None
    top, bottom = parts.top, parts.bottom
    is_exact = value.name == "div" and value.dtype.holds(top[0].dtype) and value.dtype.holds(bottom[0].dtype)
    if is_exact and range_of(top[0]).is_nonnegative and is_at_least(bottom, top, range_of):
        return 0.0, 1.0 + proving * (not bottom[0].shape) * value.dtype.eps
    found = normalization_of(value, range_of)
    if found is None:
        return None
    if proving:
        limit = _proven_limit(found, value, range_of)
    else:
        limit = max(found.limit, parts.inverse.floor * float(highest(range_of(top[0]).magnitude)))
    return None if limit is None else (-limit, limit)


def _proven_limit(found: Normalization, value: Value, range_of: RangeOf) -> float | None:
    quotient, bound = found.quotient, found.divisor
    inverse, least_divisor = quotient.inverse, float(range_of(quotient.bottom[0]).min)
    if least_divisor <= 0 or max(bound.error, found.top.error, inverse.error) > 0.25:
        return None
    largest_inverse = inverse.factor / least_divisor**quotient.power
    # Where the square underflows, only the divisor's own lower bound holds the quotient down.
    limit = max(found.limit, bound.floor * found.top.factor * largest_inverse)
    limit += found.top.slack * largest_inverse
    limit *= (1 + 2 * bound.error + 8 * value.dtype.eps) * (1 + found.top.error) * (1 + inverse.error)
    return float(limit + inverse.slack * highest(range_of(quotient.top[0]).magnitude))


def _is_shifted_in_segments(terms: Value, total: Value) -> bool:
    """Whether `total` reads back sums of `exp(x - peak[index])`, of which one term in each slot is 1."""
    shifted = terms.first if terms.name == "exp" else None
    if shifted is None or shifted.name != "sub" or len(shifted.inputs) != 2 or shifted.kwargs:
        return False
    scores, peak = shifted.inputs
    peaks = segments_of(peak.first) if peak.is_movement and peak.first else None
    if (
        peaks is None
        or peaks.reduce != "amax"
        or peaks.source is not scores
        or scores.dtype is not terms.dtype
    ):
        return False
    ignores_start = not peak.args[0].kwargs.get("include_self", True) or number_in(peaks.start) == -math.inf
    return ignores_start and same_slots(peaks, peak) and same_slots(peaks, total)


def _is_softmax_over(probabilities: Value, reduction: Value) -> bool:
    axes = index_maps.reduced_axes(probabilities) if probabilities.name == "_softmax" else None
    return (
        axes is not None
        and axes <= index_maps.reduced_axes(reduction)
        and reduction.dtype is probabilities.dtype
    )


def peak_axes(value: Value, range_of: RangeOf) -> frozenset[int] | None:
    """For `x - max(x)` or a log-softmax, the axes along which some element is always at or near 0."""
    if value.name == "_log_softmax":
        return index_maps.reduced_axes(value)
    if value.is_cast and value.first:
        return peak_axes(value.first, range_of)
    pair = _pair(value) if value.name == "sub" else None
    if pair is None or not is_at_least(pair[1], pair[0], range_of):
        return None
    spread = frozenset(axis for axis, label in enumerate(pair[1][1][::-1]) if label is not None)
    rank = len(value.shape)
    along = frozenset(rank - 1 - axis for axis in range(rank) if axis not in spread)
    # A gathered segment maximum varies along every axis, and its segments lie along any.
    return along if any(value.shape[axis] != 1 for axis in along) else frozenset(range(rank))


def _least_sum(value: Value, range_of: RangeOf, learned: Learned) -> float | None:
    terms = value.args[0]
    if not range_of(terms).is_nonnegative or not value.dtype.holds(terms.dtype):
        return None
    axes = index_maps.reduced_axes(value)
    if len(axes) == len(terms.shape) and range_of(terms).whole:
        whole = terms
        while (
            whole not in learned.not_all_zero
            and whole.first
            and (index_maps.keeps_every_element(whole) or index_maps.is_exact_cast(whole))
        ):
            whole = whole.first
        if whole in learned.not_all_zero and 0 not in terms.shape:
            return 1.0
    if _is_softmax_over(terms, value) and all(type(size) is int and size for size in terms.shape):
        return 0.5 if terms.dtype.opmath is terms.dtype else None
    shifted = terms.first if terms.name == "exp" else None
    pair = (
        _pair(shifted) if shifted and shifted.name == "sub" and shifted.argument(2, "alpha", 1) == 1 else None
    )
    if pair is None or not all(type(size) is int and size for size in terms.shape):
        return None
    # One term is exp(0) if what was subtracted is exactly the maximum along the axes being summed.
    peak, peak_map = index_maps.original(*pair[1])
    inner = (
        index_maps.reduced_map(peak, peak_map)
        if peak.name in ("amax", "max") and not peak.is_pointwise
        else None
    )
    if (
        inner is None
        or peak.position
        or peak.args[0] is not pair[0][0]
        or not index_maps.maps_meet(inner, pair[0][1])
    ):
        return None
    return 1.0 if index_maps.reduced_axes(peak) <= axes and terms.shape == peak.args[0].shape else None


def _least_slot(value: Value, range_of: RangeOf) -> Bound | None:
    if value.name == "bincount":
        return (1.0, INF) if value.argument(1) is None else None
    scatter = segments_of(value)
    if scatter is None:
        return None
    source, start = range_of(scatter.source), range_of(scatter.start)
    grows = scatter.reduce == "sum" and source.is_nonnegative and start.is_nonnegative and source.is_finite
    fits = value.dtype.is_float or highest(source.magnitude) <= 1 < value.dtype.max >> 30
    return (source.min, INF) if grows and fits else None
