"""The same program on a copy of its model, for the checks that would otherwise change the original."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import nn

from fxlint.capture.core.program import Program, is_weightless
from fxlint.errors import TargetError
from fxlint.sandbox.isolation import sandboxed
from fxlint.sandbox.structure import module_behind, owned_tensors
from fxlint.source.sites import failure_on_example
from fxlint.torch_compat.dispatch import map_leaves, storage_id, without_modes


def in_dtype(program: Program, name: str) -> Program:
    """The model and its float inputs, cast as `model.to(dtype)` casts."""
    dtype = getattr(torch, name)

    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().to(dtype).requires_grad_(value.requires_grad)
        return value

    args, kwargs = map_leaves(cast, (program.args, dict(program.kwargs)))
    # The values of frozen weights give proofs, so even large ones are really cast.
    is_frozen = not (is_weightless(program) or any(each.requires_grad for each in program.tensors))
    with without_modes() if is_frozen else nullcontext():
        return _on_a_copy(replace(program, args=args, kwargs=kwargs), lambda module: module.to(dtype))


def materialised(program: Program) -> Program:
    """The model with its lazy layers built, which takes one call."""
    module = module_behind(program.function)
    if module is None or not any(
        map(nn.parameter.is_lazy, (*torch.nn.Module.parameters(module), *module.buffers()))
    ):
        return program
    copied = _on_a_copy(program, lambda _: None)
    args, kwargs = map_leaves(
        lambda value: value.clone() if isinstance(value, torch.Tensor) else value,
        (program.args, dict(program.kwargs)),
    )
    try:
        with sandboxed(as_gpu=True), torch.no_grad():
            copied.function(*args, **kwargs)
    except Exception as error:
        raise failure_on_example(error) from error
    return copied


def stand_ins_for_copying(tensors: Iterable[torch.Tensor], modules: Iterable[Any]) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, with copies of those of the modules' tensors that it would fail on."""
    computed = {id(each): each.detach().clone() for each in tensors if not _can_deep_copy(each)}
    buffers = (each for module in modules if isinstance(module, nn.Module) for each in module.buffers())
    lazy = (each for each in buffers if isinstance(each, nn.UninitializedBuffer))
    return computed | {id(each): type(each)().to(each.device, each.dtype) for each in lazy}


def _can_deep_copy(tensor: torch.Tensor) -> bool:
    """False for a computed attribute, such as the weight under `weight_norm`, and for unusual buffers."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return tensor.is_leaf and (is_plain or tensor.requires_grad or isinstance(tensor, nn.Parameter))


def _on_a_copy(program: Program, change: Callable[[nn.Module], object]) -> Program:
    module = module_behind(program.function)
    if module is None:
        return program
    originals = owned_tensors(module)
    computed = stand_ins_for_copying(originals.values(), [module])
    try:
        copied = copy.deepcopy(module, computed)
    except (TypeError, RuntimeError) as error:
        raise TargetError(f"this check needs a copy of the model, which cannot be made: {error}") from error
    change(copied)
    unwritten = {
        storage_id(tensor): program.unwritten[storage_id(originals[path])]
        for path, tensor in owned_tensors(copied).items()
        if storage_id(originals[path]) in program.unwritten
    }
    method: Any = program.function
    function = copied if module is method else MethodType(method.__func__, copied)
    return replace(program, function=function, unwritten=unwritten)
