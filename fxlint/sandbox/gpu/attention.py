"""Attention over packed sequences, with the options of fused GPU kernels, computed on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fxlint.sandbox.listener import listener
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.torch_compat.dispatch import plain_torch

_TILE = 128


def on_example(value: Any) -> Any:
    """A size or a tensor as the example has it. Only real results may depend on this, and no bound."""
    return listener.value.on_example(value) if listener.value else value


def numbers_in(tensor: Tensor) -> list[int]:
    """The example's values, or none if they are made up."""
    with plain_torch():
        return [] if is_made_up(plain := on_example(tensor)) else plain.tolist()


def spans_between(starts: Tensor, used: Tensor | None = None) -> list[slice]:
    """The tokens of each sequence, from cumulative lengths and perhaps the number of each that is used."""
    spans = [slice(*each) for each in pairwise(numbers_in(starts))]
    if used is None:
        return spans
    return [slice(each.start, each.start + n) for each, n in zip(spans, numbers_in(used), strict=False)]


@dataclass(frozen=True)
class Kernel:
    """Each tensor is [batch, length, heads, channels], or [tokens, heads, channels] if there are `spans`."""

    dropout: float = 0.0
    scale: float | None = None
    is_causal: bool = False
    """The last query sees the last key, which differs from torch's rule where their numbers differ."""
    window: Sequence[int] = (-1, -1)
    softcap: float = 0.0
    slopes: Tensor | None = None
    spans: Sequence[tuple[slice, slice]] | None = None
    """The queries and the keys of each sequence. Attention stays within each."""
    has_own_key: bool = False
    """Set where each query of those sequences is known to have a key."""

    @property
    def hides_keys(self) -> bool:
        return self.is_causal or tuple(self.window) != (-1, -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One node, for attention over all keys: that bounds attention over some of them, or none."""
        q, k, v = map(self._heads_first, (q, k, v))
        if (recorder := listener.value) is None:
            result = self._results(q, k, v)
        else:
            is_packed = self.spans is not None
            args = (q, k, v, None, self.dropout, self.hides_keys or is_packed, self.scale, True)
            options = {"may_have_no_key": is_packed or self._may_have_no_key(q, k)}
            result = recorder.record_attention(lambda *each: self._results(*each[:3]), args, options)
        result = result.transpose(1, 2)
        return (result if self.spans is None else result.squeeze(0)).contiguous()

    def log_sums(self, q: Tensor, k: Tensor) -> Tensor:
        """The logarithm of each softmax sum, with the heads before the queries. It passes no gradient."""

        def compute(q: Tensor, k: Tensor, *_: Any) -> Tensor:
            result = q.new_zeros(q.shape[:-1], dtype=torch.float32)
            for rows, columns, slopes in self._sequences(q, k):
                sums = self._scores(q[rows], k[columns], slopes).logsumexp(-1)
                result[rows] = sums.masked_fill(sums == -math.inf, math.inf)
            return result

        q, k = (self._heads_first(each.detach()) for each in (q, k))
        args = (q, k, self.slopes, self.scale, self._may_have_no_key(q, k))
        result = _as_one_node("fxlint::attention_log_sums", args, compute, q.shape[:-1])
        return result if self.spans is None else result.squeeze(0)

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        """[sequences, heads, queries, keys], padded to whole tiles. None is marked as dropped."""
        q, k = (self._heads_first(each.detach()) for each in (q, k))
        count, lengths = q.shape[0], [q.shape[2], k.shape[2]]
        if self.spans:
            count = len(self.spans)
            lengths = [max(each.stop - each.start for each in side) for side in zip(*self.spans, strict=True)]
        shape = (count, q.shape[1], *((each + _TILE - 1) // _TILE * _TILE for each in lengths))
        plain_shape = on_example(shape)

        def compute(q: Tensor, k: Tensor, *_: Any) -> Tensor:
            result = q.new_zeros(plain_shape)
            for row, (rows, columns, slopes) in enumerate(self._sequences(q, k)):
                part = self._scores(q[rows], k[columns], slopes).softmax(-1).nan_to_num()
                result[row : row + len(part), :, : part.shape[2], : part.shape[3]] = part
            return result

        return _as_one_node("fxlint::attention_weights", (q, k, self.scale), compute, shape)

    def _heads_first(self, x: Tensor) -> Tensor:
        return (x if self.spans is None else x.unsqueeze(0)).transpose(1, 2)

    def _may_have_no_key(self, q: Tensor, k: Tensor) -> bool:
        if self.spans is not None:
            return not self.has_own_key
        return self.hides_keys and bool(on_example(q.shape[-2]) > on_example(k.shape[-2]))

    def _sequences(self, q: Tensor, k: Tensor) -> Iterator[tuple[Any, Any, Tensor | None]]:
        """The index of each sequence's queries and of its keys, and its slopes."""
        whole = slice(None)
        if self.spans is None:
            yield whole, whole, self.slopes
        elif not (is_made_up(q) or is_made_up(k)):
            for row, (queries, keys) in enumerate(self.spans):
                is_shared = self.slopes is None or self.slopes.dim() == 1
                slopes = self.slopes if self.slopes is None or is_shared else self.slopes[row]
                yield (whole, whole, queries), (whole, whole, keys), slopes

    def _results(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.spans is None:
            return self._result(q, k, v, self.slopes)
        # The sums, of nothing, keep the result tied to arguments whose values are made up.
        result = q.new_zeros((*q.shape[:-1], v.shape[-1])) + sum(
            x[..., :0].sum().to(q.dtype) for x in (q, k, v)
        )
        for rows, columns, slopes in self._sequences(q, k):
            if q[rows].numel() and k[columns].numel():
                result[rows] = self._result(q[rows], k[columns], v[columns], slopes)
        return result

    def _result(self, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            dtype, (q, k, v) = q.dtype, _widened(q, k, v)
            if self.softcap:
                bias, q = self._scores(q, k, slopes), torch.zeros_like(q)
            else:
                bias = self._bias(q, k, slopes) if self.hides_keys or slopes is not None else None
            return scaled_dot_product_attention(q, k, v, bias, self.dropout, scale=self.scale).to(dtype)

    def _scores(self, q: Tensor, k: Tensor, slopes: Tensor | None) -> Any:
        with torch.autocast(q.device.type, enabled=False):
            q, k = _widened(q, k)
            scores = q @ k.mT * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
            if self.softcap:
                scores = (scores / self.softcap).tanh() * self.softcap
            return scores + self._bias(q, k, slopes)

    def _bias(self, q: Tensor, k: Tensor, slopes: Tensor | None) -> Tensor:
        queries, keys = q.shape[-2], k.shape[-2]
        before, after = (each if each >= 0 else math.inf for each in self.window)
        ahead = torch.arange(keys, device=q.device) - torch.arange(queries, device=q.device)[:, None]
        ahead = ahead - (keys - queries)
        bias = q.new_zeros(ahead.shape) if slopes is None else -slopes[..., None, None] * ahead.abs()
        return bias.masked_fill((ahead > (0 if self.is_causal else after)) | (-ahead > before), -math.inf)


def _widened(q: Tensor, *others: Tensor) -> list[Tensor]:
    """In float32, and with a head for each head of the queries."""
    return [each.float().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (q, *others)]


def _as_one_node(name: str, args: Sequence[Any], compute: Callable[..., Tensor], shape: Any) -> Tensor:
    recorder = listener.value
    return recorder.record_whole(name, args, compute, [shape]) if recorder else compute(*args)
