"""Tensors that are not a plain array of numbers: nested tensors, subclasses and those of `torch.func`."""

from __future__ import annotations

import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class Transparent(torch.Tensor):
    """A subclass on which every op means what it does on a plain tensor."""


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether no op model applies to a tensor: it is nested, packed by oneDNN, or runs ops in its own way."""
    if type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH:
        return tensor.is_nested or tensor.is_mkldnn
    return not isinstance(tensor, Transparent | FakeTensor) or tensor.is_nested


def is_transforming() -> bool:
    """Whether `vmap`, `grad` or another transform of `torch.func` is running."""
    return bool(torch._C._are_functorch_transforms_active())


def is_batched(value: object) -> bool:
    """Whether this stands for a whole batch of tensors under `vmap`."""
    while isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_batchedtensor(value):
            return True
        value = _functorch.get_unwrapped(value)
    return False


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that dispatch modes see for one inside a transform."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor
