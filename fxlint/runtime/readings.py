"""Numbers that gather on the device, and are then read in one go."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxlint.runtime.check_flags import is_float
from fxlint.torch_compat.dispatch import flattened
from fxlint.torch_compat.dynamo import has_plain_values
from fxlint.torch_compat.training import greatest_magnitudes, local_part


class Reading:
    """A vector on a device, and its values once the host has them."""

    __slots__ = ("numbers", "values")

    def __init__(self, numbers: torch.Tensor) -> None:
        self.numbers: torch.Tensor | None = numbers
        self.values: list[float] = []


def is_queued(tensor: torch.Tensor) -> bool:
    """Whether the host would have to wait for a device to read it."""
    return not tensor.is_cpu


def read(readings: Iterable[Reading]) -> None:
    """Fill in the values. This waits for each device once."""
    readings = {each: each.numbers for each in readings if each.numbers is not None}
    if len(readings) == 1:
        ((reading, numbers),) = readings.items()
        reading.numbers, reading.values = None, numbers.tolist()
        return
    for unread in _by_device(readings):
        vectors = list(unread.values())
        values, start = (torch.cat(vectors) if len(vectors) > 1 else vectors[0]).tolist(), 0
        for reading, numbers in unread.items():
            end = start + numbers.numel()
            reading.numbers, reading.values, start = None, values[start:end], end


def keep(readings: Iterable[Reading]) -> None:
    """Copy the numbers for a later read. The program may write to a loss, and a CUDA graph to its results."""
    for unread in _by_device(readings):
        vectors = list(unread.values())
        copies = torch.cat(vectors).split_with_sizes([each.numel() for each in vectors])
        for reading, copy in zip(unread, copies, strict=True):
            reading.numbers = copy


def _by_device(readings: Iterable[Reading]) -> Iterable[dict[Reading, torch.Tensor]]:
    groups: dict[torch.device, dict[Reading, torch.Tensor]] = {}
    for reading in readings:
        if (numbers := reading.numbers) is not None:
            groups.setdefault(numbers.device, {})[reading] = numbers
    return groups.values()


class Survey(NamedTuple):
    """Which of some tensors hold NaN or inf. From `start` on, the reading has 1 or 2 numbers for each."""

    names: Sequence[object]
    """None for a tensor that does not count."""
    reading: Reading
    start: int = 0
    pool: Pool | None = None
    """Set if the reading is of all the tensors together. They are told apart only if it is not finite."""

    def found(self, *, with_masks: bool = True) -> Iterator[tuple[object, set[str]]]:
        """Once read: each tensor that is not finite, with which of `nan`, `inf` and `-inf` it holds.

        A mask is one that runs from -inf to 0.
        """
        values = self.reading.values[self.start :]
        if all(map(math.isfinite, values)):
            return
        if self.pool is not None:
            parts = surveyed(self.pool.parts())
            read(each.reading for each in parts)
            yield from non_finite_in(parts, with_masks=with_masks)
            return
        count = len(values) // len(self.names)
        for position, name in enumerate(self.names):
            ends = values[count * position : count * (position + 1)]
            held = {str(end) for end in ends if not math.isfinite(end)}
            if held and name is not None and (with_masks or ends != [-math.inf, 0]):
                yield name, held


class Pool(NamedTuple):
    """A copy of many small tensors in one vector, as a kernel for each would slow a step."""

    names: Sequence[Any]
    shapes: Sequence[torch.Size]
    vector: torch.Tensor

    @staticmethod
    def of(names: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Pool:
        return Pool(names, [each.shape for each in tensors], flattened(tensors))

    def parts(self) -> dict[Any, torch.Tensor]:
        parts = self.vector.split_with_sizes([shape.numel() for shape in self.shapes])
        return dict(zip(self.names, map(torch.reshape, parts, self.shapes), strict=True))

    def surveys(self) -> list[Survey]:
        return [each._replace(pool=self) for each in surveyed({"": self.vector})]


def surveyed(tensors: Mapping[Any, torch.Tensor], *, signed: bool = True) -> list[Survey]:
    """One for each device. Unless `signed`, -inf may be given as inf, and both as NaN, which is faster."""
    groups: dict[torch.device, dict[object, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if (values := _values_of(tensor)) is not None:
            groups.setdefault(values.device, {})[name] = values
    return [Survey(list(group), Reading(_ends(list(group.values()), signed))) for group in groups.values()]


def non_finite_in(surveys: Iterable[Survey], *, with_masks: bool = True) -> Iterator[tuple[object, set[str]]]:
    return (each for survey in surveys for each in survey.found(with_masks=with_masks))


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
        return tensors[0].detach().unsqueeze(0)
    with torch.no_grad():
        if signed:
            return torch.stack([end for tensor in tensors for end in torch.aminmax(tensor)])
        if not tensors[0].is_cpu:
            return torch.stack(list(greatest_magnitudes(tensors)))
        # A sum is the CPU's fastest pass. One that overflows float32 is a fault as well.
        return torch.stack(
            [each.abs().amax() if each.dtype is torch.float16 else each.sum() for each in tensors]
        )
