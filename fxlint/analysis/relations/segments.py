"""Scatters and the gathers that read them back: what an index says about the slots that it reaches."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from fxlint.analysis import index_maps
from fxlint.analysis.ir import Value, number_in, unmoved
from fxlint.domain.sizes import Size
from fxlint.domain.specials import Cause

_SLOTS = "slots that are not reached by"


@dataclass(frozen=True)
class Segments:
    """A scatter that combines the elements of `source` into the slots of `start`."""

    start: Value
    axis: int
    index: Value
    source: Value
    reduce: str
    """`sum`, `amax`, `amin`, or another of torch's names."""


def segments_of(value: Value) -> Segments | None:
    if value.name in ("scatter_add", "index_add") and value.kwargs.get("alpha", 1) == 1:
        reduce = "sum"
    elif value.name in ("scatter_reduce", "index_reduce"):
        reduce = value.args[4]
    else:
        return None
    start, axis, index, source = value.args[:4]
    return Segments(start, axis % len(start.shape), index, source, reduce) if start.shape else None


def gathered_by(value: Value) -> tuple[int, Value] | None:
    """For a gather along one axis, that axis and the index."""
    if value.name in ("gather", "index_select") and value.args[0].shape:
        return value.args[1] % len(value.args[0].shape), value.args[2]
    if value.name == "index":
        given = [(axis, index) for axis, index in enumerate(value.args[1]) if index is not None]
        if len(given) == 1 and given[0][1].dtype.kind == "int":
            return given[0]
    return None


def index_identity(index: Value) -> Hashable:
    """The same for all views of one index, such as `index` and `index[:, None].expand(...)`."""
    while index.first and (index.name in index_maps.VIEWS or index_maps.is_exact_cast(index)):
        index = index.first
    return _SLOTS, index


def is_empty_slot(cause: Cause) -> bool:
    return isinstance(cause.subject, tuple) and cause.subject[0] == _SLOTS


def same_slots(scatter: Segments, gather: Value) -> bool:
    """Whether each element of a gather reads the slot to which the same element of the source went."""
    found = gathered_by(gather)
    if found is None or found[0] != scatter.axis or len(gather.shape) != len(scatter.source.shape):
        return False
    axis, index = found
    index_map = index_maps.identity_map(gather)
    covers_source = len(scatter.index.shape) == 1 or scatter.index.shape == scatter.source.shape

    def element(each: Value) -> index_maps.Element | None:
        if len(each.shape) not in (1, len(index_map)):
            return None
        return index_maps.original(
            each, (index_map[axis],) if len(each.shape) == 1 else index_maps.broadcast_map(index_map, each)
        )

    same_index = element(index) is not None and element(index) == element(scatter.index)
    return same_index and covers_source and gather.shape == scatter.source.shape


def reaches_every_slot(index: Value, axis: int, length: Size) -> bool:
    """Whether each line of an index along an axis holds all of 0 to `length - 1`."""
    name = index.name
    if name == "arange":
        start, step = (index.args[0], index.argument(2, "step", 1)) if len(index.args) > 1 else (0, 1)
        return number_in(start) == 0 and number_in(step) == 1 and index.shape[0] == length
    if name == "randperm" or (
        name == "sort" and index.position == 1 and axis in index_maps.reduced_axes(index)
    ):
        return index.shape[axis] == length
    if "unique" in name and index.position == 1 and len(index.shape) == 1:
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
    if index_maps.is_exact_cast(index) or (
        name == "repeat" and len(index.shape) == 1 and index.shape[0] != 0
    ):
        return reaches_every_slot(index.first, axis, length)
    inner = index_maps.source_axis(index, index.first, axis) if index.is_movement else None
    return inner is not None and reaches_every_slot(index.first, inner, length)


def leaves_no_slot_empty(value: Value) -> bool:
    if value.name == "bincount":
        # The length follows the greatest index, unless a least length is given.
        inverse = "unique" in value.args[0].name and value.args[0].position == 1 and not value.argument(2)
        return inverse or reaches_every_slot(value.args[0], 0, value.shape[0])
    scatter = segments_of(value)
    if scatter is None or not scatter.index.shape:
        return overwritten_by(value) is not None
    index, axis = scatter.index, scatter.axis
    if value.name.startswith("index_"):
        return reaches_every_slot(index, 0, value.shape[axis])
    spans_other_axes = all(
        index.shape[other] == size for other, size in enumerate(value.shape) if other != axis
    )
    return spans_other_axes and reaches_every_slot(index, axis, value.shape[axis])


def overwritten_by(value: Value) -> Value | None:
    """The source, if an op writes it over all of its first argument, as when a permutation is undone."""
    if value.name == "index_put" and not value.argument(3, "accumulate"):
        given = [(axis, index) for axis, index in enumerate(value.args[1]) if index is not None]
        (axis, index), source = given[0], value.args[2]
        is_full = len(given) == 1 and len(index.shape) == 1 and index.dtype.kind == "int"
        line = 0
    elif value.name in ("index_copy", "scatter") and value.shape and "reduce" not in value.kwargs:
        axis, index, source = value.args[1] % len(value.shape), value.args[2], value.args[3]
        is_full = index.shape == value.shape if value.name == "scatter" else len(index.shape) == 1
        line = axis if value.name == "scatter" else 0
    else:
        return None
    is_full = is_full and isinstance(source, Value) and source.dtype is value.dtype
    return source if is_full and reaches_every_slot(index, line, value.shape[axis]) else None


def is_histogram(value: Value, depth: int = 4) -> bool:
    """Counts by slot, which add up to the number of things counted, and so cannot all be low or high."""
    value = unmoved(value)
    if value.name in ("bincount", "histc") or ("unique" in value.name and value.position == 2):
        return True
    if (scatter := segments_of(value)) is not None:
        return scatter.source.fact.is_constant
    return (
        bool(depth)
        and value.name in ("sum", "add")
        and all(is_histogram(each, depth - 1) for each in value.inputs)
    )
