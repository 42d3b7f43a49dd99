"""Letting every rank of a data-parallel model know of a fault on one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fxlint.torch_compat.training import allows_uneven_inputs, mesh_of

_T = TypeVar("_T")


class Group(NamedTuple):
    processes: Any
    device: torch.device


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def own_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def groups_of_ddp(ddp: Any) -> list[Group]:
    if ddp is None or not ddp.require_backward_grad_sync or allows_uneven_inputs(ddp):
        return []
    return [Group(ddp.process_group, ddp.device)]


def groups_of_shards(parameters: Iterable[torch.Tensor]) -> list[Group]:
    """A process group for each axis of the widest mesh. News crosses the mesh along each in turn."""
    meshes = [mesh for each in parameters if (mesh := mesh_of(each)) is not None]
    if not meshes:
        return []
    mesh = max(meshes, key=lambda each: each.size())
    return [Group(processes, torch.device(mesh.device_type)) for processes in mesh.get_all_groups()]


def total(count: torch.Tensor, groups: Iterable[Group]) -> torch.Tensor:
    """The sum over all ranks, each of which must call this. The host does not wait for it."""
    for processes, device in groups:
        count = count.to(device)
        dist.all_reduce(count, group=processes)
    return count


def shared(news: Sequence[_T], groups: Iterable[Group]) -> list[_T]:
    """The news of all ranks, each of which must call this."""
    known = list(news)
    for processes, _ in groups:
        parts: list[Any] = [None] * dist.get_world_size(processes)
        dist.all_gather_object(parts, known, group=processes)
        known = [item for part in parts for item in part]
    return known
