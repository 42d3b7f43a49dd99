"""The recorder's memory for a live run, which frees each tensor when the program does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.graph import GraphBuilder, Type, info_of
from fxlint.capture.core.memory import Memory, _geometry, _Slot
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
        self._forgotten: set[_Slot] = set()

    def bind(self, tensor: torch.Tensor, node: fx.Node) -> None:
        slot = _Slot(node)
        self._tensors.set(tensor, slot)
        if (storage := _storage(tensor)) is not None and self._first_on(storage) is None:
            self._storages.set(storage, (_geometry(tensor), slot))
        if info_of(node).source:
            self._source_of_root.setdefault(slot, (node, tensor))

    def bind_view(
        self,
        tensor: torch.Tensor,
        base: torch.Tensor,
        view: fx.Node | None = None,
        position: int | None = None,
    ) -> None:
        parent = self._slot(base)
        assert parent is not None
        node = view or self._current(parent)
        if position is not None:
            node = self._builder.result(node, position)
        self._tensors.set(tensor, _Slot(node, parent, view, position))

    def forget(self, tensor: torch.Tensor) -> None:
        """From now on, this tensor and its aliases come from outside."""
        if (slot := self._slot(tensor)) is not None:
            self._forgotten.add(slot.root)

    def alive(self) -> list[tuple[torch.Tensor, fx.Node]]:
        """The tensors that the program still holds, each with the node that last gave it a value."""
        return [(each, slot.node) for each, slot in self._tensors.items() if slot.root not in self._forgotten]

    def _first_on(self, storage: Any) -> tuple[Any, _Slot] | None:
        first: tuple[Any, _Slot] | None = self._storages.get(storage)
        return None if first is None or first[1] in self._forgotten else first

    def _slot(self, tensor: torch.Tensor) -> _Slot | None:
        slot: _Slot | None = self._tensors.get(tensor)
        if slot is not None and slot.root not in self._forgotten:
            return slot
        # Autograd and `.data` can make a new tensor on old memory without calling any op.
        if (first := self._first_on(_storage(tensor))) is None:
            return None
        geometry, owner = first
        if geometry == _geometry(tensor):
            slot = _Slot(self._current(owner), owner)
        elif owner not in self._source_of_root:
            part = self._builder.call(
                "fxlint::part_of", (self._current(owner),), self._type_of_tensor(tensor)
            )
            slot = _Slot(part, owner, part)
        else:
            return None
        self._tensors.set(tensor, slot)
        return slot


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return storage_of(tensor) if tensor.layout is torch.strided and not tensor.is_nested else None
