"""Running op by op what torch would compile, trace or fuse, so that each op in it is seen."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from typing import Any

import torch

from fxlint.capture.core.graph import Source
from fxlint.capture.core.higher_order import inlining_higher_order_ops
from fxlint.capture.core.recorder import Recorder, active_recorder
from fxlint.torch_compat import interop
from fxlint.torch_compat.dispatch import DispatchMode, Op, plain_torch
from fxlint.torch_compat.interop import load_dynamo
from fxlint.torch_compat.patches import PerThread, Shared, replaced

_FILLED = "a tensor that TorchScript fills from a list"
_is_in_script = PerThread(False)
_is_on = PerThread(False)


@contextmanager
def without_compiling() -> Iterator[None]:
    """Covers `torch.compile`, higher-order ops such as `torch.cond`, and TorchScript."""
    # If dynamo is not loaded, nothing is compiled yet, and loading it would take seconds.
    is_loaded = "torch._dynamo" in sys.modules
    with _eager() if is_loaded else _eager_on_demand(), _patched(), _is_on.set_to(True):
        yield


@contextmanager
def _eager() -> Iterator[None]:
    # The shared stance outlasts blocks that overlap. This one holds even inside a block that has set another.
    with _eager_stance(), torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def _patching() -> Iterator[None]:
    scripts = ((each, "__call__", _followed_script(each.__call__)) for each in interop.SCRIPT_TYPES)
    with inlining_higher_order_ops(), replaced(*scripts):
        yield


@contextmanager
def _eager_from_first_compile() -> Iterator[None]:
    """Most higher-order ops start with `torch.compile`, which may be the first thing to load dynamo."""
    original = torch.compile
    with ExitStack() as undo:

        @cache
        def force_eager() -> None:
            with plain_torch():
                load_dynamo()
            undo.enter_context(_eager())

        @wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            if _is_on.value:
                force_eager()
            return original(*args, **kwargs)

        undo.enter_context(replaced((torch, "compile", compile_)))
        yield


_patched, _eager_on_demand = Shared(_patching), Shared(_eager_from_first_compile)
_eager_stance = Shared(lambda: torch.compiler.set_stance("force_eager"))


class _Filling(DispatchMode):
    """Memory that looks uninitialised gets values that nobody sees."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.empty.memory_format:
            self._recorder.leave_unchecked("scalar", _FILLED)
            self._recorder.add_source(result, Source("unknown", _FILLED))
        return result


def _followed_script(call: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript's fused kernels and lists would bypass the dispatcher."""

    def followed(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_on.value or _is_in_script.value:
            return call(script, *args, **kwargs)
        with _is_in_script.set_to(True), ExitStack() as during:
            with suppress(RuntimeError):  # Only the profiling executor, which is the default, can forget.
                interop.forget_optimisations(script)
            if recorder := active_recorder():
                for name in interop.unseen_steps(script):
                    recorder.leave_unchecked("scalar", f"`{name}` in TorchScript")
                if interop.fills_from_list(script):
                    during.enter_context(_Filling(recorder))
            return call(script, *args, **kwargs)

    return followed
