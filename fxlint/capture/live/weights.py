"""The weights that a live program trains, and their gradients, known by their memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import fx

from fxlint.capture.live.memory import WeakTable
from fxlint.torch_compat.dispatch import plain_torch, storage_of
from fxlint.torch_compat.training import has_values, local_part


@dataclass(eq=False)
class Weight:
    tensor: weakref.ref[torch.Tensor]
    name: str | None = None
    sources: list[fx.Node] = field(default_factory=list)
    """Its nodes in the recorded steps."""


class Weights:
    """`weight.data` and a view of a gradient are new tensors, so these are looked up by storage."""

    def __init__(self) -> None:
        self._known, self._by_memory, self._by_gradient = WeakTable(), WeakTable(), WeakTable()

    def add(self, tensor: torch.Tensor) -> Weight:
        if (weight := self._known.get(tensor)) is None:
            self._known.set(tensor, weight := Weight(weakref.ref(tensor)))
        known: Weight = weight
        return known

    def locate(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note where these weights and their gradients are now. A backward pass gives new gradients."""
        with plain_torch():
            for tensor in tensors:
                for table, each in ((self._by_memory, tensor), (self._by_gradient, tensor.grad)):
                    if each is not None and (memory := memory_of(local_part(each))) is not None:
                        table.set(memory, self.add(tensor))

    def at(self, tensor: torch.Tensor) -> Weight | None:
        weight: Weight | None = self._by_memory.get(memory_of(tensor))
        return weight

    def with_gradient_at(self, tensor: torch.Tensor) -> Weight | None:
        weight: Weight | None = self._by_gradient.get(memory_of(tensor))
        return weight

    def involve(self, tensors: Iterable[torch.Tensor]) -> bool:
        return any(self.at(each) or self.with_gradient_at(each) for each in tensors)


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return (
        storage_of(tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and has_values(tensor)
        else None
    )
