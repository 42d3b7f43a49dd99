"""The autograd engine, loss scaling and data parallelism, as far as a guard must know of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, ClassVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._composable_state import _get_module_state, _insert_module_state
from torch.nn.parallel import DistributedDataParallel

from fxlint.source.frames import module_of, within_torch

REPLICATE = "_replicate_for_data_parallel"
"""The method by which `nn.DataParallel` copies a module for each device."""
_DATA_PARALLEL = ("torch.distributed.fsdp", "torch.nn.parallel")


def backward_pass_id() -> int | None:
    """A number for the running backward pass, if one is running."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass has ended, and DDP and FSDP have finished theirs."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))  # What a callback queues runs after all other callbacks.


def compiled_node(tensors: Iterable[Any], first_number: int) -> Any | None:
    """The autograd node of the compiled graph that made these tensors, numbered `first_number` or later."""
    pending = [each.grad_fn for each in tensors if isinstance(each, torch.Tensor)]
    for node in pending:
        if node is None or type(node).__name__ == "AccumulateGrad" or node._sequence_nr() < first_number:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return node
        pending += [earlier for earlier, _ in node.next_functions]
    return None


def greatest_magnitudes(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """One number for each tensor, from few kernels."""
    return torch._foreach_norm(list(tensors), float("inf"))


def has_values(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor whose elements can be compared."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not (tensor.is_meta or isinstance(tensor, FakeTensor))


def mesh_of(tensor: torch.Tensor) -> Any | None:
    """The devices over which a tensor is spread, as FSDP2 spreads parameters."""
    module = sys.modules.get("torch.distributed.tensor")
    return tensor.device_mesh if module and isinstance(tensor, module.DTensor) else None  # type: ignore[attr-defined,unused-ignore]


def is_sharded_type(kind: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and kind is getattr(module, "DTensor", None)


def is_fake_type(kind: type) -> bool:
    """A sharded tensor works out its results' shapes on such tensors."""
    return kind is FakeTensor


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if mesh_of(tensor) is None else tensor._local_tensor  # type: ignore[attr-defined,unused-ignore]


def is_data_parallelism(frame: FrameType | None) -> bool:
    """Whether DDP or FSDP has called the running op for its own ends, as to gather parameters."""
    for each in within_torch(frame):
        if module_of(each).startswith(_DATA_PARALLEL):
            return True
        if each.f_code.co_name == "_call_impl":  # Further out is only what called the running module.
            break
    return False


def running_ddp() -> DistributedDataParallel | None:
    ddp: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return ddp


def allows_uneven_inputs(ddp: DistributedDataParallel) -> bool:
    """Under `Join`, the ranks that have run out of data answer DDP's own collectives only."""
    return bool(ddp._join_config.enable)


class LossScaling:
    """Tells whether a `GradScaler` has scaled a loss, of which torch keeps no record."""

    latest: list[Any] | None = None
    """Holds the scaler. Each call of `scale` makes a new one."""
    _wrapped: ClassVar[set[type]] = set()

    @classmethod
    def scaler_since(cls, earlier: object) -> Any:
        """The scaler that has scaled a loss since `latest` was `earlier`, if one has."""
        return None if cls.latest is None or cls.latest is earlier else cls.latest[0]

    @classmethod
    def notice(cls, kind: Any = torch.amp.GradScaler) -> None:
        """From now on, `scale` sets `latest`."""
        if "scale" in vars(kind) and kind not in cls._wrapped:
            cls._wrapped.add(kind)
            scale = vars(kind)["scale"]

            @functools.wraps(scale)
            def noting(scaler: Any, outputs: Any) -> Any:
                if scaler.is_enabled():
                    cls.latest = [scaler]
                return scale(scaler, outputs)

            kind.scale = noting
        for subclass in kind.__subclasses__():
            cls.notice(subclass)


def share_parallel_state(model: torch.nn.Module, twin: torch.nn.Module) -> None:
    """FSDP2 finds its state by the identity of a module."""
    if (state := _get_module_state(model)) is not None and not isinstance(state, torch.nn.Module):
        _insert_module_state(twin, state)
