"""The same program in another float dtype."""

from __future__ import annotations

import copy
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import nn

from fxlint.capture.program import Program
from fxlint.capture.structure import owned_tensors
from fxlint.errors import TargetError
from fxlint.torch_compat.dispatch import map_leaves, storage_id


def in_dtype(program: Program, name: str) -> Program:
    """A copy of the model and of its float inputs, cast as `model.to(dtype)` casts."""
    dtype = getattr(torch, name)

    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().to(dtype).requires_grad_(value.requires_grad)
        return value

    args, kwargs = map_leaves(cast, (program.args, dict(program.kwargs)))
    module = getattr(program.function, "__self__", program.function)
    if not isinstance(module, nn.Module):
        return replace(program, args=args, kwargs=kwargs)
    originals = owned_tensors(module)
    # A computed attribute, such as the weight under `weight_norm`, cannot be deep-copied.
    computed = {id(tensor): tensor.detach().clone() for tensor in originals.values() if not tensor.is_leaf}
    try:
        converted = copy.deepcopy(module, computed).to(dtype)
    except (TypeError, RuntimeError) as error:
        raise TargetError(f"the model cannot be copied to check it in {name}: {error}") from error
    unwritten = {
        storage_id(tensor): program.unwritten[storage_id(originals[path])]
        for path, tensor in owned_tensors(converted).items()
        if storage_id(originals[path]) in program.unwritten
    }
    function = converted if module is program.function else MethodType(program.function.__func__, converted)  # type: ignore[attr-defined]
    return replace(program, function=function, args=args, kwargs=kwargs, unwritten=unwritten)
