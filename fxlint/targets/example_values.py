"""Example arguments that match their specs."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from fxlint.domain.dtypes import dtype_named
from fxlint.errors import UsageError
from fxlint.sandbox.weightless.mode import Sparing, still_sparing
from fxlint.spelling import excerpt
from fxlint.targets.expressions import Quantity, evaluate
from fxlint.targets.specs import SizeSpec, Spec, TensorSpec, ValueSpec

_MAX_REAL_ELEMENTS = 2**30
_MAX_ELEMENTS = 2**40
"""Even a weightless tensor takes address space."""


def example_value(
    spec: Spec, sizes: Mapping[str, int], given: Any = None, device: torch.device | None = None
) -> Any:
    """The argument for a spec: `given` if that is a tensor which fits, or else a made-up one."""
    if isinstance(spec, ValueSpec):
        return spec.value
    if isinstance(spec, SizeSpec):
        return _whole(spec.size, sizes)
    dtype = getattr(torch, spec.dtype)
    shape = tuple(_whole(axis, sizes) for axis in spec.shape)
    low, high = _limits(spec, dtype, sizes)
    tensor = given
    if not _fits(given, dtype, shape, low, high):
        tensor = _made_up(spec.name, dtype, shape, low, high).to(device)
    return tensor.detach().requires_grad_() if spec.grad and not tensor.requires_grad else tensor


def device_of(function: Any) -> torch.device | None:
    """The accelerator that a model is on, if it is on one."""
    owner = getattr(function, "__self__", function)
    weight = next(torch.nn.Module.parameters(owner), None) if isinstance(owner, torch.nn.Module) else None
    return weight.device if weight is not None and weight.device.type not in ("cpu", "meta") else None


def _whole(size: Quantity, sizes: Mapping[str, int]) -> int:
    value = evaluate(size, sizes)
    if not 0 <= value < math.inf or value != int(value):
        raise UsageError(f"`{excerpt(size)}` is {excerpt(value)}, which is not a size")
    return int(value)


def _limits(spec: TensorSpec, dtype: torch.dtype, sizes: Mapping[str, int]) -> tuple[float, float]:
    """The declared range in the example, cut to what the dtype can hold. An open end is infinite."""
    low = -math.inf if spec.low is None else evaluate(spec.low, sizes)
    high = math.inf if spec.high is None else evaluate(spec.high, sizes)
    if spec.low is None and spec.high is None:
        return low, high
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    first, last = max(low, info.min), min(high, info.max)
    if not dtype.is_floating_point:
        first, last = math.ceil(first), math.floor(last)
    if first > last:
        raise UsageError(f"no {spec.dtype} value lies in {excerpt(low)}..{excerpt(high)}")
    return low if spec.low is None else first, high if spec.high is None else last


def _fits(given: Any, dtype: torch.dtype, shape: tuple[int, ...], low: float, high: float) -> bool:
    if not isinstance(given, torch.Tensor) or given.dtype != dtype or given.shape != shape:
        return False
    if (low, high) == (-math.inf, math.inf):
        return True
    # A range bounds the finite values. The user's NaN or inf says that the input can hold one.
    values = given.detach().float() if dtype_named(dtype).is_float8 else given.detach()
    values = values[values.isfinite()]
    return values.numel() == 0 or (low <= values.min().item() and values.max().item() <= high)


def _made_up(name: str, dtype: torch.dtype, shape: tuple[int, ...], low: float, high: float) -> torch.Tensor:
    most = _MAX_ELEMENTS if isinstance(still_sparing(), Sparing) else _MAX_REAL_ELEMENTS
    # An empty tensor still has strides, which multiply its other axes.
    if math.prod(shape) > most or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise UsageError(
            f"an example of shape {excerpt(list(shape))} is too large to build; "
            "name the long axis and give it a range that starts low"
        )
    # A generator for each name keeps the caller's RNG still, and one input's values apart from another's.
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if dtype == torch.bool:
        return torch.ones(shape, dtype=dtype)
    if dtype_named(dtype).is_float8:
        return _float8s(dtype, _floats(torch.float32, shape, low, high, generator), low, high)
    if dtype.is_floating_point or dtype.is_complex:
        return _floats(dtype, shape, low, high, generator)
    if math.isinf(low) or math.isinf(high):
        # 0 is a valid index into any table.
        return torch.full(shape, min(max(0, low), high), dtype=dtype)
    if low == high:
        return torch.full(shape, low, dtype=dtype)
    end = min(int(high) + 1, torch.iinfo(torch.int64).max)
    return torch.randint(int(low), end, shape, generator=generator).to(dtype)


def _floats(
    dtype: torch.dtype, shape: tuple[int, ...], low: float, high: float, generator: torch.Generator
) -> torch.Tensor:
    if math.isinf(low) and math.isinf(high):
        return torch.randn(shape, dtype=dtype, generator=generator)
    low, high = float(low), float(high)
    if math.isinf(low) or math.isinf(high):
        distance = torch.randn(shape, dtype=torch.float64, generator=generator).abs()
        values = high - distance if math.isinf(low) else low + distance
    else:
        share = torch.rand(shape, dtype=torch.float64, generator=generator)
        values = low * (1 - share) + high * share
    # Rounding to a narrow dtype can step just outside the range.
    values = values.clamp(low, high).to(dtype)
    up, down = (values.nextafter(values.new_tensor(end)) for end in (math.inf, -math.inf))
    return torch.where(values.double() < low, up, torch.where(values.double() > high, down, values))


def _float8s(dtype: torch.dtype, values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """The values rounded to float8, for which torch draws no random numbers, and kept in their range."""
    every = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    inside = every[every.isfinite() & (every >= low) & (every <= high)]
    if not inside.numel():
        raise UsageError(f"no {dtype_named(dtype)} value lies in {low}..{high}")
    return values.clamp(inside.min().item(), inside.max().item()).to(dtype)
