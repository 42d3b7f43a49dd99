"""How far apart two tensors are."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fxlint.equivalence.noise import typical
from fxlint.equivalence.shadows import is_float, widest


def alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one wide dtype, on one device."""
    dtypes = [widest(each.dtype) if is_float(each) else torch.int64 for each in (first, second)]
    dtype = torch.promote_types(*dtypes)
    return first.to(dtype), second.to(first.device, dtype)


def gaps(first: Tensor, second: Tensor) -> Tensor:
    """The absolute differences, and 0 where either is not finite."""
    first, second = alike(first, second)
    return torch.where(first.isfinite() & second.isfinite(), (first - second).abs().double(), 0)


def special_mismatches(first: Tensor, second: Tensor) -> Tensor:
    """Where one holds a NaN or an infinity and the other does not hold the same."""
    first, second = alike(first, second)
    return ~((first.isfinite() & second.isfinite()) | (first == second) | (first.isnan() & second.isnan()))


def scales(first: Tensor, second: Tensor) -> Tensor:
    """What each difference is relative to: the value, or the tensor's typical one if that is larger."""
    first, second = alike(first, second)
    sizes = torch.maximum(first.abs(), second.abs()).double().nan_to_num(0, 0, 0)
    return sizes.clamp(min=typical(sizes) or 1)


def largest(values: Tensor) -> float:
    return float(values.max()) if values.numel() else 0.0


def largest_error(values: Tensor, reference: Tensor) -> float:
    """Infinite if they do not even have the same shape and the same NaNs and infinities."""
    if values.shape != reference.shape or bool(special_mismatches(values, reference).any()):
        return math.inf
    return largest(gaps(values, reference))
