"""Random perturbations that model the error in values which reach a reference already rounded."""

from __future__ import annotations

import math
import struct
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Fingerprint = tuple[int, int]

_SINGLE = torch.finfo(torch.float32).eps
_ULPS_IN_A_TABLE = 2
_ULPS_IN_A_KERNEL = 8
_SHORT_MANTISSA = 16
_SCRAMBLE = 0x2545F4914F6CDD1D


def fingerprint(wide: Tensor) -> Fingerprint:
    """The same for the same float64 values in any order."""
    bits = wide.contiguous().view(torch.int64)
    return bits.numel(), int((bits ^ (bits >> 29)).sum())


def typical(values: Tensor) -> float:
    """The median size of the finite values that are not 0."""
    sizes = values.abs().flatten()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if sizes.numel() else 0.0


def is_whole(values: Tensor) -> bool:
    """Whether these are masks, counts or ids, which rounding has not touched."""
    return not values.is_complex() and bool(((values == values.round()) | values.isnan()).all())


def was_rounded_to_single(value: Any) -> bool:
    """Whether a Python number fills a float32 exactly, as `np.float32(0.1)` does and 0.1 and 0.5 do not."""
    if type(value) is not float or not 1e-37 < abs(value) < 1e37 or value.is_integer():
        return False
    is_short = math.ldexp(math.frexp(value)[0], _SHORT_MANTISSA).is_integer()
    return not is_short and struct.unpack("f", struct.pack("f", value))[0] == value


@dataclass
class Noise:
    """Rounds such values anew, at random. What that does to the outputs is no sign of a bug."""

    seed: int
    common: Collection[Fingerprint] = ()
    """The tables that both programs hold, bit for bit, which cannot part them."""
    _generator: torch.Generator = field(init=False)

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(self.seed)

    def table(self, wide: Tensor, dtype: torch.dtype, row: int) -> Tensor:
        """Constants that were computed before the run, flat, with `row` of them for each position."""
        if fingerprint(wide) in self.common:
            return wide
        sizes = wide.abs()
        spread = sizes * _spacing(dtype, _ULPS_IN_A_TABLE)
        if dtype != torch.float64 and len(wide) > 1 and 0.999 <= float(sizes.max()) <= 1:
            # Sines and cosines of positions: an angle near n is off by n times float32's precision.
            position = torch.arange(len(wide), device=wide.device, dtype=wide.dtype) // row
            spread = spread + _SINGLE / 2 * position * (1 if bool((wide < 0).any()) else sizes)
        return torch.where(wide == wide.round(), wide, wide + spread * self._uniform(wide))

    def computed(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        """The result of a kernel that ran in its own dtype."""
        if is_whole(wide):
            return wide
        spread = wide.abs().clamp(min=typical(wide)) * _spacing(dtype, _ULPS_IN_A_KERNEL)
        return torch.where(wide.isfinite() & (wide != 0), wide + spread * self._uniform(wide), wide)

    def summed(self, wide: Tensor) -> Tensor:
        """A float64 sum, rounded the other way here and there. A large term absorbs any nudge to a small one.

        Equal values stay equal, and exact ones stay as they are.
        """
        if wide.is_complex():
            return wide
        bits = wide.view(torch.int64)
        step = (((bits * (2 * self.seed + 1) * _SCRAMBLE) >> 40) % 3) - 1
        is_exact = (wide == wide.float()) | ~wide.isfinite()
        return torch.where(is_exact, wide, (bits + step).view(torch.float64))

    def number(self, value: float) -> float:
        return value * (1 + _SINGLE * float(self._uniform(torch.empty(()))))

    def _uniform(self, like: Tensor) -> Tensor:
        draws = torch.rand(like.shape, dtype=torch.float64, device="cpu", generator=self._generator)
        return (2 * draws - 1).to(like.device)


def _spacing(dtype: torch.dtype, ulps: int) -> float:
    """Narrow values are computed in float32 and rounded once."""
    eps = torch.finfo(dtype).eps
    return eps / 2 if eps > _SINGLE else eps * ulps
