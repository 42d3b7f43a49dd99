"""Expressions that are computed again on selected rows, after the mask was made from them.

After `keep = width(boxes) > 0`, the value `width(boxes[keep])` is `width(boxes)[keep]`, and so positive.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxlint.analysis.index_maps import intact_target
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


def selection_of(value: Value, selections: dict[Value, Selection]) -> Selection | None:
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
