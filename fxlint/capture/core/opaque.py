"""Calls that the op models do not describe: those on nested tensors or subclasses, and unknown ops."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from fxlint.sandbox.structure import owned_tensors, tensors_in
from fxlint.sandbox.weightless.calls import operands_of
from fxlint.torch_compat.dispatch import OpInfo
from fxlint.torch_compat.live import is_plain_op
from fxlint.torch_compat.wrappers import is_opaque


def is_opaque_call(info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return info.name.startswith(("_nested", "to_mkldnn")) or any(map(is_opaque, operands_of(args, kwargs)))


def description_of(op: Any, operands: list[torch.Tensor], outcome: Any) -> str:
    """What to list as unchecked. All the ops on one kind of tensor make one entry for each line."""
    name = op.__name__.partition(".")[0]
    if not is_plain_op(op):
        return f"the higher-order op {name}"
    tensor = next(filter(is_opaque, (*operands, *(each for _, each in tensors_in(outcome)))), None)
    if tensor is None:
        return str(op).rpartition(".")[0]
    kind = "nested tensor" if tensor.is_nested else "oneDNN tensor" if tensor.is_mkldnn else None
    return f"operations on a {kind or type(tensor).__name__}"


def tensors_used_by(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among an op's arguments, and those that a function among them holds."""
    held: list[Any] = [args, kwargs]
    for function in filter(callable, (*args, *kwargs.values())):
        held.append(owned_tensors(function))
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                held.append(cell.cell_contents)
    return [each for _, tensor in tensors_in(held) for each in (tensor, *parts_of(tensor))]


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors in which a subclass keeps its values."""
    held = vars(tensor).values() if is_opaque(tensor) else ()
    return [each for part in held if isinstance(part, torch.Tensor) for each in (part, *parts_of(part))]
