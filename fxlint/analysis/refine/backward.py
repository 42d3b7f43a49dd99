"""Backward propagation: the ranges that a condition implies for the values before it."""

from __future__ import annotations

from fxlint.analysis import index_maps, match
from fxlint.analysis.context import Context
from fxlint.analysis.index_maps import Element, IndexMap
from fxlint.analysis.ir import Value
from fxlint.analysis.refine.inverse import (
    between,
    implied,
    implied_difference,
    implied_for_all,
    outcome_of,
)
from fxlint.domain.arrays import anywhere
from fxlint.domain.ranges import INF, Range, intersection, intersection_or_nearest
from fxlint.ops.traits import Trait


def consequences(value: Value, index_map: IndexMap, allowed: Range) -> dict[Element, Range]:
    known: dict[Element, Range] = {}

    def visit(value: Value, index_map: IndexMap, allowed: Range, depth: int) -> None:
        if value.name == "_euclidean_dist" and not anywhere(allowed.has_zero):
            # It is the root of a number in its own dtype, and so is far from subnormal.
            least = value.dtype.round(value.dtype.smallest**0.5 / 2)
            allowed = intersection(allowed, between(value.dtype, least, INF, nan=True))
        earlier = known.get((value, index_map))
        known[value, index_map] = allowed = allowed if earlier is None else intersection(earlier, allowed)
        if not depth:
            return
        behind = dict(index_maps.behind(value, index_map))
        if value.is_movement and value.args[0].dtype is value.dtype:
            visit(value.args[0], behind[value.args[0]], allowed, depth - 1)
        elif value.is_pointwise:
            allowed = intersection_or_nearest(allowed, value.fact.proven.merged())
            for operand, limit in implied(value, allowed):
                if operand in behind:
                    visit(operand, behind[operand], limit, depth - 1)
            for (a, b), signs in implied_difference(value, allowed):
                for user in a.users:
                    if user.name == "sub" and user.args == (a, b) and not user.kwargs:
                        known[user, index_map] = signs
        elif value.first and all(type(size) is int and size for size in value.first.shape[1:]):
            # In `(sizes > 0).all(-1)`, what holds of a row holds of each element in it.
            inner = index_maps.reduced_map(value, index_map)
            is_by_row = inner is not None and inner[:1] != (index_maps.EVERY,)
            has_elements = is_by_row or all(type(size) is int and size for size in value.first.shape)
            for operand, limit in implied_for_all(value, allowed) if inner and has_elements else ():
                visit(operand, inner or (), limit, depth - 1)

    visit(value, index_map, allowed, match.DEPTH)
    return known


def consequences_for_all(value: Value, allowed: Range, context: Context) -> dict[Value, Range]:
    known: dict[Value, Range] = {}

    def visit(value: Value, allowed: Range, depth: int) -> None:
        known[value] = allowed = intersection(known[value], allowed) if value in known else allowed
        allowed = intersection_or_nearest(allowed, value.fact.proven.merged())
        steps: list[tuple[Value, Range]] = []
        if index_maps.keeps_every_element(value):
            steps = [(value.args[0], allowed)]
        elif value.is_pointwise:
            steps = list(implied(value, allowed))
            for pair, signs in implied_difference(value, allowed):
                context.learned.differences[pair] = signs
                known.update(
                    {
                        user: signs
                        for user in pair[0].users
                        if user.name == "sub" and user.args == pair and not user.kwargs
                    }
                )
        else:
            steps = list(implied_for_all(value, allowed))
            is_zero_for_zeros = value.has(Trait.REDUCTION) and value.has(Trait.KEEPS_ZERO)
            if is_zero_for_zeros and not value.shape and outcome_of(allowed):
                context.learned.not_all_zero.add(value.args[0])
        for operand, limit in steps if depth else ():
            # All of an empty selection says nothing about the tensor that it is broadcast against.
            if (
                operand.shape == value.shape
                or not value.is_pointwise
                or all(type(size) is int and size for size in value.shape)
            ):
                visit(operand, limit, depth - 1)

    visit(value, allowed, match.DEPTH)
    return known
