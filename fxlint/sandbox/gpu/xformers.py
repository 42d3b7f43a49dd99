"""`xformers.ops.memory_efficient_attention`, the masks that it takes, and two ops that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor, unbind
from torch.nn.functional import scaled_dot_product_attention

from fxlint.sandbox.gpu import usage
from fxlint.sandbox.gpu.attention import on_example
from fxlint.torch_compat.dispatch import plain_torch

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalMask",
    "BlockDiagonalMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "index_select_cat",
    "memory_efficient_attention",
    "scaled_index_add",
    "unbind",
]

MemoryEfficientAttentionCutlassOp = MemoryEfficientAttentionFlashAttentionOp = (None, None)
"""Values for `op`, which only picks a kernel."""


class _Rejected(ValueError, RuntimeError):
    """The first is what xformers raises. The second marks an error as the program's, and not fxlint's."""


class AttentionBias:
    def to(self, device: Any) -> Any:
        return self

    def visible(self, queries: int, keys: int) -> Tensor:
        raise RuntimeError(f"fxlint's stand-in for xformers does not know `{type(self).__name__}`")


class LowerTriangularMask(AttentionBias):
    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias


class LowerTriangularFromBottomRightMask(AttentionBias):
    def visible(self, queries: int, keys: int) -> Tensor:
        return _triangle(queries, keys, keys - queries)


@dataclass
class BlockDiagonalMask(AttentionBias):
    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    _batch_sizes: Sequence[int] | None = None
    is_causal: ClassVar[bool] = False

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        return cls(list(q_seqlen), list(q_seqlen if kv_seqlen is None else kv_seqlen))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        lengths = [each.shape[1] for each in tensors for _ in range(each.shape[0])]
        joined = torch.cat([each.flatten(0, 1) for each in tensors]).unsqueeze(0)
        return cls(lengths, lengths, [each.shape[0] for each in tensors]), joined

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(self.query_lengths, self.key_lengths, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that were joined, each with its batch axis again."""
        sizes = self._batch_sizes or [1] * len(self.query_lengths)
        lengths = [self.query_lengths[end - 1] for end in accumulate(sizes)]
        parts = tensor.split([size * length for size, length in zip(sizes, lengths, strict=True)], 1)
        return [part.reshape(size, -1, *tensor.shape[2:]) for part, size in zip(parts, sizes, strict=True)]

    def visible(self, queries: int, keys: int) -> Tensor:
        shapes = zip(self.query_lengths, self.key_lengths, strict=True)
        blocks = [torch.ones(shape, dtype=torch.bool) for shape in shapes]
        mask: Tensor = torch.block_diag(*(block.tril() if self.is_causal else block for block in blocks))
        return mask


class BlockDiagonalCausalMask(BlockDiagonalMask):
    is_causal = True


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Each tensor is [batch, length, channels], with any axes for heads before the channels."""
    usage.note("torch's attention in place of `xformers`")
    bias: Any = getattr(attn_bias, "_bias", attn_bias)
    is_tensor = isinstance(bias, Tensor) and not hasattr(bias, "materialize")
    dtypes = [each.dtype for each in (query, key, value, bias if is_tensor else query)]
    if len(set(dtypes)) > 1:
        found = " and ".join(map(str, dict.fromkeys(dtypes)))
        raise _Rejected(f"xformers needs the query, key, value and any bias in one dtype, but got {found}")
    q, k, v = (each.movedim(1, -2) for each in (query, key, value))
    is_causal = type(attn_bias).__name__ == "LowerTriangularMask"
    mask = None if is_causal or attn_bias is None else bias if is_tensor else _visible(attn_bias, q, k)
    if is_tensor and bias is not attn_bias:
        mask = bias.masked_fill(~_triangle(q.shape[-2], k.shape[-2], 0).to(q.device), -math.inf)
    with torch.autocast(q.device.type, enabled=False):  # It computes in the dtype that it is given.
        result = scaled_dot_product_attention(q, k, v, mask, p, is_causal, scale=scale)
    return result.movedim(-2, 1).contiguous().to(output_dtype or result.dtype)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([source[index].flatten() for source, index in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)


def _triangle(queries: int, keys: int, shift: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril(shift)


def _visible(mask: Any, q: Tensor, k: Tensor) -> Tensor:
    if isinstance(mask, AttentionBias):
        return mask.visible(q.shape[-2], k.shape[-2]).to(q.device)
    with plain_torch():  # It is a mask of the installed package, and depends on sizes alone.
        visible: Tensor = mask.materialize(on_example((q.shape[-2], k.shape[-2]))) == 0
        return visible
