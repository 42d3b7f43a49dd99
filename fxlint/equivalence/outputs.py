"""A run's outputs as named tensors, and the distance between two of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxlint.equivalence.noise import typical
from fxlint.equivalence.shadow_memory import is_float, widest
from fxlint.sandbox.structure import tensors_in


def leaves_of(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors, arrays and numbers in a result, each with the subscripts that reach it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, np.ndarray | np.number | np.bool_):
        if value.dtype.kind in "biufc":
            yield path, torch.from_numpy(np.array(value))
    elif isinstance(value, bool | int | float | complex):
        yield path, torch.from_numpy(np.array(value))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves_of(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves_of(item, f"{path}[{position}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves_of(getattr(value, field.name, None), f"{path}.{field.name}")
    else:
        yield from tensors_in(value, path)


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([each.flatten() for each in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def paired(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[tuple[str, str]] | None:
    """Which outputs correspond: by path, or by order where only the containers differ. None if none do."""
    if first.keys() == second.keys():
        return [(path, path) for path in first]
    both_have_keys = all(any("['" in path for path in each) for each in (first, second))
    return None if len(first) != len(second) or both_have_keys else list(zip(first, second, strict=True))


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
