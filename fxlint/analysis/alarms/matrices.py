"""Degenerate matrices. A range cannot show the rank of a matrix, but a special value can."""

from __future__ import annotations

import numpy as np

from fxlint.analysis import index_maps
from fxlint.analysis.ir import CauseSet, Value, unmoved
from fxlint.analysis.relations.order import is_square
from fxlint.domain.arrays import with_rank
from fxlint.domain.specials import Special

NEED_FULL_RANK = {"linalg_inv_ex", "_linalg_solve_ex", "linalg_cholesky_ex", "_linalg_slogdet"}
_DEPTH = 8


def _whole_matrices(matrix: Value) -> list[Special]:
    is_wide = all(isinstance(size, int) and size > 1 for size in matrix.shape[-2:])
    specials = matrix.fact.specials if is_wide else ()
    return [
        each
        for each in specials
        if not each.unfillable & {-1, -2} and each.range.is_constant and each.range.is_finite
    ]


def singular_when(matrix: Value) -> list[CauseSet]:
    """The causes that give a covariance or a kernel matrix equal rows.

    A matrix that is passed in, such as a camera's, is taken to be invertible.
    """
    uniform = [each for each in _whole_matrices(matrix) if each.range.value is not None]
    return [CauseSet(each.causes, each.extent) for each in uniform] if _is_quadratic(matrix, _DEPTH) else []


def _is_quadratic(value: Value, depth: int) -> bool:
    value = unmoved(value)
    if is_square(value) or value.name == "_cdist_forward":
        return True
    if value.name in ("mm", "bmm"):
        first, second = (
            index_maps.original(each, index_maps.identity_map(each))[0] for each in value.args[:2]
        )
        return first is second
    is_on_the_way = value.is_pointwise or value.name in ("sum", "mean")
    return bool(depth) and is_on_the_way and any(_is_quadratic(each, depth - 1) for each in value.inputs)


def equal_eigenvalues_when(matrix: Value) -> Special | None:
    """A special value that makes a matrix 0, or a multiple of the identity."""
    for special in _whole_matrices(matrix):
        entries = with_rank(special.range.values, len(matrix.shape))
        first = entries[(0,) * (entries.ndim - 2)]
        if np.array_equal(first, first[0, 0] * np.eye(*first.shape)) and (first.size > 1 or first[0, 0] == 0):
            return special
    return None
