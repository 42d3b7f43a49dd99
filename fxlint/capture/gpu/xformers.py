"""`xformers.ops.memory_efficient_attention`, and the masks that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor, unbind
from torch.nn.functional import scaled_dot_product_attention

from fxlint.capture.gpu import usage

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalMask",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "memory_efficient_attention",
    "unbind",
]


class AttentionBias:
    pass


class LowerTriangularMask(AttentionBias):
    pass


@dataclass
class BlockDiagonalMask(AttentionBias):
    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    _batch_sizes: Sequence[int] | None = None
    is_causal: ClassVar[bool] = False

    @classmethod
    def from_seqlens(cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None) -> Any:
        return cls(list(q_seqlen), list(q_seqlen if kv_seqlen is None else kv_seqlen))

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(self.query_lengths, self.key_lengths, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that were joined, each with its batch axis again."""
        sizes = self._batch_sizes or [1] * len(self.query_lengths)
        lengths = [self.query_lengths[end - 1] for end in accumulate(sizes)]
        parts = tensor.split([size * length for size, length in zip(sizes, lengths, strict=True)], 1)
        return [part.reshape(size, -1, *tensor.shape[2:]) for part, size in zip(parts, sizes, strict=True)]

    def visible(self) -> Tensor:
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
    q, k, v = (each.movedim(1, -2) for each in (query, key, value))
    is_causal = isinstance(attn_bias, LowerTriangularMask)
    mask: Any = attn_bias.visible() if isinstance(attn_bias, BlockDiagonalMask) else attn_bias
    result = scaled_dot_product_attention(q, k, v, None if is_causal else mask, p, is_causal, scale=scale)
    return result.movedim(-2, 1).contiguous().to(output_dtype or result.dtype)
