"""Between real tensors and the constant ranges that stand for them."""

from __future__ import annotations

import numpy as np
import torch

from fxlint.domain.arrays import MAX_POSITIONS, excess_axes
from fxlint.domain.dtypes import dtype_named
from fxlint.domain.ranges import Range, union


def range_of(tensor: torch.Tensor, *, by_position: bool = True) -> Range:
    """The values that a tensor holds now, position by position as far as the cap allows."""
    dtype, shape = dtype_named(tensor.dtype), tuple(tensor.shape)
    if dtype.name == "opaque" or tensor.is_meta:
        return Range.anything(dtype).but(shape=shape)
    if tensor.layout is not torch.strided:
        stored = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
        return union(range_of(stored, by_position=False), Range.exactly(dtype, 0)).but(shape=shape)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.numel() == 0:
        return Range.exactly(dtype, 0).but(shape=shape)
    if dtype.is_float8:  # Torch has next to no kernels for float8.
        return range_of(tensor.half(), by_position=by_position).but(dtype=dtype)
    if tensor.is_complex():
        parts = [range_of(part, by_position=by_position) for part in (tensor.real, tensor.imag)]
        return union(*parts).but(dtype=dtype)
    if by_position and tensor.numel() <= MAX_POSITIONS:
        return Range.exactly(dtype, _array(tensor)).but(shape=shape)
    axes = excess_axes(shape) if by_position else tuple(range(tensor.dim()))

    def over_axes(part: torch.Tensor, reduce: str) -> np.ndarray:
        return _array(getattr(part, reduce)(axes, keepdim=True) if axes else part)

    if not dtype.is_float:
        if not dtype.min and dtype.max > 255:  # Torch cannot reduce the wide unsigned dtypes.
            values = _array(tensor)
            return Range(dtype, values.min(), values.max(), shape=shape)
        return Range(dtype, over_axes(tensor, "amin"), over_axes(tensor, "amax"), shape=shape)
    low, high = over_axes(tensor, "amin"), over_axes(tensor, "amax")
    if np.isfinite(low).all() and np.isfinite(high).all():
        return Range(dtype, low, high, whole=bool(tensor.frac().eq(0).all()), shape=shape)
    finite = tensor.isfinite()
    return Range(
        dtype, over_axes(tensor.where(finite, np.inf), "amin"),
        over_axes(tensor.where(finite, -np.inf), "amax"),
        nan=over_axes(tensor.isnan(), "any"), pinf=over_axes(tensor.isposinf(), "any"),
        ninf=over_axes(tensor.isneginf(), "any"), shape=shape,
    )  # fmt: skip


def tensor_of(constant: Range) -> torch.Tensor:
    """The tensor that a constant range of static shape stands for."""
    values = torch.from_numpy(np.array(constant.values))
    return values.to(getattr(torch, constant.dtype.name)).expand(constant.shape).contiguous()


def _array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.cpu()
    return np.array((tensor.double() if tensor.is_floating_point() else tensor).numpy())
