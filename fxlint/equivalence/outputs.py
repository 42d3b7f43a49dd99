"""What a run gives, as tensors with names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
