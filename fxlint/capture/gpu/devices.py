"""Sends to the CPU whatever a program puts on a CUDA device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxlint.capture.gpu import usage
from fxlint.capture.sites import innermost_user_frame, is_internal, location_of
from fxlint.source import raises_unless
from fxlint.torch_compat.devices import default_device_through
from fxlint.torch_compat.patches import Shared, replaced

_ASSUMPTION = "the CPU in place of CUDA"
_CPU = torch.device("cpu")
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_IS_CUDA = torch.Tensor.is_cuda.__get__  # type: ignore[attr-defined]
_ANSWERS = {
    "synchronize": None, "set_device": None, "current_device": 0, "reset_peak_memory_stats": None,
    "get_device_capability": (8, 0), "get_device_name": "CPU", "is_bf16_supported": True,
    "is_current_stream_capturing": False,
}  # fmt: skip
"""What the functions of `torch.cuda` that raise without a GPU return instead."""


def on_cpu(device: Any) -> Any:
    """The CPU for any way to name a CUDA device; anything else as it is."""
    kind = device.type if isinstance(device, torch.device) else device
    is_cuda = type(kind) is int or (isinstance(kind, str) and kind.partition(":")[0] == "cuda")
    if not is_cuda or usage.used() is None:
        return device
    usage.note(_ASSUMPTION)
    return _CPU


class OnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory") and args and isinstance(args[0], torch.Tensor):
            usage.note(_ASSUMPTION)
            return args[0]
        if name == "to" and len(args) > 1:
            args = (args[0], on_cpu(args[1]), *args[2:])
        elif name == "_parse_to" and args:
            args = (on_cpu(args[0]), *args[1:])
        elif name == "device" and len(args) == 1 and type(args[0]) is int:
            args = ("cuda", *args)
        elif name == "type" and len(args) > 1:
            args = (args[0], _cpu_type(args[1]), *args[2:])
        elif name == "__get__" and func == _IS_CUDA and _is_demanded(innermost_user_frame()):
            return True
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
    usage.note(_ASSUMPTION)
    return name.replace(".cuda", "")


def _is_demanded(frame: FrameType | None) -> bool:
    """Whether the code that asks for a GPU raises without one. Code with a fallback gets to use it."""
    if frame is None or usage.used() is None or is_internal(frame.f_code.co_filename):
        return False
    if not raises_unless(location_of(frame), True):
        return False
    usage.note(_ASSUMPTION)
    return True


class _Idle(nullcontext[None]):
    """A stream or an event. The CPU has nothing to wait for."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        answers = {"elapsed_time": 1.0, "query": True, "record_event": self}
        return lambda *args, **kwargs: answers.get(name)


def _answering(original: Any, answer: Callable[[], Any]) -> Any:
    @wraps(original, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if usage.used() is None:
            return original(*args, **kwargs)
        return answer()

    return function


def _made_by(original: type, make: Callable[..., Any]) -> type:
    """A stand-in for a class, which annotations and `isinstance` can use as they do the class."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return (original if usage.used() is None else make)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    stand_in = StandIn(original.__name__, (), {"__module__": original.__module__})
    return stand_in


@contextmanager
def _cuda_functions() -> Iterator[None]:
    cuda, is_available, load, generator = torch.cuda, torch.cuda.is_available, torch.load, torch.Generator

    @wraps(is_available)
    def is_available_if_demanded() -> bool:
        return is_available() or _is_demanded(sys._getframe(1))

    @wraps(load)
    def load_on_cpu(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_unplaced = map_location is None and usage.used() is not None
        return load(file, _CPU if is_unplaced else on_cpu(map_location), *args, **kwargs)

    def tensor_type(name: str) -> type:
        def make(*args: Any, device: Any = None) -> Any:
            usage.note(_ASSUMPTION)
            return getattr(torch, name)(*args)

        return _made_by(getattr(cuda, name), make)

    with replaced(
        *((cuda, name, _answering(getattr(cuda, name), partial(_ANSWERS.get, name))) for name in _ANSWERS),
        *((cuda, name, _answering(getattr(cuda, name), _Idle)) for name in ("current_stream", "stream")),
        *((cuda, f"{name}Tensor", tensor_type(f"{name}Tensor")) for name in _TENSOR_TYPES),
        *((kind, "__new__", staticmethod(_idle_or(kind.__new__))) for kind in (cuda.Stream, cuda.Event)),
        (cuda.device, "__init__", _no_device_or(cuda.device.__init__)),
        (cuda, "is_available", is_available_if_demanded),
        (torch, "Generator", _made_by(generator, lambda device="cpu": generator(on_cpu(device)))),
        (torch, "load", load_on_cpu),
        default_device_through(on_cpu),
    ):  # fmt: skip
        yield


def _idle_or(new: Callable[..., Any]) -> Callable[..., Any]:
    return _answering(new, _Idle)  # type: ignore[no-any-return]


def _no_device_or(initialise: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """`with torch.cuda.device(-1)` does nothing."""
    return wraps(initialise)(lambda self, device: initialise(self, device if usage.used() is None else -1))


cuda_functions: Callable[[], AbstractContextManager[None]] = Shared(_cuda_functions)
