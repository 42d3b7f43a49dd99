"""`flash_attn.bert_padding`, which takes the padding out of a batch and puts it back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fxlint.sandbox.gpu import callers

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input[indices], input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    result = values.new_zeros((first_axis_dim, *values.shape[1:]))
    result[indices] = values
    return result


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])


def _packed(hidden_states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Any, ...]:
    indices = is_kept.flatten().nonzero().flatten()
    starts = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, starts, lengths.max().item()


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Any, ...]:
    """The tokens, their indices, the cumulative lengths, the longest length, and the lengths in use."""
    is_kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    results = _packed(hidden_states, is_kept, is_kept.sum(-1, dtype=torch.int32))
    # Earlier releases lack the last one.
    return results if callers.unpacks(4) else (*results, attention_mask.sum(-1, dtype=torch.int32))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Any, ...]:
    """Each row of the mask lists the lengths of the sequences in that row of the batch, and then zeros."""
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])
