"""The buffers that a guarded call writes to: which they are, and copies from before the call."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fxlint.finding import Unchecked
from fxlint.runtime import notices
from fxlint.runtime.check_flags import is_float
from fxlint.runtime.readings import Pool, Survey, surveyed
from fxlint.torch_compat.dispatch import buffers_of, members_of, version_of
from fxlint.torch_compat.dynamo import has_plain_values

_MAX_ELEMENTS = 1 << 20
"""For a call without gradient, whose buffers may be a cache of keys, and for those not known to change."""
_MAX_ELEMENTS_POOLED = 1 << 14


@dataclass(frozen=True)
class Slot:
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
        self.absent: list[Slot] = []
        """The buffers that were None."""
        self._kept: list[tuple[Group, Pool]] = []

    def add(self, groups: Iterable[Group]) -> None:
        self._kept += [(group, Pool.of(group.slots, group.tensors)) for group in groups]

    def add_missing(self, groups: Iterable[Group]) -> None:
        kept = {slot.name for group, _ in self._kept for slot in group.slots}
        self.add([group for group in groups if not all(slot.name in kept for slot in group.slots)])

    def copies(self) -> dict[Slot, torch.Tensor]:
        """The earliest of each."""
        return {slot: copy for _, pool in reversed(self._kept) for slot, copy in pool.parts().items()}

    def restore(self) -> None:
        for group, pool in reversed(self._kept):
            for slot, original, copy in zip(*group, pool.parts().values(), strict=True):
                if _is_regrown(slot.tensor, copy):
                    continue
                # Through `data`, since a graph that has saved the buffer may still be differentiated.
                with torch.inference_mode(original.is_inference()):
                    if original.shape != copy.shape:
                        original.data = copy.clone()
                    elif _differs(original, copy):
                        original.data.copy_(copy)
                if slot.tensor is not original:
                    setattr(slot.module, slot.attribute, original)
        for slot in self.absent:
            if not _is_regrown(slot.tensor, None):
                setattr(slot.module, slot.attribute, None)


def _is_regrown(now: torch.Tensor | None, before: torch.Tensor | None) -> bool:
    """A cache that has been made anew stays, since the module keeps its size in Python."""
    return now is not None and (before is None or now.shape != before.shape) and not now.isnan().any()


class Group(NamedTuple):
    """Buffers that one kernel can copy: small ones of one dtype and device, or a large one."""

    slots: list[Slot]
    tensors: list[torch.Tensor]


class WrittenBuffers:
    """Learns which buffers change, from each call that runs code which has not run before."""

    def __init__(self) -> None:
        self._slots: dict[Slot, None] = {}
        self._on_trial: dict[Slot, tuple[torch.Tensor, int]] | None = None
        self._members: list[tuple[Mapping[str, Any], str]] = []
        self._last: tuple[list[Any], list[Group]] = [], []
        """Whether gradient was on and what the slots held when the groups were last made, and those."""

    def now(self) -> list[Group]:
        """Those that are worth a copy and a check in this call."""
        if not self._slots:
            return []
        state = [torch.is_grad_enabled(), *[each.get(name) for each, name in self._members]]
        last, groups = self._last
        if len(last) != len(state) or not all(map(operator.is_, last, state)):
            found = dict(_tensors(self._slots))
            chosen = found if torch.is_grad_enabled() else _smallest(found)
            if len(chosen) < len(found):
                detail = f"buffers past {_MAX_ELEMENTS:,} elements, in a call without gradient"
                notices.log_gaps("unguarded", [Unchecked("op", detail)])
            self._last = state, (groups := _grouped(chosen))
        return groups

    def surveys(self) -> list[Survey]:
        found: list[Survey] = []
        for slots, tensors in self.now():
            if len(slots) == 1:
                found += surveyed({slots[0]: tensors[0]})
            elif is_float(tensors[0]):
                found += Pool.of(slots, tensors).surveys()
        return found

    def start_trial(self, modules: Mapping[str, nn.Module], snapshot: Snapshot) -> None:
        """New code is about to run, which may write to any buffer."""
        if self._on_trial is None:
            others = self._others(modules)
            self._on_trial = {slot: (tensor, version_of(tensor)) for slot, tensor in others.items()}
            snapshot.add(_grouped(_smallest(others)))
            snapshot.absent = [slot for slot in _slots(modules) if slot.tensor is None]

    def end_trial(self, modules: Mapping[str, nn.Module], snapshot: Snapshot | None) -> None:
        if self._on_trial is None:
            return
        before, self._on_trial, copies = self._on_trial, None, snapshot.copies() if snapshot else {}
        for slot, tensor in self._others(modules).items():
            original, version = before.get(slot, (None, 0))
            # Neither batch norm nor a write through `data` changes the version.
            if tensor is not original or version_of(tensor) != version or _differs(tensor, copies.get(slot)):
                self._slots[slot] = None
                self._members.append((members_of(slot.module, slot.attribute), slot.attribute))

    def _others(self, modules: Mapping[str, nn.Module]) -> dict[Slot, torch.Tensor]:
        return dict(_tensors(slot for slot in _slots(modules) if slot not in self._slots))


def _grouped(tensors: Mapping[Slot, torch.Tensor]) -> list[Group]:
    groups: dict[object, Group] = {}
    for slot, tensor in tensors.items():
        # `Module.to` changes a parameter's dtype and device in place.
        is_alone = tensor.numel() > _MAX_ELEMENTS_POOLED or isinstance(tensor, nn.Parameter)
        group = groups.setdefault(slot if is_alone else (tensor.device, tensor.dtype), Group([], []))
        group.slots.append(slot)
        group.tensors.append(tensor)
    return list(groups.values())


def _slots(modules: Mapping[str, nn.Module]) -> Iterator[Slot]:
    for path, module in modules.items():
        frozen = (pair for pair in module.named_parameters(recurse=False) if not pair[1].requires_grad)
        for attribute in (*buffers_of(module), *dict(frozen)):
            yield Slot(f"{path}.{attribute}" if path else attribute, module, attribute)


def _tensors(slots: Iterable[Slot]) -> Iterator[tuple[Slot, torch.Tensor]]:
    for slot in slots:
        if (tensor := slot.tensor) is not None and not nn.parameter.is_lazy(tensor) and _is_ordinary(tensor):
            yield slot, tensor


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_packed = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1)
    return tensor.layout is torch.strided and not is_packed and has_plain_values(tensor)


def _smallest(tensors: Mapping[Slot, torch.Tensor]) -> dict[Slot, torch.Tensor]:
    chosen, total = {}, 0
    for slot, tensor in sorted(tensors.items(), key=lambda pair: pair[1].numel()):
        total += tensor.numel()
        if total <= _MAX_ELEMENTS:
            chosen[slot] = tensor
    return chosen


def _differs(tensor: torch.Tensor, copy: torch.Tensor | None) -> bool:
    if copy is None or (tensor.device, tensor.shape) != (copy.device, copy.shape):
        return copy is not None
    return bool(((tensor != copy) & ~(tensor.isnan() & copy.isnan())).any())
