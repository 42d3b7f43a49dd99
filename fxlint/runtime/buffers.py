"""The buffers that a guarded call writes to: which they are, and copies from before the call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from fxlint.finding import Unchecked
from fxlint.runtime import notices
from fxlint.torch_compat.dispatch import copies_of, version_of
from fxlint.torch_compat.dynamo import has_plain_values

_MAX_ELEMENTS = 1 << 20
"""For a call without gradient, whose buffers may be a cache of keys, and for those not known to change."""


class Slot(NamedTuple):
    """A module's attribute that holds a buffer, or a parameter that is not trained."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> torch.Tensor | None:
        return getattr(self.module, self.attribute, None)


class Snapshot:
    """Buffers as they were before a call."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.copies: dict[Slot, torch.Tensor] = {}
        self._originals: dict[Slot, torch.Tensor] = {}

    def add(self, tensors: Mapping[Slot, torch.Tensor]) -> None:
        self._originals.update(tensors)
        self.copies.update(zip(tensors, copies_of(list(tensors.values())), strict=True))

    def restore(self) -> None:
        for slot, copy in self.copies.items():
            original = self._originals[slot]
            # Through `data`, since a graph that has saved the buffer may still be differentiated.
            with torch.inference_mode(original.is_inference()):
                if original.shape == copy.shape:
                    original.data.copy_(copy)
                else:
                    original.data = copy
            if slot.tensor is not original:
                setattr(slot.module, slot.attribute, original)


class WrittenBuffers:
    """Learns which buffers change, from each call that runs code which has not run before."""

    def __init__(self) -> None:
        self._slots: dict[Slot, None] = {}
        self._on_trial: dict[Slot, tuple[torch.Tensor, int]] | None = None

    def now(self) -> dict[Slot, torch.Tensor]:
        """Those that are worth a copy and a check in this call."""
        found = dict(_tensors(self._slots)) if self._slots else {}
        if not found or torch.is_grad_enabled():
            return found
        small = _smallest(found)
        if len(small) < len(found):
            detail = f"buffers past {_MAX_ELEMENTS:,} elements, in a call without gradient"
            notices.log_gaps("unguarded", [Unchecked("op", detail)])
        return small

    def start_trial(self, modules: Mapping[str, nn.Module], snapshot: Snapshot) -> None:
        """New code is about to run, which may write to any buffer."""
        if self._on_trial is None:
            others = dict(_tensors(slot for slot in _slots(modules) if slot not in self._slots))
            self._on_trial = {slot: (tensor, version_of(tensor)) for slot, tensor in others.items()}
            snapshot.add(_smallest(others))

    def end_trial(self, modules: Mapping[str, nn.Module], snapshot: Snapshot | None) -> None:
        if self._on_trial is None:
            return
        before, self._on_trial = self._on_trial, None
        for slot, tensor in _tensors(slot for slot in _slots(modules) if slot not in self._slots):
            original, version = before.get(slot, (None, 0))
            copy = snapshot.copies.get(slot) if snapshot else None
            # Neither batch norm nor a write through `data` changes the version.
            if tensor is not original or version_of(tensor) != version or _differs(tensor, copy):
                self._slots[slot] = None


def _slots(modules: Mapping[str, nn.Module]) -> Iterator[Slot]:
    for path, module in modules.items():
        frozen = (pair for pair in module.named_parameters(recurse=False) if not pair[1].requires_grad)
        for attribute, _ in (*module.named_buffers(recurse=False), *frozen):
            yield Slot(f"{path}.{attribute}" if path else attribute, module, attribute)


def _tensors(slots: Iterable[Slot]) -> Iterator[tuple[Slot, torch.Tensor]]:
    for slot in slots:
        tensor = slot.tensor
        is_dense = tensor is not None and tensor.layout is torch.strided and not tensor.is_quantized
        if tensor is not None and is_dense and not nn.parameter.is_lazy(tensor) and has_plain_values(tensor):
            yield slot, tensor


def _smallest(tensors: Mapping[Slot, torch.Tensor]) -> dict[Slot, torch.Tensor]:
    chosen, total = {}, 0
    for slot, tensor in sorted(tensors.items(), key=lambda pair: pair[1].numel()):
        total += tensor.numel()
        if total <= _MAX_ELEMENTS:
            chosen[slot] = tensor
    return chosen


def _differs(tensor: torch.Tensor, copy: torch.Tensor | None) -> bool:
    return copy is not None and not (tensor.device == copy.device and torch.equal(tensor, copy))
