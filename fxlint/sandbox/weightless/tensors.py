"""What a weightless tensor is: a plain CPU tensor on pages that are never touched, with a mark.

The mark is on the storage, so views, `.data` and `nn.Parameter` keep it, and no subclass is needed.
"""

from __future__ import annotations

import mmap
import sys
from dataclasses import dataclass
from functools import cache

import torch

from fxlint.torch_compat.dispatch import storage_of
from fxlint.torch_compat.layouts import Layout

SAMPLE_SIZE = 1024

_MARK = "_fxlint_stand_in"
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Mark:
    """The memory does not hold what the program would have put there."""

    sample: torch.Tensor | None = None
    """Typical values. Without one, the memory itself holds made-up values, and ops can run on it."""
    cursor: int = 0
    """The part of the sample that stands for the next part of the memory to be written."""
    softmax_of: tuple[tuple[int, ...], int] | None = None
    """A shape, and the axis along which it sums to 1."""


MADE_UP = Mark()


def mark_of(tensor: torch.Tensor) -> Mark | None:
    return getattr(storage_of(tensor), _MARK, None)


def set_mark(tensor: torch.Tensor, mark: Mark | None) -> None:
    if (storage := storage_of(tensor)) is not None:
        setattr(storage, _MARK, mark)


def is_made_up(tensor: torch.Tensor) -> bool:
    """Whether a tensor is weightless, or was computed from one. Its values then prove nothing."""
    return mark_of(tensor) is not None


def has_no_values(tensor: torch.Tensor) -> bool:
    mark = mark_of(tensor)
    return mark is not None and mark.sample is not None


def weightless(layout: Layout, mark: Mark) -> torch.Tensor:
    size = layout.extent * layout.dtype.itemsize
    if sys.platform == "win32":
        pages = mmap.mmap(-1, size)
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    setattr(storage, _MARK, mark)
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.strides)


def made_up(layout: Layout, sample: torch.Tensor) -> torch.Tensor:
    """A tensor with memory, full of the values of a sample."""
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")
    whole_of(tensor).copy_(repeated(sample, layout.extent))
    set_mark(tensor, MADE_UP)
    return tensor


def repeated(sample: torch.Tensor, count: int) -> torch.Tensor:
    if count == len(sample):
        return sample
    return (sample if count < len(sample) else sample.repeat(-(-count // len(sample))))[:count]


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory that a tensor is a view of."""
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage())


def share_of(tensor: torch.Tensor) -> float:
    """How much of its memory a tensor covers."""
    return min(tensor.numel() * tensor.element_size() / max(tensor.untyped_storage().nbytes(), 1), 1)


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """`SAMPLE_SIZE` values that are typical of any tensor. They must not be written to."""
    mark = mark_of(tensor)
    if mark is not None and mark.sample is not None:
        return mark.sample if mark.sample.dtype == tensor.dtype else any_sample(tensor.dtype, signed=True)
    if not tensor.numel():
        return any_sample(tensor.dtype, signed=False)
    return tensor.detach().take((_spread() * tensor.numel()).long())


def with_values(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory can be read: this one, or a made-up one of its shape."""
    if not has_no_values(tensor):
        return tensor
    return repeated(sample_of(tensor), tensor.numel()).clone().view(tensor.shape)


def give_values(tensor: torch.Tensor) -> None:
    """Fill the memory behind a weightless tensor after all."""
    if has_no_values(tensor):
        memory = whole_of(tensor)
        memory.copy_(with_values(memory))
        set_mark(tensor, MADE_UP)


@cache
def any_sample(dtype: torch.dtype, *, signed: bool) -> torch.Tensor:
    """Values that few ops reject: an index of 0, a mask that selects all, floats short of 0 and 1."""
    with torch.inference_mode(False):
        if not (dtype.is_floating_point or dtype.is_complex):
            return torch.full((SAMPLE_SIZE,), dtype is torch.bool, dtype=dtype, device="cpu")
        return (_spread() * 1.8 - 0.9 if signed else _spread() * 0.8 + 0.1).to(dtype)


@cache
def _spread() -> torch.Tensor:
    """Points in [0, 1) that fall in step with no axis."""
    with torch.inference_mode(False):
        return (torch.arange(SAMPLE_SIZE, dtype=torch.float64, device="cpu") * _GOLDEN_RATIO).frac()
