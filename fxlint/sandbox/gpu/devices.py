"""Sends to the CPU whatever a program puts on a CUDA device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxlint.sandbox.gpu import usage
from fxlint.source.frames import line_of, location_of
from fxlint.source.sites import innermost_user_frame, is_internal
from fxlint.source.syntax import raises_unless
from fxlint.torch_compat.patches import PerThread

ASSUMPTION = "the CPU in place of CUDA"
_CPU = torch.device("cpu")
_IS_CUDA = torch.Tensor.is_cuda.__get__  # type: ignore[attr-defined]
_DEVICE = torch.Tensor.device.__get__  # type: ignore[attr-defined,unused-ignore]

_is_redirecting = PerThread(False)


def is_redirecting() -> bool:
    return _is_redirecting.value


@contextmanager
def redirecting() -> Iterator[None]:
    with _is_redirecting.set_to(True), _OnCpu():
        yield


def on_cpu(device: Any) -> Any:
    """The CPU for any way to name a CUDA device; anything else as it is."""
    kind = device.type if isinstance(device, torch.device) else device
    is_cuda = type(kind) is int or (isinstance(kind, str) and kind.partition(":")[0] == "cuda")
    if not is_cuda or not is_redirecting():
        return device
    usage.note(ASSUMPTION)
    return _CPU


class _OnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory") and args and isinstance(args[0], torch.Tensor):
            usage.note(ASSUMPTION)
            return args[0]
        if name == "to" and len(args) > 1:
            args = (args[0], on_cpu(args[1]), *args[2:])
        elif name == "_parse_to" and args:
            args = (on_cpu(args[0]), *args[1:])
        elif name == "device" and len(args) == 1 and type(args[0]) is int:
            args = ("cuda", *args)
        elif name == "type" and len(args) > 1:
            args = (args[0], _cpu_type(args[1]), *args[2:])
        elif name == "__get__" and func == _IS_CUDA and is_demanded(innermost_user_frame()):
            return True
        elif name == "__get__" and func == _DEVICE and _is_checked_for_cuda(innermost_user_frame()):
            return torch.device("cuda", 0)
        if "device" in kwargs:
            kwargs = kwargs | {"device": on_cpu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        return func(*args, **kwargs)


def _cpu_type(kind: Any) -> Any:
    """`torch.cuda.FloatTensor`, or its name, as the CPU's type."""
    name = (
        kind
        if isinstance(kind, str)
        else f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
    )
    if not name.startswith("torch.cuda."):
        return kind
    usage.note(ASSUMPTION)
    return name.replace(".cuda", "")


def is_demanded(frame: FrameType | None, outcome: bool = True) -> bool:
    """Whether the code that asks for a GPU raises without one. Code with a fallback gets to use it."""
    if frame is None or not is_redirecting() or is_internal(frame.f_code.co_filename):
        return False
    if not raises_unless(location_of(frame), outcome):
        return False
    usage.note(ASSUMPTION)
    return True


def _is_checked_for_cuda(frame: FrameType | None) -> bool:
    """Whether the line insists on CUDA, as `assert x.device.type == "cuda"` does."""
    line = line_of(frame).replace("'", '"') if frame else ""
    return ('== "cuda"' in line and is_demanded(frame)) or ('!= "cuda"' in line and is_demanded(frame, False))
