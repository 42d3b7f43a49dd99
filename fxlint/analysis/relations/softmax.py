"""A softmax, fused or written out. Some element of `x - max(x)` is 0, so the sum of its exps is 1 or more."""

from __future__ import annotations

import math

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.relations.order import gathered_term, is_at_least, sides_of
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.analysis.relations.segments import slot_read_by
from fxlint.domain.ranges import INF
from fxlint.ops.traits import Trait


@relation("sum", "mean")
def sum_of_shifted_exps(total: Value, known: Known) -> Bound | None:
    terms, axes = total.args[0], index_maps.reduced_axes(total)
    if not (_has_elements(terms) and total.dtype.holds(terms.dtype)):
        return None
    count = math.prod(terms.shape[axis] for axis in axes) if total.name == "mean" else 1
    least = 1.0 if count == 1 else total.dtype.round(0.5 / count)
    if _is_softmax_along(terms, axes):
        return (least / 2, INF) if terms.dtype.opmath is terms.dtype else None
    sides = _exponent_sides(terms, known)
    if sides is None:
        return None
    (scores, own), (peak, peak_map) = sides[0], index_maps.original(*sides[1])
    inner = index_maps.reduced_map(peak, peak_map) if match.is_extreme(peak, largest=True) else None
    if inner is None or peak.args[0].shape != terms.shape:
        return None
    # The maximum must be over whole lines of the very scores that are summed.
    is_own = index_maps.original(scores, own) == index_maps.original(peak.args[0], own)
    is_whole = index_maps.reduced_axes(peak) <= axes and index_maps.maps_meet(inner, own)
    return (least, INF) if is_own and is_whole else None


@relation(Trait.GATHER)
def segment_sum_of_shifted_exps(total: Value, known: Known) -> Bound | None:
    """`total` reads back sums of `exp(x - peak[index])`, of which one term in each slot is 1."""
    term = gathered_term(total, index_maps.identity_map(total), known, largest=True)
    sides = _exponent_sides(term[0], known) if term and term[0].shape == total.shape else None
    if sides is None:
        return None
    (scores, own), (peak, peak_map) = sides
    peaks = slot_read_by(peak)
    if peaks is None or peaks.reduce != "amax" or peaks.source is not scores or peak_map != own:
        return None
    ignores_start = not peak.args[0].kwargs.get("include_self", True) or number_in(peaks.start) == -math.inf
    return (1.0, INF) if ignores_start and slot_read_by(total, scatter=peaks) else None


@relation(Trait.MAXIMUM)
def largest_share(largest: Value, known: Known) -> Bound | None:
    """`max(softmax) >= 1/n`."""
    shares = largest.args[0]
    if not (
        match.is_extreme(largest, largest=True)
        and _is_softmax_along(shares, index_maps.reduced_axes(largest))
    ):
        return None
    count = math.prod(shares.shape[axis] for axis in index_maps.reduced_axes(shares))
    return ((1 - 4 * largest.dtype.eps) / count, INF) if type(count) is int and count else None


def peak_axes(value: Value, known: Known) -> frozenset[int] | None:
    """If a value is at most 0 and near 0 somewhere along some axes, as `x - max(x)` is, those axes."""
    value = _unscaled(value)
    if value.name == "_log_softmax":
        return index_maps.reduced_axes(value)
    sides = sides_of(value, known)
    if sides is None or not is_at_least(sides[1], sides[0], known):
        return None
    varying = {label for label in sides[1][1] if label is not None}
    rank = len(value.shape)
    along = frozenset(axis for axis in range(rank) if axis - rank not in varying)
    # A gathered segment maximum varies along every axis, and its segments lie along any.
    return along if any(value.shape[axis] != 1 for axis in along) else frozenset(range(rank))


def is_shifted_exp(value: Value) -> bool:
    """Whether a value is the `exp(x - max(x))` of a softmax that is written out."""
    return value.name == "exp" and peak_axes(value.args[0], Known(lambda each: each.fact.likely)) is not None


def _exponent_sides(terms: Value, known: Known) -> tuple[Element, Element] | None:
    """The `a` and `b` of `exp((a - b) / t)`, which is 1 or NaN where they are equal."""
    terms = match.through(terms, lambda each: each.is_cast and each.dtype.kind == "float")
    if terms.name not in ("exp", "exp2") or not (exponent := _unscaled(terms.args[0])).dtype.is_float:
        return None
    sides = sides_of(exponent, known)
    is_in_place = sides and sides[0][0].shape == terms.shape and sides[0][1] == index_maps.identity_map(terms)
    return sides if is_in_place else None


def _unscaled(value: Value) -> Value:
    """What a value is a multiple or a cast of. Where that is 0, so is the value, unless it is NaN."""
    for _ in range(match.NEAR):
        if value.name == "mul":
            operands = [each for each in value.inputs if each.shape == value.shape]
            # Either factor may be the shifted one.
            inner = max(operands, key=lambda each: each.has(Trait.ADDITION, Trait.CAST), default=None)
        else:
            inner = value.first if value.is_cast or (value.name == "div" and not value.kwargs) else None
        if inner is None or inner.shape != value.shape:
            break
        value = inner
    return value


def _is_softmax_along(shares: Value, axes: frozenset[int]) -> bool:
    return shares.name == "_softmax" and index_maps.reduced_axes(shares) <= axes


def _has_elements(value: Value) -> bool:
    return all(type(size) is int and size for size in value.shape)
