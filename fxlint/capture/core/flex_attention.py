"""`flex_attention` in plain ops, so that the program's `score_mod` and `mask_mod` are analysed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxlint.torch_compat.higher_order import safe_softmax
from fxlint.torch_compat.wrappers import is_batched


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Mapping[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output, then each row's log-sum-exp and largest score in base 2, or empty if not asked for."""
    if torch.is_autocast_enabled(device := query.device.type) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    if (group := query.shape[1] // key.shape[1]) != 1:
        key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(device, enabled=False):  # The kernel keeps its scores in float32.
        scores = query.to(wide) @ key.to(wide).transpose(-2, -1) * scale
        positions = [torch.arange(size, device=scores.device) for size in scores.shape]
        with _BatchedIndexing():
            mask = _at_each_position(block_mask[-1], 0, mask_mod_other_buffers)(*positions)
            # The kernel drops the gradient of a hidden score, even if the slope of `score_mod` is NaN there.
            scores = torch.where(mask, scores, scores.detach())
            scores = _at_each_position(score_mod, 1, score_mod_other_buffers)(scores, *positions)
        scores = torch.where(mask, scores.to(wide), -math.inf)
        output = safe_softmax(scores).to(query.dtype) @ value.to(query.dtype)
        unwanted = scores.new_zeros(0)
        total = _log_sum_exp(scores) / math.log(2) if kernel_options.get("OUTPUT_LOGSUMEXP") else unwanted
        largest = scores.detach().amax(-1) / math.log(2) if kernel_options.get("OUTPUT_MAX") else unwanted
    return output, total, largest


def _at_each_position(function: Callable[..., Any], scores: int, extra: Sequence[Any]) -> Callable[..., Any]:
    """Map a function over batch, head, query and key. It takes `scores` scores, then those four indices."""

    def mapped(*args: Any) -> Any:
        return function(*args, *extra)

    result: Callable[..., Any] = mapped
    for axis in reversed(range(4)):
        result = torch.vmap(result, (0,) * scores + tuple(0 if each == axis else None for each in range(4)))
    return result


def _log_sum_exp(scores: torch.Tensor) -> torch.Tensor:
    """The kernel gives -inf and no gradient for a hidden row, where `logsumexp` has NaN slopes."""
    is_hidden = scores.amax(-1, keepdim=True) == -math.inf
    return torch.where(is_hidden, scores.detach(), scores).logsumexp(-1)


class _BatchedIndexing(TorchFunctionMode):
    """`table[i]` would read a 0-d `i` as a Python int, which `vmap` refuses."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__:
            table, index = args
            parts = index if isinstance(index, tuple) else (index,)
            if any(map(is_batched, parts)) and all(isinstance(each, torch.Tensor | int) for each in parts):
                indices = [torch.as_tensor(each, device=table.device) for each in parts]
                return torch.ops.aten.index(table, indices)
        return func(*args, **(kwargs or {}))
