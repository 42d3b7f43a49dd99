"""Scatters and the gathers that read them back: what an index says about the slots that it reaches."""

from __future__ import annotations

from collections.abc import Hashable

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.match import Scatter
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.domain.dtypes import INT64
from fxlint.domain.ranges import INF
from fxlint.domain.sizes import Size
from fxlint.domain.specials import Cause
from fxlint.ops.traits import Trait

_SLOTS = "slots that are not reached by"


@relation(Trait.GATHER)
def slot_read_back(value: Value, known: Known) -> Bound | None:
    """A slot that is read by the index that filled it has a term, so a count is 1 or more."""

    def never_lowers(step: Value) -> bool:
        if step.shape != step.args[0].shape:
            return False
        if step.is_cast:  # Rounding keeps a whole number at 1 or above.
            return step.dtype.kind == "float" and known.range_of(step.args[0]).whole
        adds = step.name == "add" and step.dtype.is_float and not step.kwargs
        is_guard = (adds and known.range_in(step.args[1]).is_nonnegative) or match.is_choice(
            step, largest=True
        )
        return is_guard and step.dtype is step.args[0].dtype

    scatter = slot_read_by(value, never_lowers)
    if scatter is None or not known.range_in(scatter.source).is_finite:
        return None
    table = match.through(value.args[0], never_lowers)
    is_maximum = scatter.reduce == "amax"
    least = known.range_in(scatter.source).min if is_maximum else _least_sum(scatter, table, known)
    if (
        least is None
        or match.through(value.args[0], lambda each: never_lowers(each) and not each.is_cast) is table
    ):
        return None if least is None else (least, INF)
    return (min(least, 1), INF) if least >= 0 else None


@relation(Trait.SCATTER, "bincount", "sum")
def every_slot_filled(value: Value, known: Known) -> Bound | None:
    scatter = match.scatter_of(value)
    least = _least_sum(scatter, value, known) if scatter and leaves_no_slot_empty(value) else None
    return None if least is None else (least, INF)


def _least_sum(scatter: Scatter, total: Value, known: Known) -> float | None:
    """A bound on each slot that gets a term."""
    source, start = known.range_in(scatter.source), known.range_in(scatter.start)
    grows = scatter.reduce == "sum" and source.is_nonnegative and start.is_nonnegative and source.is_finite
    if total.dtype.is_float:
        is_exact = not isinstance(scatter.source, Value) or total.dtype.holds(scatter.source.dtype)
    else:  # No tensor has enough elements for a count to wrap in 64 bits.
        is_exact = source.whole and max(source.max, start.max) <= 1 and total.dtype is INT64
    return source.min if grows and is_exact else None


def slot_read_by(
    gather: Value, is_transparent: match.Test = lambda _: False, scatter: Scatter | None = None
) -> Scatter | None:
    """The scatter, if each element of a gather reads the slot to which the same element of its source went.

    Unless it is given, that scatter made the gather's table, up to transparent ops.
    """
    found = match.gather_of(gather)
    if found is None:
        return None
    scatter = scatter or match.scatter_of(match.through(gather.args[0], is_transparent))
    axis, index = found
    if scatter is None or (axis, gather.shape) != (scatter.axis, scatter.shape):
        return None
    own = index_maps.identity_map(gather)

    def element(each: Value) -> index_maps.Element | None:
        if len(each.shape) not in (1, len(own)):
            return None
        index_map = (own[axis],) if len(each.shape) == 1 else index_maps.broadcast_map(own, each)
        return index_maps.original(each, index_map)

    return scatter if element(index) is not None and element(index) == element(scatter.index) else None


def index_identity(index: Value) -> Hashable:
    """The same for all views of one index, such as `index` and `index[:, None].expand(...)`."""
    return _SLOTS, match.through(index, lambda each: each.has(Trait.VIEW) or index_maps.is_exact_cast(each))


def is_empty_slot(cause: Cause) -> bool:
    return isinstance(cause.subject, tuple) and cause.subject[0] == _SLOTS


def reaches_every_slot(index: Value, axis: int, length: Size) -> bool:
    """Whether each line of an index along an axis holds all of 0 to `length - 1`."""
    name = index.name
    if name == "arange":
        start, step = (index.args[0], index.argument(2, "step", 1)) if len(index.args) > 1 else (0, 1)
        wraps = index.dtype.max < (length if isinstance(length, int) else 2**31) - 1
        return number_in(start) == 0 and number_in(step) == 1 and index.shape[0] == length and not wraps
    if name == "randperm" or (
        name == "sort" and index.position == 1 and axis in index_maps.reduced_axes(index)
    ):
        return index.shape[axis] == length
    if _is_group(index) and len(index.shape) == 1:
        distinct = index.results[0]
        return distinct is not None and length in distinct.shape and not isinstance(length, int)
    if name == "cat":
        along = index.argument(1, "dim", 0) % len(index.shape) == axis
        parts = (
            len(p.shape) == len(index.shape) and reaches_every_slot(p, axis, length) for p in index.args[0]
        )
        return any(parts) if along else all(parts)
    if name == "stack":
        new_axis = index.argument(1, "dim", 0) % len(index.shape)
        return axis != new_axis and all(
            reaches_every_slot(p, axis - (axis > new_axis), length) for p in index.args[0]
        )
    if index.first is None:
        return False
    # A number of copies that varies may be 0.
    copies = index.args[1][0] if name == "repeat" and len(index.shape) == 1 else 0
    if index_maps.is_exact_cast(index) or (isinstance(copies, int) and copies):
        return reaches_every_slot(index.first, axis, length)
    inner = index_maps.source_axis(index, index.first, axis) if index.is_movement else None
    return inner is not None and reaches_every_slot(index.first, inner, length)


def _is_group(index: Value) -> bool:
    """Whether an index is the inverse that `unique` gives."""
    return match.is_unique(index) and index.position == 1


def leaves_no_slot_empty(value: Value) -> bool:
    scatter = match.scatter_of(value)
    if scatter is None:
        return False
    index, axis = scatter.index, scatter.axis
    if value.name == "bincount" and _is_group(index) and not value.argument(2):
        return True  # The length follows the greatest index.
    spans_other_axes = all(
        scatter.shape[each] == size for each, size in enumerate(value.shape) if each != axis
    )
    return spans_other_axes and reaches_every_slot(index, 0 if scatter.by_slices else axis, value.shape[axis])


def overwritten_by(value: Value) -> Value | None:
    """The source, if an op writes it over all of its first argument, as when a permutation is undone."""
    scatter = match.scatter_of(value) if value.has(Trait.SCATTER) else None
    source = scatter.source if scatter and scatter.reduce is None else None
    is_exact = isinstance(source, Value) and source.dtype is value.dtype
    return source if isinstance(source, Value) and is_exact and leaves_no_slot_empty(value) else None
