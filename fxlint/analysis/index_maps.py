"""Which element of an earlier tensor stands behind a given element of a later one.

An index map has a label for each axis of a tensor. Starting from one element of a later tensor, equal
index maps on the same value mean the same element of it, whatever views and broadcasts lie on the way.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from fxlint.analysis.ir import Value, key_of
from fxlint.ops.traits import Trait

IndexMap = tuple[Hashable, ...]
Element = tuple[Value, IndexMap]

EVERY = "every"
"""The label of a reduced axis: the statement holds for each position along it."""


def identity_map(value: Value) -> IndexMap:
    rank = len(value.shape)
    return tuple(None if size == 1 else axis - rank for axis, size in enumerate(value.shape))


def broadcast_map(index_map: IndexMap, operand: Value) -> IndexMap:
    offset = len(index_map) - len(operand.shape)
    return tuple(None if size == 1 else index_map[offset + axis] for axis, size in enumerate(operand.shape))


def behind(value: Value, index_map: IndexMap) -> Iterator[Element]:
    """The elements from which a pointwise op or a movement makes this one."""
    if value.is_pointwise:
        for operand in value.inputs:
            if len(operand.shape) <= len(index_map):
                yield operand, broadcast_map(index_map, operand)
    elif value.is_movement and value.first:
        yield value.first, moved_map(value, index_map)


def moved_map(value: Value, index_map: IndexMap) -> IndexMap:
    """The index map of a movement's argument."""
    source = value.args[0]
    axis_map = value.axis_maps.get(source)
    touched = _touched_axis(value)
    if value.name == "gather" and (picked := _picked_map(value, index_map)):
        return picked
    if axis_map is not None and (value.has(Trait.VIEW) or touched is not None):
        labels: list[Hashable] = []
        for axis, (size, targets) in enumerate(zip(source.shape, axis_map, strict=True)):
            if size == 1:
                labels.append(None)
            elif touched and axis == touched[0]:
                labels.append((touched[1], size, tuple(index_map[target] for target in targets or ())))
            elif (target := intact_target(value, source, axis)) is not None:
                labels.append(index_map[target])
            else:
                break
        else:
            return tuple(labels)
    whole = (value.name, key_of(value.args[1:]), value.position, source.shape, index_map)
    return tuple(None if size == 1 else (whole, axis) for axis, size in enumerate(source.shape))


def _picked_map(gather: Value, index_map: IndexMap) -> IndexMap | None:
    """A `gather` keeps each element in its row, and picks the place there by all its coordinates."""
    shape = gather.args[0].shape
    axis = gather.args[1] % max(len(shape), 1)
    if len(shape) != len(gather.shape) or any(
        a != b for i, (a, b) in enumerate(zip(shape, gather.shape, strict=True)) if i != axis
    ):
        return None
    place = (("gather", gather.args[2]), shape[axis], index_map) if shape and shape[axis] != 1 else None
    return tuple(place if i == axis else label for i, label in enumerate(index_map))


def _touched_axis(value: Value) -> tuple[int, Hashable] | None:
    """For a movement that picks along one axis alone, that axis and how it picks."""
    rank = max(len(value.args[0].shape), 1)
    how: Any = value.args[2:]
    if value.has(Trait.SLICE) or value.name == "index_select":
        return value.argument(1, "dim", 0) % rank, (value.name.replace("index_select", "index"), key_of(how))
    if value.name == "index":
        given = [(axis, index) for axis, index in enumerate(value.args[1]) if index is not None]
        if len(given) == 1 and (given[0][1].dtype.kind == "int" or len(given[0][1].shape) == 1):
            return given[0][0], ("index", key_of(given[0][1:]))
    return None


def intact_target(value: Value, source: Value, axis: int) -> int | None:
    """The axis of the result that is this axis of an argument, neither split, merged nor resized."""
    axis_map = value.axis_maps.get(source)
    targets = axis_map[axis] if axis_map else None
    long = [target for target in targets or () if value.shape[target] != 1]
    return long[0] if len(long) == 1 and value.shape[long[0]] == source.shape[axis] else None


def source_axis(value: Value, source: Value, target: int) -> int | None:
    """The axis of an argument whose lines are, unchanged, the lines of a movement along `target`."""
    touched = _touched_axis(value)
    if not value.has(Trait.VIEW, Trait.SPLIT) and touched is None:
        return None
    axes = (axis for axis in range(len(source.shape)) if intact_target(value, source, axis) == target)
    axis = next(axes, None)
    return None if touched and touched[0] == axis and value.name != "slice" else axis


def reduced_map(value: Value, index_map: IndexMap) -> IndexMap | None:
    """The index map of a reduction's argument."""
    source = value.args[0]
    axis_map = value.axis_maps.get(source)
    if axis_map is None:
        return None
    return tuple(
        None if size == 1 else index_map[targets[0]] if targets else EVERY
        for size, targets in zip(source.shape, axis_map, strict=True)
    )


def reduced_axes(value: Value) -> frozenset[int]:
    axis_map = value.axis_maps.get(value.args[0], ())
    return frozenset(axis for axis, targets in enumerate(axis_map) if targets is None)


def maps_meet(a: Any, b: Any) -> bool:
    """Whether two index maps can name one element. Labels nest where a reshape or an index lies between."""
    if a is EVERY or b is EVERY or a == b:
        return True
    return isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b) and all(map(maps_meet, a, b))


def keeps_every_element(value: Value) -> bool:
    """Whether each element of the argument is in the result. No copies at all is a way to expand."""
    may_vanish = value.has(Trait.BROADCAST) and not all(type(n) is int and n for n in value.shape)
    return value.has(Trait.VIEW) and not may_vanish


def is_exact_cast(value: Value) -> bool:
    return value.is_cast and value.dtype.holds(value.args[0].dtype)


def original(value: Value, index_map: IndexMap) -> Element:
    """The element that this one is a copy of."""
    while value.first and (value.is_movement or is_exact_cast(value)):
        value, index_map = next(behind(value, index_map))
    return value, index_map


def cone(value: Value, index_map: IndexMap, depth: int) -> set[Element]:
    """The elements that this one is computed from by a few pointwise steps, itself included."""
    found = {(value, index_map)}
    frontier = [(value, index_map, depth)]
    while frontier:
        value, index_map, left = frontier.pop()
        for element in behind(value, index_map) if left else ():
            if element not in found and not element[0].fact.is_constant:
                found.add(element)
                frontier.append((*element, left - value.is_pointwise))
    return found
