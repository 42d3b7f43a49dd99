"""The attention functions of `flash_attn` 2, with their signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxlint.capture.gpu import usage
from fxlint.capture.gpu.attention import Kernel

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


def _kernel(
    tensors: Sequence[Tensor],
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Kernel:
    usage.note("torch's attention in place of `flash_attn`")
    if return_attn_probs:
        raise RuntimeError("fxlint's stand-in for flash_attn does not return the attention probabilities")
    if any(each.dtype not in (torch.float16, torch.bfloat16) for each in tensors):
        raise RuntimeError("FlashAttention only supports the fp16 and bf16 data types")
    if len({each.dtype for each in tensors}) > 1:
        raise RuntimeError("FlashAttention needs queries, keys and values of one dtype")
    return Kernel(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _kernel((q, k, v), *args, **kwargs).batched(q, k, v)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if kwargs.pop("block_table", None) is not None:
        raise RuntimeError("fxlint's stand-in for flash_attn takes no `block_table`")
    return _kernel((q, k, v), *args, **kwargs).packed(q, k, v, cu_seqlens_q, cu_seqlens_k)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: Any, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)
