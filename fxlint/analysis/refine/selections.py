"""The ops that choose by a mask, and which element of the mask decides which element of an argument."""

from __future__ import annotations

from collections.abc import Iterator

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element
from fxlint.analysis.ir import Value
from fxlint.ops.traits import Trait


def choices_of(value: Value) -> Iterator[tuple[Element, bool, Element]]:
    """For each argument: the mask's element, the outcome that selects, and the selected element."""
    name, index_map = value.name, index_maps.identity_map(value)
    sides: list[tuple[object, bool]] = []
    mask = None
    if selection := match.selection_of(value):
        mask, sides = selection[0], [(selection[1], True), (selection[2], False)]
    elif name == "masked_select" and value.args[0].shape == value.args[1].shape:
        mask, sides, index_map = (
            value.args[1],
            [(value.args[0], True)],
            index_maps.identity_map(value.args[0]),
        )
    elif match.indices_of(value):
        yield from _chosen_by_index(value)
    if isinstance(mask, Value):
        for operand, outcome in sides:
            if isinstance(operand, Value):
                yield (
                    (mask, index_maps.broadcast_map(index_map, mask)),
                    outcome,
                    (operand, index_maps.broadcast_map(index_map, operand)),
                )


def _chosen_by_index(value: Value) -> Iterator[tuple[Element, bool, Element]]:
    source = value.args[0]
    index_map = index_maps.identity_map(source)
    given, is_read = match.indices_of(value), value.has(Trait.GATHER)
    axis, mask = given[0]
    if mask.dtype.kind == "bool" and len(given) == 1:
        if is_read or not value.argument(3, "accumulate"):
            yield (mask, index_map[axis : axis + len(mask.shape)]), is_read, (source, index_map)
    elif is_read and (tested := _mask_behind([index for _, index in given])):
        is_adjacent = given[-1][0] - axis + 1 == len(given)
        if is_adjacent and source.shape[axis : axis + len(given)] == tested.shape:
            yield (tested, index_map[axis : axis + len(given)]), True, (source, index_map)


def _mask_behind(indices: list[Value]) -> Value | None:
    """The tensor, if these are the columns of its `nonzero` in order."""
    found = set()
    for column, index in enumerate(indices):
        picked = None
        # Views of several columns could pair each with the wrong rows of the others.
        while index.first and (
            index.name in ("unbind", "select") or (len(indices) == 1 and index.has(Trait.VIEW))
        ):
            if index.name in ("unbind", "select"):
                picked = index.position if index.name == "unbind" else index.args[2]
                if len(indices) > 1 and not (
                    index.first.name == "nonzero" and index.argument(1, "dim", 0) in (1, -1)
                ):
                    return None
            index = index.first
        if index.name != "nonzero" or (len(indices) > 1 and picked != column):
            return None
        found.add(index.args[0])
    mask: Value = found.pop()
    return mask if not found and len(mask.shape) == len(indices) else None
