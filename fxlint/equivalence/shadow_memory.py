"""A float64 shadow for the memory of every float tensor.

The program keeps its own tensors, in their own dtypes, so `finfo(x.dtype)` and every test of a dtype answer
as in the real run. Shadows belong to storages, so views and writes through them need no bookkeeping.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fxlint.torch_compat.kernels import is_zero_tensor

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def has_shadow(value: Any) -> bool:
    """Whether this is a float tensor with plain memory."""
    return (
        is_float(value)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta or is_zero_tensor(value))
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(widest(tensor.dtype))


@dataclass
class _Shadow:
    dtype: torch.dtype
    wide: Tensor
    seen: Tensor
    """The bits that the memory held when `wide` was last right. No op shows a write by NumPy or C++."""


class ShadowMemory:
    """`from_outside` widens memory that no op of the run has made, and `unseen` what no op has written."""

    def __init__(
        self,
        from_outside: Callable[[Tensor, Tensor], Tensor],
        unseen: Callable[[Tensor, torch.dtype], Tensor],
    ) -> None:
        self._from_outside, self._unseen = from_outside, unseen
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, _Shadow] = WeakKeyDictionary()

    def read(self, tensor: Tensor) -> Tensor:
        """The float64 values of a tensor, as a view of its shadow."""
        parts = _parts(tensor)
        shadow = self._shadow(parts, is_written=False)
        wide, seen, bits = _like(shadow.wide, parts), _like(shadow.seen, parts), parts.view(shadow.seen.dtype)
        if not torch.equal(seen, bits):
            whole = _whole(parts)
            changed = shadow.seen != whole.view(shadow.seen.dtype)
            shadow.wide[changed] = self._unseen(whole[changed].double(), parts.dtype)
            shadow.seen.copy_(whole.view(shadow.seen.dtype))
        return _assembled(wide, tensor)

    def write(self, tensor: Tensor, wide: Tensor, *, keep: bool = False) -> None:
        """Give a tensor these values. Unless `keep` is on, its own memory gets them too, rounded."""
        for axis, stride in enumerate(tensor.stride()):
            if not stride and tensor.shape[axis] > 1:  # An expanded tensor cannot be written to.
                tensor, wide = tensor.narrow(axis, 0, 1), wide.narrow(axis, 0, 1)
        if not keep:
            tensor.copy_(wide)
        parts = _parts(tensor)
        shadow = self._shadow(parts, is_written=True)
        _like(shadow.wide, parts).copy_(_parts_of_values(wide, tensor))
        _like(shadow.seen, parts).copy_(parts.view(shadow.seen.dtype))

    def _shadow(self, parts: Tensor, *, is_written: bool) -> _Shadow:
        storage = parts.untyped_storage()
        old, whole = self._shadows.get(storage), _whole(parts)
        if old is not None and old.dtype == parts.dtype and len(old.wide) == len(whole):
            return old
        wide = whole.to(torch.float64, copy=True)
        if old is not None and old.dtype == parts.dtype:  # It was resized.
            kept = min(len(old.wide), len(wide))
            wide[:kept] = old.wide[:kept]
        elif not is_written:
            wide = self._from_outside(wide, parts)
        shadow = self._shadows[storage] = _Shadow(
            parts.dtype, wide, whole.view(_BITS[whole.itemsize]).clone()
        )
        return shadow


def _parts(tensor: Tensor) -> Tensor:
    """The real numbers in a tensor's memory, without a pending conjugation or negation."""
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    if not (tensor.is_complex() or tensor.is_neg()):
        return tensor.detach()
    parts = torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device)
    if tensor.is_complex():
        doubled = [2 * stride for stride in strides]
        return parts.set_(tensor.untyped_storage(), 2 * int(offset), (*shape, 2), (*doubled, 1))
    return parts.set_(tensor.untyped_storage(), offset, shape, strides)


def _assembled(parts: Tensor, tensor: Tensor) -> Tensor:
    values = torch.view_as_complex(parts) if tensor.is_complex() else parts
    values = values.conj_physical() if tensor.is_conj() else values
    return -values if tensor.is_neg() else values


def _parts_of_values(values: Tensor, tensor: Tensor) -> Tensor:
    values = values.to(widest(tensor.dtype)).resolve_conj().resolve_neg()
    values = values.conj_physical() if tensor.is_conj() else values
    values = -values if tensor.is_neg() else values
    return torch.view_as_real(values) if tensor.is_complex() else values


def _whole(parts: Tensor) -> Tensor:
    return parts.as_strided((parts.untyped_storage().nbytes() // parts.itemsize,), (1,), 0)


def _like(flat: Tensor, parts: Tensor) -> Tensor:
    return flat.as_strided(parts.shape, parts.stride(), parts.storage_offset())
