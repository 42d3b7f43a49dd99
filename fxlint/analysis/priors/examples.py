"""The kind of an input, told from its example's values, or from a sample of a weightless one."""

from __future__ import annotations

import torch

from fxlint.domain.dtypes import dtype_named
from fxlint.domain.ranges import Range
from fxlint.ops.tensors import range_of
from fxlint.sandbox.weightless.tensors import has_no_values, mark_of, sample_of
from fxlint.torch_compat.wrappers import is_opaque

_ROWS_TRIED = 64


def seen_in(example: torch.Tensor) -> Range:
    """One range for all positions."""
    seen = range_of(sample_of(example) if has_no_values(example) else example, by_position=False)
    return seen.but(shape=tuple(example.shape))


def first_zero_row(weights: torch.Tensor) -> int | None:
    """The first row that is all 0. A vector or a number counts as one row."""
    is_plain = weights.layout is torch.strided and weights.is_floating_point() and weights.itemsize > 1
    if not (is_plain and weights.numel()) or has_no_values(weights) or is_opaque(weights):
        return None
    rows = weights if weights.dim() > 1 else weights.reshape(1, -1)
    starts_with_zero = (rows.as_strided(rows.shape[:1], rows.stride()[:1]) == 0).nonzero()[:_ROWS_TRIED, 0]
    return next((row for row in starts_with_zero.tolist() if not rows[row].any()), None)


def axes_that_sum_to_one(example: torch.Tensor) -> list[int]:
    """The class axes of probabilities or one-hot rows, along which they are never all 0."""
    if example.layout is not torch.strided or example.is_complex() or example.is_meta or not example.numel():
        return []
    if (mark := mark_of(example)) and mark.sample is not None:
        if mark.softmax_of and mark.softmax_of[0] == example.shape:
            return [mark.softmax_of[1]]
        sample = sample_of(example).double()
        mean = float(sample.mean()) if sample.min() >= 0 else 0
        # Uniform noise has the right mean for an axis of two, so that one is no evidence.
        return [
            axis for axis, length in enumerate(example.shape) if length > 2 and abs(mean * length - 1) < 0.1
        ]
    if dtype_named(example.dtype).is_float8:
        example = example.half()
    if example.min() < 0:
        return []
    long_axes = (axis for axis, length in enumerate(example.shape) if length > 1)
    return [axis for axis in long_axes if (example.sum(axis, dtype=torch.float64) - 1).abs().max() < 1e-2]
