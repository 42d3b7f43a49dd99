"""The kind of an input, told from its example's values, or from a sample of a weightless one."""

from __future__ import annotations

import torch

from fxlint.domain.dtypes import dtype_named
from fxlint.domain.ranges import Range
from fxlint.ops.tensors import range_of
from fxlint.sandbox.weightless.tensors import has_no_values, mark_of, sample_of


def seen_in(example: torch.Tensor) -> Range:
    """One range for all positions."""
    seen = range_of(sample_of(example) if has_no_values(example) else example, by_position=False)
    return seen.but(shape=tuple(example.shape))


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
