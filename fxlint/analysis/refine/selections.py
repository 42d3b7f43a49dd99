"""What a mask says about the elements that it selects.

Value numbering extends that to an expression which is computed again on the selected rows: after
`keep = width(boxes) > 0`, the value `width(boxes[keep])` is `width(boxes)[keep]`, and so positive.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element, intact_target
from fxlint.analysis.ir import Value, key_of, substituted
from fxlint.ops.traits import Trait

_ROUND_ALIKE = Trait.ARITHMETIC, Trait.CLAMP, Trait.MAXIMUM, Trait.MINIMUM, Trait.CAST, Trait.MOVEMENT


@dataclass(frozen=True)
class Selection:
    """A value is `whole[mask]`, for a mask on the leading axes."""

    whole: Value
    mask: Value
    is_exact: bool = True
    """False once a step may round differently for the selection than for the whole, as a sum can."""


def numbered_selection(value: Value, selections: dict[Value, Selection]) -> Selection | None:
    if value.name == "index":
        mask = value.args[1][0]
        is_rows = len(value.args[1]) == 1 and mask.dtype.kind == "bool"
        return Selection(value.args[0], mask) if is_rows else None
    if value.name == "slice" and value.first in selections and value.shape == value.args[0].shape:
        return selections[value.args[0]]
    found = [selections[each] for each in value.inputs if each in selections]
    if (
        not found
        or any(each.mask is not found[0].mask for each in found)
        or not _works_by_row(value, selections)
    ):
        return None
    if len(found[0].mask.shape) > 1 and not value.is_pointwise:
        return None

    def unselected(arguments: Any) -> Any:
        return key_of(
            substituted(arguments, lambda each: selections[each].whole if each in selections else each)
        )

    wanted = (
        value.name,
        value.position,
        value.dtype,
        unselected(value.args),
        key_of(sorted(value.kwargs.items())),
    )
    for user in found[0].whole.users:
        if (
            user.name,
            user.position,
            user.dtype,
            key_of(user.args),
            key_of(sorted(user.kwargs.items())),
        ) == wanted:
            rounds_alike = (
                value.has(*_ROUND_ALIKE) and not value.kwargs.get("alpha")
            ) or not value.dtype.is_float
            return Selection(user, found[0].mask, rounds_alike and all(each.is_exact for each in found))
    return None


def _works_by_row(value: Value, selections: dict[Value, Selection]) -> bool:
    rank = len(value.shape)
    if value.is_pointwise:
        return all((len(each.shape) == rank) == (each in selections) for each in value.inputs)
    source = value.args[0]
    if value.inputs != (source,):
        return False
    is_by_axis = value.has(Trait.VIEW, Trait.SLICE, Trait.SPLIT, Trait.REDUCTION)
    return is_by_axis and bool(source.shape) and intact_target(value, source, 0) == 0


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
