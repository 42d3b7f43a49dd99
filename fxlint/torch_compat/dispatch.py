"""The dispatcher: modes, op schemas and decompositions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

Op: TypeAlias = torch._ops.OpOverload

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward
# Their schemas do not say that they update the running statistics at these positions.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_RUNNING_STATISTICS, _TRAINING = (3, 4), 5


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import dynamo, which takes longer than most checks do."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def stepping_aside(mode: TorchDispatchMode | None) -> Iterator[None]:
    """Take a mode off the stack for a while, unless another has been put on top."""
    if mode is None or _get_current_dispatch_mode() is not mode:
        yield
        return
    mode.__exit__(None, None, None)  # type: ignore[no-untyped-call,unused-ignore]
    try:
        yield
    finally:
        mode.__enter__()  # type: ignore[no-untyped-call,unused-ignore]


class PassiveMode(DispatchMode):
    """A mode for watching a live program. It also takes higher-order ops, which raise under any other."""

    supports_higher_order_operators = True


@dataclass(frozen=True)
class OpInfo:
    """What capture needs to know about an op."""

    name: str
    """The name of its model: that of the op without mutation, with a namespace unless it is ATen's."""
    overload: str
    functional: Op
    """The same op without mutation, or the op itself if torch has none."""
    writes: tuple[tuple[int, str], ...]
    """The position and name of each argument that it writes to."""
    out_names: tuple[str, ...]
    in_place: bool
    """Whether it writes its result to its first argument."""
    is_view: bool
    changes_metadata: bool
    """Whether it makes its first argument a view of what it was, as `unsqueeze_` does."""
    is_pointwise: bool
    is_random: bool
    has_dynamic_shape: bool
    is_composite: bool


@cache
def describe(op: Op) -> OpInfo:
    schema = op._schema
    namespace, name = schema.name.split("::")
    overload = schema.overload_name or "default"
    written = [
        (i, arg) for i, arg in enumerate(schema.arguments) if arg.alias_info and arg.alias_info.is_write
    ]
    out_names = tuple(arg.name for _, arg in written if arg.kwarg_only)
    is_builtin = namespace == "aten"
    in_place = is_builtin and bool(written) and written[0][0] == 0 and name.endswith("_")
    if in_place:
        name = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    functional = op
    if is_builtin and (in_place or out_names):
        functional = _without_mutation(op, name, out_names)
        overload = overload if functional is op else functional._schema.overload_name or "default"
    changes_metadata = torch.Tag.inplace_view in op.tags
    return OpInfo(
        name=name if is_builtin else f"{namespace}::{name}",
        overload=overload,
        functional=functional,
        writes=() if changes_metadata else tuple((i, arg.name) for i, arg in written),
        out_names=out_names if is_builtin else (),
        in_place=in_place and not changes_metadata,
        is_view=op.is_view or name == "_unsafe_view",
        changes_metadata=changes_metadata,
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in op.tags,
        is_composite=torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(_COMPOSITE),
    )


def _without_mutation(op: Op, name: str, out_names: tuple[str, ...]) -> Op:
    def signature(each: Op) -> list[str]:
        return [str(arg.type) for arg in each._schema.arguments if arg.name not in out_names]

    packet = getattr(torch.ops.aten, name, None)
    candidates: list[Op] = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    matches = (
        each for each in candidates if not each._schema.is_mutable and signature(each) == signature(op)
    )
    return next(matches, op)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def decomposition_of(op: Op) -> Callable[..., Any] | None:
    """A function that computes the op from other ops, if torch has one."""
    from torch._decomp import decomposition_table

    if op.namespace == "prims":
        return getattr(op, "prim_impl", None) and _aten_implementation(op)
    if describe(op).is_composite:
        return op.decompose
    return decomposition_table.get(op)


def _aten_implementation(prim: Op) -> Callable[..., Any] | None:
    implementation: Callable[..., Any] | None = getattr(prim, "impl_aten", None)
    return implementation


@cache
def is_only_composite(op: Op) -> bool:
    """Whether the CPU runs an op by calling others. `is_composite` counts Python decompositions too."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return describe(op).is_composite and has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


def run_composite(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op's own kernel. `op.decompose` prefers a Python version, which checks less."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def without_modes() -> AbstractContextManager[Any]:
    """Run torch ops that no dispatch mode sees."""
    if not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    return _disable_current_modes()  # type: ignore[no-any-return,no-untyped-call,unused-ignore]


@contextmanager
def plain_torch() -> Iterator[None]:
    """Run torch ops that no mode of either kind sees."""
    with without_modes(), torch._C.DisableTorchFunction():
        yield


def are_modes_bypassed() -> bool:
    """Whether torch is building a tensor from Python data, which it hides from dispatch modes."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python))


@contextmanager
def overriding(kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace the kernels of composite ATen ops above autograd. This holds for the whole process."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(name, kernel, key)
        yield


def storage_id(tensor: torch.Tensor) -> int:
    """An identity for the memory behind a tensor, valid while the tensor lives."""
    if tensor.layout is not torch.strided or not torch._C._has_storage(tensor):
        return id(tensor)
    return int(tensor.untyped_storage()._cdata)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The memory behind a dense tensor. It is the same object for every view, and keeps its attributes."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def written_by(info: OpInfo, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors that an op writes to."""
    if info.name in _BATCH_NORMS and args[_TRAINING]:
        values = [args[position] for position in _RUNNING_STATISTICS]
    else:
        values = [
            args[position] if position < len(args) else kwargs.get(name) for position, name in info.writes
        ]
    return tensors_among(*values)


def tensors_among(*values: Any) -> list[torch.Tensor]:
    """The tensors in an op's arguments or results, which nest only in lists and tuples."""
    found = []
    for value in values:
        if type(value) is int:  # Most are sizes, and testing for a tensor is slow.
            continue
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_among(*value)
    return found


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows with each in-place write."""
    return 0 if tensor.is_inference() else int(tensor._version)


def flattened(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A copy of all their elements in one vector, without gradient, from one kernel."""
    with torch.no_grad():
        vector: torch.Tensor = torch._C._nn.flatten_dense_tensors(list(tensors))
        return vector if len(tensors) > 1 else vector.clone()


def buffers_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    """Its own buffers, with those that are None."""
    return module._buffers


def members_of(module: torch.nn.Module, attribute: str) -> Mapping[str, Any]:
    """Where a module keeps a buffer or a parameter. `getattr` takes ten times as long."""
    return module._buffers if attribute in module._buffers else module._parameters


def next_sequence_number() -> int:
    """The number that the next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined,unused-ignore]


def running_autograd_node() -> tuple[int, bool] | None:
    """In the backward pass, the running autograd node's number, and whether a user wrote it."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    return node._sequence_nr(), isinstance(node, torch.autograd.function.BackwardCFunction)


def is_autograd_engine(frame: FrameType) -> bool:
    """Whether a frame is the one from which a backward pass runs."""
    return frame.f_code is _RUN_BACKWARD.__code__


def in_custom_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running, which turns both kinds of autograd off."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """Everything in nested containers, each with the subscripts that reach it."""
    return [(_pytree.keystr(path), leaf) for path, leaf in _pytree.tree_flatten_with_path(tree)[0]]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


def restore_version(tensor: torch.Tensor, version: int) -> None:
    """Hide an undone write from autograd, which would refuse an earlier graph's saved copy of the tensor."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def gradient_hooks_of(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_hook_after_accumulation(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_plain_op(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def sequence_number_of(node: Any) -> int | None:
    """When an autograd node was made. None for no node, and for the one that stands for a leaf."""
    return None if node is None or type(node).__name__ == "AccumulateGrad" else int(node._sequence_nr())


def without_function_modes() -> AbstractContextManager[Any]:
    """Run torch calls that no `__torch_function__` sees."""
    return torch._C.DisableTorchFunction()
