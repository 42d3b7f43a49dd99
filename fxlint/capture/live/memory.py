"""The recorder's memory for a live run, which frees each tensor when the program does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.graph import GraphBuilder, Type
from fxlint.capture.core.memory import Memory, Slot, geometry_of
from fxlint.torch_compat.dispatch import storage_of


class WeakTable:
    """A value for each of some objects, by identity. An entry outlasts its object, but is not found again."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def get(self, key: Any) -> Any:
        entry = self._entries.get(id(key))
        return entry[1] if entry and key is not None and entry[0]() is key else None

    def set(self, key: Any, value: Any) -> None:
        self._entries[id(key)] = weakref.ref(key), value

    def items(self) -> Iterator[tuple[Any, Any]]:
        for reference, value in list(self._entries.values()):
            if (key := reference()) is not None:
                yield key, value


class WeakMemory(Memory):
    def __init__(self, builder: GraphBuilder, type_of_tensor: Callable[[torch.Tensor], Type]) -> None:
        super().__init__(builder, type_of_tensor)
        self._tensors, self._storages = WeakTable(), WeakTable()
        self._forgotten: set[Slot] = set()

    def forget(self, tensor: torch.Tensor) -> None:
        """From now on, this tensor and its aliases come from outside."""
        if (slot := self._slot(tensor)) is not None:
            self._forgotten.add(slot.root)

    def alive(self) -> list[tuple[torch.Tensor, fx.Node]]:
        """The tensors that the program still holds, each with the node that last gave it a value."""
        return [(each, slot.node) for each, slot in self._tensors.items() if slot.root not in self._forgotten]

    def _remember(self, tensor: torch.Tensor, slot: Slot) -> None:
        self._tensors.set(tensor, slot)

    def _recall(self, tensor: torch.Tensor) -> Slot | None:
        slot: Slot | None = self._tensors.get(tensor)
        return None if slot is None or slot.root in self._forgotten else slot

    def _remember_memory(self, tensor: torch.Tensor, slot: Slot) -> None:
        if (storage := _storage(tensor)) is not None and self._recall_memory(tensor) is None:
            self._storages.set(storage, (geometry_of(tensor), slot))

    def _recall_memory(self, tensor: torch.Tensor) -> tuple[Any, Slot] | None:
        first: tuple[Any, Slot] | None = self._storages.get(_storage(tensor))
        return None if first is None or first[1] in self._forgotten else first


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return storage_of(tensor) if tensor.layout is torch.strided and not tensor.is_nested else None
