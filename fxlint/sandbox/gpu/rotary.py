"""`flash_attn.layers.rotary`, and the Triton kernel behind it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fxlint.sandbox.gpu import usage

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of channels, turned by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`x` is [..., length, heads, channels], and the tables are [..., length, pairs]."""
    cos, sin = (torch.stack((each, each), -1 if interleaved else -2).flatten(-2) for each in (cos, sin))
    part = x[..., : cos.shape[-1]]
    part = part * cos.unsqueeze(-2) + rotate_half(part, interleaved) * sin.unsqueeze(-2)
    return part if cos.shape[-1] == x.shape[-1] else torch.cat((part, x[..., cos.shape[-1] :]), -1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | slice, interleaved: bool) -> Tensor:
    """As the kernels do it: in float32, with no gradient for the tables, and no turn past their end."""
    cos, sin = cos.detach().float(), sin.detach().float()
    if isinstance(positions, Tensor):
        positions = positions.clamp(0, cos.shape[0])
        cos, sin = nn.functional.pad(cos, (0, 0, 0, 1), value=1), nn.functional.pad(sin, (0, 0, 0, 1))
    return apply_rotary_emb_torch(x.float(), cos[positions], sin[positions], interleaved).to(x.dtype)


def _positions(x: Tensor, offsets: Tensor | int, starts: Tensor | None) -> Tensor | slice:
    if starts is None and not isinstance(offsets, Tensor):
        return slice(offsets, offsets + x.shape[1])
    steps = torch.arange(x.shape[-3], device=x.device)
    if starts is None:
        return steps + torch.as_tensor(offsets)[:, None]
    sequence = torch.bucketize(steps, starts[1:-1].long(), right=True)
    return steps - starts[sequence] + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)


def _written(x: Tensor, result: Tensor) -> Tensor:
    """Autograd does not see the kernel write, so only the result has the turn in its gradient."""
    x.data.copy_(result.detach())
    return result


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    usage.note("torch's ops in place of the rotary embedding of `flash_attn`")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    if isinstance(positions, slice) and positions.stop > cos.shape[0]:
        raise RuntimeError("the rotary tables are shorter than the sequence with its offset")
    result = rotated(x, cos, -sin if conjugate else sin, positions, interleaved)
    return _written(x, result) if inplace else result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: Tensor | int = 0
) -> Tensor:
    k, v = kv.unbind(2)
    return _written(
        kv, torch.stack((apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets), v), 2)
    )


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Tensor | int = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`qkv` has an axis of three before its heads, or else `num_heads_q` heads of queries first."""
    if is_stacked := qkv.dim() == 5:
        q, k, v = qkv.unbind(2)
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    k = apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets)
    return _written(qkv, torch.stack((q, k, v), 2) if is_stacked else torch.cat((q, k, v), 2))


class RotaryEmbedding(nn.Module):
    """With `scale_base` it is XPos. Subclasses use the original's private names, so it has those."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        decay = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _shares(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, -self._shares(device))

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if table is not None and seqlen <= self._seq_len_cached and table.dtype == dtype:
            return
        rates = self.inv_freq
        if self.pos_idx_in_fp32 and rates.dtype != torch.float32:
            rates = self._compute_inv_freq(device)
        steps = torch.arange(seqlen, device=device, dtype=rates.dtype)[:, None]
        cos, sin = (steps * rates).cos(), (steps * rates).sin()
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale ** ((steps - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / gain).to(dtype), (sin / gain).to(dtype)
            cos, sin = cos * gain, sin * gain
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Tensor | int = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        for_keys = tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *tables, *for_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_keys, self.interleaved, seqlen_offset)
