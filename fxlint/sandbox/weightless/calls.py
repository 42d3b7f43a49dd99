"""Classifying an op's call for weightless mode, and predicting the layouts of its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxlint.sandbox.weightless.selections import masks_in, selection_layouts
from fxlint.sandbox.weightless.tensors import has_no_values, share_of
from fxlint.torch_compat.dispatch import Op, OpInfo, describe, tensors_among
from fxlint.torch_compat.layouts import Layouts, result_layouts

_UNUSUAL = ("_foreach", "_fused", "quantize", "_to_sparse", "_sparse", "_nested")
_MOST_TO_CONFIRM = 1 << 20


def operands_of(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_among(*args, *kwargs.values())


def is_ordinary(info: OpInfo, tensors: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether an op works on plain, dense CPU tensors alone."""
    device = kwargs.get("device")
    if (device is not None and device.type != "cpu") or kwargs.get("layout") not in (None, torch.strided):
        return False
    if device is not None and info.name == "empty_like":  # This is how a model leaves the meta device.
        return tensors[0].layout is torch.strided
    return not info.name.startswith(_UNUSUAL) and all(map(_is_plain, tensors))


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return tensor.is_cpu and is_dense and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def layouts_if_known(func: Op, args: Any, kwargs: dict[str, Any]) -> Layouts | None:
    """The layouts of an op's results, or None if torch cannot tell them without running it."""
    info = describe(func)
    try:
        if info.has_dynamic_shape or masks_in(func, args):
            return selection_layouts(func, args, kwargs)
        return result_layouts(func, args, kwargs)
    except NotImplementedError:
        return None
    except Exception:
        # Some meta kernels insist on what only a GPU needs, so the real one has the last word if it can.
        if all(each.numel() <= _MOST_TO_CONFIRM for each in operands_of(args, kwargs)):
            return None
        raise


def copies_storage(target: torch.Tensor, source: torch.Tensor) -> bool:
    """A deep copy moves the bytes of a whole storage, whatever their dtype."""
    is_whole = share_of(target) == share_of(source) == 1 and math.prod(source.shape) == target.numel()
    return target.dtype is source.dtype is torch.uint8 and is_whole and has_no_values(source)
