"""Where torch meets TorchScript, dynamo, DLPack or a default device without calling an op."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.utils._device import DeviceContext

DLPACK_IMPORT = (torch._C, "_from_dlpack")
SCRIPT_TYPES = (torch._C.ScriptFunction, torch._C.ScriptMethod)
FILE_WRITERS = (
    (torch._C, "PyTorchFileWriter", 0),
    (torch._C.ScriptModule, "save", 1),
    (torch._C.ScriptFunction, "save", 1),
)
"""What writes a file from C++, as `torch.save` does, with the position of the path."""
_UNSEEN = {"prim::tolist": "tolist", "prim::fork": "torch.jit.fork"}


def load_dynamo() -> None:
    import torch._dynamo  # noqa: F401


def is_transforming() -> bool:
    """Whether tensors are now stand-ins, as under `vmap` or a tracer."""
    is_traced = torch._C._get_tracing_state() is not None or torch.compiler.is_compiling()
    return is_traced or torch._C._are_functorch_transforms_active()


def forget_optimisations(script: Any) -> None:
    """The next call of a scripted function or method runs op by op, as its first one did."""
    script._debug_flush_compilation_cache()


def unseen_steps(script: Any) -> list[str]:
    """The functions that a scripted function or method calls, and that do their work with no op here."""
    graph = script.inlined_graph
    return [name for kind, name in _UNSEEN.items() if graph.findAllNodes(kind)]


def fills_from_list(script: Any) -> bool:
    """Whether it calls `torch.tensor`, which writes to an `empty` tensor with no op."""
    graph = script.inlined_graph
    return any(graph.findAllNodes(kind) for kind in ("aten::tensor", "aten::as_tensor"))


def default_device_through(redirect: Callable[[Any], Any]) -> tuple[Any, str, Any]:
    """The change that redirects `torch.set_default_device` and `with torch.device(...)`."""
    original = DeviceContext.__init__

    @wraps(original)
    def initialise(self: DeviceContext, device: Any) -> None:
        original(self, redirect(device))

    return DeviceContext, "__init__", initialise
