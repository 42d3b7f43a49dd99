"""Attention over packed sequences, with the options of fused GPU kernels, computed on the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from fxlint.capture.recorder import active_recorder
from fxlint.capture.weightless.tensors import is_made_up
from fxlint.capture.whole_ops import attention_computed_by


@dataclass(frozen=True)
class Kernel:
    dropout: float = 0.0
    scale: float | None = None
    is_causal: bool = False
    """The last query sees the last key, which differs from torch's rule where their numbers differ."""
    window: Sequence[int] = (-1, -1)
    softcap: float = 0.0
    slopes: torch.Tensor | None = None

    def batched(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Each tensor is [batch, length, heads, channels]."""
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        if active_recorder() is None:
            return self._attend(q, k, v, self.slopes).transpose(1, 2).contiguous()
        return self._recorded(q, k, v, partial(self._attend, slopes=self.slopes)).transpose(1, 2).contiguous()

    def packed(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        q_starts: torch.Tensor,
        k_starts: torch.Tensor,
    ) -> torch.Tensor:
        """Each tensor is [tokens, heads, channels], and attention stays within each sequence."""
        recorder = active_recorder()

        def compute(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            starts = recorder.symbols.plain((q_starts, k_starts)) if recorder else (q_starts, k_starts)
            result = q.new_zeros((*q.shape[:-1], v.shape[-1]))
            if any(map(is_made_up, (q, k, v, *starts))):
                return result + v[:, :1, :1]
            spans = zip(*(pairwise(each.tolist()) for each in starts), strict=True)
            for row, (queries, keys) in enumerate(spans):
                rows, columns = (slice(None), slice(None), slice(*queries)), (..., slice(*keys), slice(None))
                slopes = (
                    self.slopes[row] if self.slopes is not None and self.slopes.dim() > 1 else self.slopes
                )
                if q[rows].numel() and k[columns].numel():
                    result[rows] = self._attend(q[rows], k[columns], v[columns], slopes)
            return result

        q, k, v = (each.transpose(0, 1).unsqueeze(0) for each in (q, k, v))
        result = self._recorded(q, k, v, compute, is_packed=True) if recorder else compute(q, k, v)
        return result.squeeze(0).transpose(0, 1).contiguous()

    def _recorded(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, compute: Any, *, is_packed: bool = False
    ) -> torch.Tensor:
        """One node, for attention over all keys: that bounds attention over some of them, or none."""
        recorder = active_recorder()
        assert recorder is not None
        is_square = recorder.symbols.plain(q.shape[-2]) <= recorder.symbols.plain(k.shape[-2])
        hides_keys = self.is_causal or tuple(self.window) != (-1, -1)
        options = {"may_have_no_key": is_packed or (hides_keys and not is_square)}
        args = (q, k, v, None, self.dropout, hides_keys or is_packed, self.scale, True)
        return attention_computed_by(lambda *each: compute(*each[:3]), args, options)

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slopes: torch.Tensor | None
    ) -> torch.Tensor:
        dtype, queries, keys = q.dtype, q.shape[-2], k.shape[-2]
        before, after = self.window[0], 0 if self.is_causal else self.window[1]
        with torch.autocast("cpu", enabled=False):
            q, k, v = (each.to(torch.promote_types(dtype, torch.float32)) for each in (q, k, v))
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
            bias = None
            if before >= 0 or after >= 0 or slopes is not None or self.softcap:
                ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
                bias = q.new_zeros(ahead.shape) if slopes is None else -slopes[..., None, None] * ahead.abs()
                hidden = (ahead > (after if after >= 0 else math.inf)) | (
                    -ahead > (before if before >= 0 else math.inf)
                )
                if self.softcap:
                    scores = q @ k.mT * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
                    bias = bias + (scores / self.softcap).tanh() * self.softcap
                    q = torch.zeros_like(q)
                bias = bias.masked_fill(hidden, -math.inf)
            return scaled_dot_product_attention(q, k, v, bias, self.dropout, scale=self.scale).to(dtype)
