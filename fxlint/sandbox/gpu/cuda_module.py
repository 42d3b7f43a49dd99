"""Harmless answers from the parts of `torch.cuda`, and of `torch`, that raise without a GPU."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, update_wrapper, wraps
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from fxlint.sandbox.gpu import usage
from fxlint.sandbox.gpu.devices import ASSUMPTION, is_demanded, is_redirecting, on_cpu
from fxlint.source.frames import module_of, outwards
from fxlint.source.sites import is_internal
from fxlint.torch_compat.interop import default_device_through
from fxlint.torch_compat.patches import Shared, replaced

_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_TRAINER = re.compile(r"accelerate\.|transformers\.(trainer|training_args)$")
"""With no GPU these refuse bfloat16, and quietly train in float32 when told to use float16."""


class _Idle(nullcontext[None]):
    """A stream or an event. The CPU has nothing to wait for."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        answers = {"elapsed_time": 1.0, "query": True, "record_event": self}
        return lambda *args, **kwargs: answers.get(name)


_ANSWERS = {
    "current_device": 0,
    "current_stream": _Idle(),
    "get_device_capability": (8, 0),
    "get_device_name": "CPU",
    "get_device_properties": SimpleNamespace(name="CPU", major=8, minor=0, total_memory=80 << 30),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "reset_peak_memory_stats": None,
    "set_device": None,
    "stream": _Idle(),
    "synchronize": None,
}


class _Function:
    """A stand-in function. It equals the original, since dynamo may put it in its tables meanwhile."""

    def __init__(self, original: Callable[..., Any], instead: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self._original, self._instead = original, instead

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._instead if is_redirecting() else self._original)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._original is getattr(other, "_original", other)

    def __hash__(self) -> int:
        return hash(self._original)


def _class(original: type, instead: Callable[..., Any]) -> type:
    """A stand-in class, which annotations and `isinstance` can still use."""
    make = _Function(original, instead)

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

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


def _answer(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _is_available(is_visible: Callable[[], bool]) -> bool:
    """The program is told of a GPU that is there. Torch is not, or it would start it."""
    caller = sys._getframe(2)
    if is_internal(caller.f_code.co_filename):
        return False
    return is_visible() or is_demanded(caller) or _is_trainer(caller)


def _accelerator(current: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch.device("cuda") if _is_trainer(sys._getframe(2)) else current(*args, **kwargs)


def _is_trainer(caller: FrameType) -> bool:
    """False under a launcher, where a trainer with a GPU would ask for NCCL."""
    askers = map(module_of, islice(outwards(caller), 3))
    return "LOCAL_RANK" not in os.environ and any(map(_TRAINER.match, askers))


def _device_count(count: Callable[[], int]) -> int:
    """A trainer that is told to use a GPU counts them, and goes no further with none."""
    return 0 if is_internal(sys._getframe(2).f_code.co_filename) else max(count(), 1)


def _cpu_tensor(name: str, *args: Any, device: Any = None) -> Any:
    usage.note(ASSUMPTION)
    return getattr(torch, name)(*args)


@contextmanager
def _harmless_answers() -> Iterator[None]:
    cuda, load, generator, choose_device = torch.cuda, torch.load, torch.Generator, torch.cuda.device.__init__

    def load_on_cpu(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(f, "cpu" if map_location is None else on_cpu(map_location), *args, **kwargs)

    @wraps(choose_device)
    def choose_no_device(self: Any, device: Any) -> None:
        choose_device(self, -1 if is_redirecting() else device)

    accelerator, make_scaler = torch.accelerator, torch.amp.GradScaler.__init__

    @wraps(make_scaler)
    def make_cpu_scaler(self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
        # One for CUDA would turn itself off.
        make_scaler(self, str(on_cpu(device)), *args, **kwargs)

    functions: list[tuple[Any, str, Callable[..., Any]]] = [
        *((cuda, name, partial(_answer, value)) for name, value in _ANSWERS.items()),
        *((cuda.nvtx, name, partial(_answer, 0)) for name in ("range_push", "range_pop", "mark")),
        *((kind, "__new__", partial(_answer, _Idle())) for kind in (cuda.Stream, cuda.Event)),
        (cuda, "is_available", partial(_is_available, cuda.is_available)),
        (cuda, "device_count", partial(_device_count, cuda.device_count)),
        (accelerator, "current_accelerator", partial(_accelerator, accelerator.current_accelerator)),
        (torch, "load", load_on_cpu),
    ]
    classes: list[tuple[Any, str, Callable[..., Any]]] = [
        *((cuda, f"{name}Tensor", partial(_cpu_tensor, f"{name}Tensor")) for name in _TENSOR_TYPES),
        (torch, "Generator", lambda device="cpu": generator(on_cpu(device))),
    ]
    with replaced(
        *((owner, name, _Function(getattr(owner, name), instead)) for owner, name, instead in functions),
        *((owner, name, _class(getattr(owner, name), instead)) for owner, name, instead in classes),
        (cuda.device, "__init__", choose_no_device),
        (torch.amp.GradScaler, "__init__", make_cpu_scaler),
        default_device_through(on_cpu),
    ):
        yield


harmless_answers = Shared(_harmless_answers)
