"""Degenerate matrices. A range cannot show the rank of a matrix, but a special value can."""

from __future__ import annotations

import numpy as np

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import CauseSet, Value
from fxlint.domain.arrays import with_rank
from fxlint.domain.specials import Special
from fxlint.ops.traits import Trait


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
    return [CauseSet(each.causes, each.extent) for each in uniform] if _is_quadratic(matrix) else []


def _is_quadratic(matrix: Value) -> bool:
    """Whether a matrix is made of squares, distances, or products of a tensor with itself."""

    def is_gram(value: Value) -> bool:
        factors = match.factors_of(value) if value.has(Trait.CONTRACTION) else ()
        return len({index_maps.original(each, index_maps.identity_map(each))[0] for each in factors}) == 1

    steps = match.producers([matrix], lambda each: each.is_pointwise or each.is_copy or each.is_total)
    return any(match.is_square(each) or each.name == "_cdist_forward" or is_gram(each) for each in steps)


def equal_eigenvalues_when(matrix: Value) -> Special | None:
    """A special value that makes a matrix 0, or a multiple of the identity."""
    for special in _whole_matrices(matrix):
        entries = with_rank(special.range.values, len(matrix.shape))
        first = entries[(0,) * (entries.ndim - 2)]
        if np.array_equal(first, first[0, 0] * np.eye(*first.shape)) and (first.size > 1 or first[0, 0] == 0):
            return special
    return None
