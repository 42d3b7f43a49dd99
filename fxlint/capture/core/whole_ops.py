"""Composite ops that are recorded as one node, because taken apart they lose what makes them safe."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fxlint.capture.core.recorder import active_recorder
from fxlint.capture.core.recurrences import recurrent_kernels
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.torch_compat.dispatch import overriding, run_composite
from fxlint.torch_compat.patches import Shared
from fxlint.torch_compat.wrappers import is_transforming

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_ONE_HOT = torch.ops.aten.one_hot.default


def _run_attention(*args: Any) -> Any:
    *positional, scale, enable_gqa = args
    return run_composite(_ATTENTION, *positional, scale=scale, enable_gqa=enable_gqa)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    args = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    recorder = None if is_transforming() else active_recorder()  # `torch.func` takes no such `Function`.
    return recorder.record_attention(_run_attention, args) if recorder else _run_attention(*args)


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> Any:
    recorder = active_recorder()
    if recorder is None:
        return run_composite(_ONE_HOT, labels, num_classes)
    if isinstance(num_classes, int) and num_classes < 0 and labels.numel():
        num_classes = labels.max().item() + 1  # type: ignore[assignment]
    shape = (*labels.shape, num_classes)
    return recorder.record_whole("fxlint::one_hot", (labels, num_classes), _run_one_hot, [shape])


def _run_one_hot(labels: torch.Tensor, num_classes: int) -> Any:
    # Some releases of torch test the labels' range, which made-up values need not keep to.
    is_guessed = is_made_up(labels) and num_classes > 0
    return run_composite(_ONE_HOT, labels.clamp(0, num_classes - 1) if is_guessed else labels, num_classes)


_KERNELS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "one_hot": _one_hot,
    **recurrent_kernels(),
}
keeping_ops_whole = Shared(partial(overriding, _KERNELS))
