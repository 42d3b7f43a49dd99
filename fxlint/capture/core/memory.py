"""Which node holds each tensor's current value, through views and in-place writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.graph import GraphBuilder, Type, info_of, type_of
from fxlint.torch_compat.dispatch import storage_id

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_SCATTERS = {"select", "slice", "diagonal"}


@dataclass(eq=False)
class Slot:
    """One tensor: the node with its value as of some write, and how to make it again from its parent."""

    node: fx.Node
    parent: Slot | None = None
    view: fx.Node | None = None
    """The node that first made the view. With a parent and no view, it is the parent by another name."""
    position: int | None = None
    """Which of the view op's results it is."""
    seen_writes: int = 0
    root: Slot = field(init=False)
    writes: int = 0
    """On a root, how often its memory has been written."""

    def __post_init__(self) -> None:
        self.root = self.parent.root if self.parent else self
        self.seen_writes = self.root.writes


class Memory:
    """Removes mutation while it is recorded: a write makes new nodes for the tensor and for its base."""

    def __init__(self, builder: GraphBuilder, type_of_tensor: Callable[[torch.Tensor], Type]) -> None:
        self._builder = builder
        self._type_of_tensor = type_of_tensor
        # The tensors are kept alive, so that no id or address is ever reused.
        self._slots: dict[int, tuple[torch.Tensor, Slot]] = {}
        self._owners: dict[int, torch.Tensor] = {}
        self._source_of_root: dict[Slot, tuple[fx.Node, torch.Tensor]] = {}
        self.overwritten_by: dict[fx.Node, fx.Node] = {}
        self.on_value: Callable[[torch.Tensor, fx.Node], None] = lambda tensor, node: None
        """Called when a tensor is known to hold a node's value."""

    def read(self, tensor: torch.Tensor) -> fx.Node | None:
        """The node for a tensor's value now, or None if it comes from outside the recording."""
        slot = self._slot(tensor)
        if slot is None:
            return None
        self.on_value(tensor, node := self._current(slot))
        return node

    def bind(self, tensor: torch.Tensor, node: fx.Node) -> None:
        """Note a tensor with memory of its own."""
        slot = Slot(node)
        self._remember(tensor, slot)
        self._remember_memory(tensor, slot)
        if info_of(node).source:
            self._source_of_root[slot] = (node, tensor)
        self.on_value(tensor, node)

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
        self._remember(tensor, Slot(node, parent, view, position))

    def outside_owner(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor from outside the recording that a write to this one would change."""
        slot = self._slot(tensor)
        source = self._source_of_root.get(slot.root) if slot else None
        return source[1] if source else None

    def write(self, tensor: torch.Tensor, node: fx.Node) -> None:
        slot = self._slot(tensor)
        assert slot is not None
        self.on_value(tensor, node)
        chain, written = [(slot, node)], node
        while slot.parent is not None:
            if slot.view is not None and info_of(slot.view).name == "as_strided":
                # Strides can lead out of the parent, to any part of the memory.
                self._write_somewhere(slot.root, node)
                return
            node = self._written_back(slot, self._current(slot.parent), node)
            if slot.view is not None and info_of(slot.view).name == "expand":
                chain.clear()  # Its elements share memory, so a write to one shows in others.
            slot = slot.parent
            chain.append((slot, node))
        slot.writes += 1
        for each, value in chain:
            self.overwritten_by[each.node] = written
            each.node, each.seen_writes = value, slot.writes

    def resize(self, tensor: torch.Tensor, node: fx.Node) -> bool:
        """A tensor has got another shape and value. True if it may still share memory with others."""
        slot = self._slot(tensor)
        assert slot is not None
        is_shared = 0 not in type_of(slot.root.node)[1]
        if slot is slot.root and slot in self._source_of_root:
            self.write(tensor, node)  # The next step starts with the new shape.
        elif is_shared:
            self._write_somewhere(slot.root, node)
        self.bind(tensor, node)
        return is_shared

    def _write_somewhere(self, root: Slot, node: fx.Node) -> None:
        parts, type_ = (root.node, node), type_of(root.node)
        name = "fxlint::overwrite_part" if type_of(node)[0] is type_[0] else "fxlint::unknown"
        root.node = self._builder.call(name, parts, type_, gradient_inputs=parts)
        root.writes += 1

    def written_sources(self) -> dict[fx.Node, fx.Node]:
        return {source: root.node for root, (source, _) in self._source_of_root.items() if root.writes}

    def sources(self) -> list[tuple[fx.Node, torch.Tensor]]:
        return list(self._source_of_root.values())

    def release(self) -> None:
        """Let go of the tensors now. The recorder is in a cycle, which Python may not collect for long."""
        for held in (self._slots, self._owners, self._source_of_root):
            held.clear()

    def _remember(self, tensor: torch.Tensor, slot: Slot) -> None:
        self._slots[id(tensor)] = (tensor, slot)

    def _recall(self, tensor: torch.Tensor) -> Slot | None:
        known = self._slots.get(id(tensor))
        return known[1] if known else None

    def _remember_memory(self, tensor: torch.Tensor, slot: Slot) -> None:
        self._owners.setdefault(storage_id(tensor), tensor)

    def _recall_memory(self, tensor: torch.Tensor) -> tuple[Any, Slot] | None:
        """The geometry and the slot of the first tensor on this one's memory."""
        owner = self._owners.get(storage_id(tensor))
        return None if owner is None else (geometry_of(owner), self._slots[id(owner)][1])

    def _slot(self, tensor: torch.Tensor) -> Slot | None:
        if slot := self._recall(tensor):
            return slot
        # Autograd and `.data` can make a new tensor on old memory without calling any op.
        if (first := self._recall_memory(tensor)) is None:
            return None
        geometry, owner = first
        if geometry == geometry_of(tensor):
            slot = Slot(self._current(owner), owner)
        elif owner.root not in self._source_of_root:
            base = self._current(owner)
            part = self._builder.call("fxlint::part_of", (base,), self._type_of_tensor(tensor))
            slot = Slot(part, owner, part)
        else:
            return None
        self._remember(tensor, slot)
        return slot

    def _current(self, slot: Slot) -> fx.Node:
        if slot.parent is not None and slot.seen_writes != slot.root.writes:
            node = self._current(slot.parent)
            if (view := slot.view) is not None:
                info = info_of(view)
                types = list(info.types) if info.has_many_results else type_of(view)
                node = self._builder.call(
                    info.name, (node, *view.args[1:]), types, view.kwargs,
                    overload=info.overload, gradient_inputs=(node,),
                )  # fmt: skip
            slot.node = node if slot.position is None else self._builder.result(node, slot.position)
            slot.seen_writes = slot.root.writes
        return slot.node

    def _written_back(self, slot: Slot, base: fx.Node, value: fx.Node) -> fx.Node:
        """The parent's value after `value` is written to the view."""
        if slot.view is None:
            return value
        name, args = self._inverse(slot.view, slot.position, base, value)
        return self._builder.call(name, args, type_of(base), gradient_inputs=(base, value))

    @staticmethod
    def _inverse(
        view: fx.Node, position: int | None, base: fx.Node, value: fx.Node
    ) -> tuple[str, tuple[Any, ...]]:
        info = info_of(view)
        name = info.name
        args: tuple[Any, ...] = view.args[1:]
        shape = type_of(base)[1]
        if name in _RESHAPES and info.overload != "dtype":
            return "view", (value, list(shape))
        if name in ("t", "transpose", "alias"):
            return name, (value, *args)
        if name == "permute":
            order = [axis % len(shape) for axis in args[0]]
            return name, (value, [order.index(axis) for axis in range(len(shape))])
        if name in _SCATTERS:
            return f"{name}_scatter", (base, value, *args)
        if name == "unbind":
            return "select_scatter", (base, value, args[0] if args else 0, position)
        if name in ("split", "split_with_sizes") and position is not None:
            axis = args[1] if len(args) > 1 else 0
            lengths = [type_[1][axis] for type_ in info.types[: position + 1] if type_]
            if all(isinstance(length, int) for length in lengths):
                return "slice_scatter", (base, value, axis, sum(lengths[:-1]), sum(lengths))
        if type_of(value)[0] is not type_of(base)[0]:
            return "fxlint::unknown", (base, value)
        return "fxlint::overwrite_part", (base, value)


def geometry_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.is_nested:
        return (id(tensor),)
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
