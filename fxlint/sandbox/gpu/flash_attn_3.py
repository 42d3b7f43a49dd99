"""The attention functions of FlashAttention 3, which is imported as `flash_attn_interface`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxlint.sandbox.gpu import callers, flash_attn
from fxlint.sandbox.gpu.attention import Kernel, spans_between

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

_FOR_SPEED = {"deterministic", "num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "max_seqlen_q"}


def _reject(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _FOR_SPEED and (isinstance(value, Tensor) or value):
            raise RuntimeError(f"fxlint's stand-in for FlashAttention 3 takes no `{name}`")


def _results(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, returns_sums: bool) -> Any:
    flash_attn.accept(q, k, v)
    result = kernel.attend(q, k, v)
    # Earlier releases always return both.
    is_pair = returns_sums or callers.unpacks(2) or callers.takes_first()
    return (result, kernel.log_sums(q, k)) if is_pair else result


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    _reject(others)
    return _results(Kernel(0.0, softmax_scale, causal, window_size, softcap), q, k, v, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, num_heads_q: int | None = None, **kwargs: Any) -> Any:
    if qkv.dim() == 5 or num_heads_q is None:
        q, k, v = qkv.unbind(2)
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    _reject(others)
    queries, keys = spans_between(cu_seqlens_q, seqused_q), spans_between(cu_seqlens_k, seqused_k)
    spans = list(zip(queries, keys, strict=False))
    has_own_key = cu_seqlens_q is cu_seqlens_k and seqused_q is seqused_k
    kernel = Kernel(0.0, softmax_scale, causal, window_size, softcap, None, spans, has_own_key)
    return _results(kernel, q, k, v, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    **options: Any,
) -> Any:
    known = inspect.signature(flash_attn.flash_attn_with_kvcache).parameters
    shared = {name: options.pop(name) for name in known if name in options}
    _reject(options)
    return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, block_table=page_table, **shared)
