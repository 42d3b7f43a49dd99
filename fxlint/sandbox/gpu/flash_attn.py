"""The attention functions of `flash_attn` 2. Programs inspect the signatures of those without packing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxlint.sandbox.gpu import usage
from fxlint.sandbox.gpu.attention import Kernel, spans_between
from fxlint.sandbox.gpu.kv_cache import Cache
from fxlint.sandbox.gpu.rotary import rotated

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def accept(*tensors: Tensor | None) -> None:
    """Raise for the dtypes that the kernels raise for."""
    usage.note("torch's attention in place of `flash_attn`")
    dtypes = {each.dtype for each in tensors if each is not None}
    if dtypes - {torch.float16, torch.bfloat16}:
        raise RuntimeError("FlashAttention only supports the fp16 and bf16 data types")
    if len(dtypes) > 1:
        raise RuntimeError("FlashAttention needs queries, keys and values of one dtype")


def _results(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, returns_more: bool) -> Any:
    accept(q, k, v)
    result = kernel.attend(q, k, v)
    if not returns_more:
        return result
    return result, kernel.log_sums(q, k), kernel.weights(q, k) if kernel.dropout else q.new_zeros(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    kernel = Kernel(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _results(kernel, q, k, v, return_attn_probs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is None:
        keys = spans_between(cu_seqlens_k)
    else:
        k, v, keys = Cache(k, v, pages=block_table).read(cu_seqlens_k.diff())
    spans = list(zip(spans_between(cu_seqlens_q), keys, strict=False))
    kernel = Kernel(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, spans)
    return _results(replace(kernel, has_own_key=cu_seqlens_q is cu_seqlens_k), q, k, v, return_attn_probs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: Any, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append to the cache in place, and attend to it. As on a GPU, no gradient passes."""
    accept(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin)
    kernel = Kernel(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    cache = Cache(k_cache, v_cache, cache_batch_idx, block_table)
    with torch.no_grad():
        if k is not None:
            if v is None or cache_seqlens is None:
                raise RuntimeError("FlashAttention needs `v` and `cache_seqlens` to append keys to a cache")
            if rotary_cos is not None and rotary_sin is not None:
                start = torch.as_tensor(cache_seqlens, device=q.device).reshape(-1, 1).long()
                # Without a mask, all queries are at the first new position.
                steps = (q.shape[1] if kernel.hides_keys else 1, k.shape[1])
                q, k = (
                    rotated(
                        x,
                        rotary_cos,
                        rotary_sin,
                        start + torch.arange(n, device=q.device),
                        rotary_interleaved,
                    )
                    for x, n in zip((q, k), steps, strict=True)
                )
            cache_seqlens = cache.append(k, v, cache_seqlens)
        elif rotary_cos is not None:
            raise RuntimeError("FlashAttention needs new keys to apply a rotary embedding")
        result, log_sums = cache.attend(
            kernel, q, cache_seqlens, cache_leftpad, k is not None, return_softmax_lse
        )
    return (result, log_sums) if return_softmax_lse else result
