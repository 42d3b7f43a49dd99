"""Operands that are elements of one tensor, and so at some positions the same: `x[:, None] - x[None]`."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.domain.arrays import MAX_POSITIONS, NO, YES, Array, pick
from fxlint.domain.ranges import INF
from fxlint.ops.traits import Trait


@relation(Trait.ADDITION)
def minus_itself(value: Value, known: Known) -> Bound | None:
    same = coincidence(value)
    return None if same is None else (pick(same, 0.0, -INF), pick(same, 0.0, INF))


@relation(Trait.COMPARISON)
def compared_with_itself(value: Value, known: Known) -> Bound | None:
    same = coincidence(value)
    if same is None:
        return None
    if value.name in ("lt", "gt"):
        return 0.0, pick(same, 0.0, 1.0)
    same = same & ~np.any(known.range_of(value.args[0]).nan)
    return (0.0, pick(same, 0.0, 1.0)) if value.name == "ne" else (pick(same, 1.0, 0.0), 1.0)


@relation(Trait.ADDITION, proves=False)
def difference_in_order(value: Value, known: Known) -> Bound | None:
    """In `t[:, None] - t[None]` for sorted `t` or a running sum of one sign, the position gives the sign."""
    source, differing = _differing_axes(value) or (None, {})
    direction = _direction(source, known) if source else 0
    if not (
        source and direction and len(differing) == 1 and index_maps.reduced_axes(source) == set(differing)
    ):
        return None
    (labels,) = differing.values()
    if (positions := _positions_along(labels, value, 1)) is None:
        return None
    ahead = direction * (positions[0] - positions[1])
    return pick(ahead >= 0, 0.0, -INF), pick(ahead <= 0, 0.0, INF)


def coincidence(value: Value) -> Array | None:
    """If both operands are elements of one tensor, the positions at which they are the same element.

    It is all False where that is not known, as for `x[1:] - x[:-1]`.
    """
    if (found := _differing_axes(value)) is None:
        return None
    same: Array = YES
    for labels in found[1].values():
        if (positions := _positions_along(labels, value, same.size)) is None:
            return NO
        same = same & (positions[0] == positions[1])
    return same


def crossed_axes(value: Value) -> set[int]:
    """The axes along which the operands pair every element of one tensor with every other."""
    _, differing = _differing_axes(value) or (None, {})
    labels = {label for pair in differing.values() for label in pair}
    axes = {label for label in labels if isinstance(label, int)}
    return axes if axes == labels else set()


def _differing_axes(value: Value) -> tuple[Value, dict[int, tuple[Hashable, Hashable]]] | None:
    """The tensor behind both operands, and each of its axes along which they take different positions."""
    sides = match.difference_of(value) if value.has(Trait.ADDITION) else match.operand_pair(value)
    if sides is None or not sides[0][0].origins & sides[1][0].origins:
        return None
    (a, a_map), (b, b_map) = (index_maps.original(*each) for each in sides)
    if a is not b:
        return None
    return a, {
        axis: labels for axis, labels in enumerate(zip(a_map, b_map, strict=True)) if labels[0] != labels[1]
    }


def _positions_along(labels: tuple[Hashable, Hashable], value: Value, others: int) -> list[Array] | None:
    """The positions along two axes of the result, unless their table would be too large."""
    positions = []
    for label in labels:
        if not isinstance(label, int) or not isinstance(size := value.shape[label], int):
            return None
        if size**2 * others > MAX_POSITIONS:
            return None
        positions.append(np.arange(size).reshape((-1,) + (1,) * (-label - 1)))
    return positions


def _direction(value: Value, known: Known) -> int:
    """1 if a value rises along the axis that its op works on, -1 if it falls, and 0 if that is not known."""
    if value.name == "sort" and not value.position:
        return -1 if value.argument(2, "descending") else 1
    if value.name != "cumsum":
        return 0
    terms = known.range_of(value.args[0])
    return 1 if terms.min >= 0 else -1 if terms.max <= 0 else 0
