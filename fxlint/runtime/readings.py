"""Numbers that gather on the device, and are then read in one go."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from fxlint.runtime.check_flags import is_float
from fxlint.torch_compat.dynamo import has_plain_values
from fxlint.torch_compat.training import greatest_magnitudes, local_part


class Reading:
    def __init__(self, numbers: torch.Tensor) -> None:
        self.numbers: torch.Tensor | None = numbers
        self.values: list[float] = []


def read(readings: Iterable[Reading]) -> None:
    """Fill in the values. This waits for each device once."""
    by_device: dict[torch.device, list[tuple[Reading, torch.Tensor]]] = defaultdict(list)
    for reading in readings:
        if reading.numbers is not None:
            by_device[reading.numbers.device].append((reading, reading.numbers))
    for pairs in by_device.values():
        values = iter((torch.cat([each for _, each in pairs]) if pairs[1:] else pairs[0][1]).tolist())
        for reading, numbers in pairs:
            reading.numbers, reading.values = None, [next(values) for _ in range(len(numbers))]


class Survey:
    """Which of some tensors hold NaN or inf."""

    def __init__(self, tensors: Mapping[Any, torch.Tensor], *, signed: bool = True) -> None:
        """Unless `signed`, -inf may be given as inf, and both together as NaN, which is faster."""
        groups: dict[torch.device, dict[object, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if (values := _values_of(tensor)) is not None:
                groups[values.device][name] = values
        self._names = [list(group) for group in groups.values()]
        self.readings = [Reading(_ends(list(group.values()), signed)) for group in groups.values()]

    def found(self, *, with_masks: bool = True) -> Iterator[tuple[object, set[str]]]:
        """Once read: each tensor that is not finite, with which of `nan`, `inf` and `-inf` it holds.

        A mask is one that runs from -inf to 0.
        """
        for names, reading in zip(self._names, self.readings, strict=True):
            if not all(map(math.isfinite, reading.values)):
                count = len(reading.values) // len(names)
                for position, name in enumerate(names):
                    ends = reading.values[count * position : count * (position + 1)]
                    held = {str(end) for end in ends if not math.isfinite(end)}
                    if held and (with_masks or ends != [-math.inf, 0]):
                        yield name, held


def _values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    if type(tensor) is not torch.Tensor:
        tensor = local_part(tensor)
    if tensor.is_sparse:
        tensor = tensor._values()
    if not (is_float(tensor) and has_plain_values(tensor) and tensor.numel()):
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _ends(tensors: list[torch.Tensor], signed: bool) -> torch.Tensor:
    if len(tensors) == 1 and not tensors[0].dim():  # A loss, or its gradient.
        return tensors[0].detach().clone()[None]
    with torch.no_grad():
        if signed:
            return torch.stack([end for tensor in tensors for end in torch.aminmax(tensor)])
        if tensors[0].device.type != "cpu":
            return torch.stack(list(greatest_magnitudes(tensors)))
        # A sum is the CPU's fastest pass. One that overflows float32 is a fault as well.
        return torch.stack(
            [each.abs().amax() if each.dtype is torch.float16 else each.sum() for each in tensors]
        )
