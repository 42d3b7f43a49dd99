"""What an op would cost to run, told from its arguments alone, and how much may be spent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxlint.torch_compat.dispatch import OpInfo
from fxlint.torch_compat.layouts import Layout, Layouts


@dataclass(frozen=True)
class Limits:
    elements: int
    """The largest result that is real."""
    drawn: int
    """The same for random or empty floats, whose exact values tell nothing."""
    exact: int
    """The same for integers and masks, on which the shapes of later results can depend."""
    work: int
    """The most multiplications in one real op."""
    total_bytes: int
    total_work: int
    """Once a total is spent, the limits above drop, though never below `floor`."""
    floor: int = 1 << 16
    made_up: int = 1 << 16
    """The largest result of a skipped op that gets memory, so that what follows from it is consistent."""


BUILDING = Limits(1 << 24, 1 << 22, 1 << 24, work=1 << 32, total_bytes=1 << 28, total_work=1 << 35)
RECORDING = Limits(1 << 18, 1 << 18, 1 << 21, 1 << 26, total_bytes=1 << 28, total_work=1 << 32, floor=1 << 14)
THOROUGH = Limits(1 << 26, 1 << 26, 1 << 26, work=1 << 35, total_bytes=1 << 30, total_work=1 << 35)
"""For a program that looks at its values, where that is enough to compute them all."""
UNLIMITED = Limits(1 << 62, 1 << 62, 1 << 62, work=1 << 62, total_bytes=1 << 62, total_work=1 << 62)

_SLOWNESS_OF_16_BITS = 16
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "_grouped_mm": 0}
_LOOKUPS = {"embedding", "index_select", "index"}
_SIZED = (
    "empty", "zeros", "ones", "full", "rand", "new_", "normal", "repeat", "upsample", "_upsample", "col2im",
    "max_unpool", "affine_grid", "_adaptive", "select_backward", "slice_backward", "unfold_backward",
)  # fmt: skip


@dataclass
class Allowance:
    """What has been spent under some limits, and what has been spared."""

    limits: Limits
    bytes: int = 0
    work: int = 0
    skipped_bytes: int = 0
    skipped_work: int = 0

    def is_heavy(self, work: int) -> bool:
        limits = self.limits
        return work > (limits.work if self.work < limits.total_work else limits.floor << 6)

    def limit_for(self, info: OpInfo, dtype: torch.dtype) -> int:
        limits = self.limits
        is_drawn = dtype.is_floating_point and (info.is_random or "empty" in info.name)
        limit = limits.drawn if is_drawn else limits.elements if dtype.is_floating_point else limits.exact
        if self.bytes < limits.total_bytes:
            return limit
        return limits.floor if is_drawn else max(limits.floor, limit >> 4)

    def is_large(self, info: OpInfo, results: Layouts) -> bool:
        return any(each and each.numel > self.limit_for(info, each.dtype) for each in results.each)

    def has_memory_for(self, made_up: Layout) -> bool:
        most = self.limits.made_up
        if self.bytes >= self.limits.total_bytes:
            return made_up.extent <= min(most, self.limits.floor)
        return made_up.extent <= (most if made_up.dtype.is_floating_point else most << 4)

    def would_fit(self, limits: Limits) -> bool:
        """Whether everything so far could have run for real within other totals."""
        fits_memory = self.bytes + self.skipped_bytes < limits.total_bytes
        return fits_memory and self.work + self.skipped_work < limits.total_work


def work_of(info: OpInfo, args: Sequence[Any]) -> int:
    """Roughly how many multiplications a product takes. Other ops cost no more than their tensors."""
    name = info.name
    if name in _MATRIX_PRODUCTS:
        a, b = args[_MATRIX_PRODUCTS[name] :][:2]
        work = a.numel() * math.prod(b.shape[-1:])
    elif name == "convolution":
        work = _per_channel(args[0]) * args[1].numel() // (1 if args[6] else max(math.prod(args[3]), 1))
    elif name == "convolution_backward":
        work = 2 * _per_channel(args[1 if args[7] else 0]) * args[2].numel()
    elif name.startswith("_scaled_dot_product") or name in ("_cdist_forward", "_euclidean_dist"):
        work = 2 * args[0].numel() * args[1].shape[-2]
    elif name.startswith("mkldnn_rnn_layer"):
        work = math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())
    elif name.startswith(("linalg_", "_linalg_")) and name != "linalg_vector_norm":
        work = args[0].numel() * math.prod(args[0].shape[-1:])
    else:
        return 0
    return int(work * (_SLOWNESS_OF_16_BITS if args[0].element_size() == 2 else 1))


def _per_channel(x: torch.Tensor) -> int:
    return x.numel() // max(math.prod(x.shape[1:2]), 1)


def largest_tensor(info: OpInfo, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> float:
    """A cheap estimate of the largest operand or result, which errs upward for the ops that can grow."""
    name = info.name
    largest = max([each.numel() for each in tensors], default=1)
    if info.is_pointwise or name == "where":
        return largest if len(tensors) < 2 else _broadcast_size(tensors)
    if name in _MATRIX_PRODUCTS or name in ("_cdist_forward", "_euclidean_dist"):
        a, b = args[_MATRIX_PRODUCTS.get(name, 0) :][:2]
        columns = b.shape[-1:] if name in _MATRIX_PRODUCTS else b.shape[-2:-1]
        return max(largest, math.prod(a.shape[:-1]) * math.prod(columns))
    if name in ("cat", "stack"):
        return sum(each.numel() for each in tensors)
    if name in _LOOKUPS and tensors[0].numel():
        rows = tensors[0].shape[args[1]] if name == "index_select" and tensors[0].dim() else None
        row = tensors[0].numel() // (rows or math.prod(tensors[0].shape[:1]))
        return max(largest, row * max((each.numel() for each in tensors[1:]), default=1))
    if name.startswith(_SIZED) or name == "im2col":
        sizes = next((arg for arg in args if isinstance(arg, list | tuple)), args[:1] if not tensors else ())
        size = math.prod(each for each in sizes if type(each) is int)
        if name in ("repeat", "im2col"):
            return largest * size
        return max(largest, size * (math.prod(tensors[0].shape[:2]) if "upsample" in name else 1))
    if name in ("arange", "linspace", "eye"):
        numbers = [abs(arg) for arg in args if isinstance(arg, int | float)]
        return max(numbers, default=1) ** (2 if name == "eye" else 1)
    return largest


def _broadcast_size(tensors: Sequence[torch.Tensor]) -> int:
    sizes: dict[int, int] = {}
    for tensor in tensors:
        for axis, size in enumerate(reversed(tensor.shape)):
            sizes[axis] = max(size, sizes.get(axis, 1))
    return math.prod(sizes.values())
