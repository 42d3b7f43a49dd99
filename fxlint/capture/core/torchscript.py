"""Calls of scripted and traced functions, whose fused kernels and lists bypass the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch

from fxlint.capture.core.graph import Source
from fxlint.capture.core.recorder import Recorder, active_recorder
from fxlint.torch_compat import interop
from fxlint.torch_compat.dispatch import DispatchMode, Op
from fxlint.torch_compat.patches import PerThread, replaced

_FILLED = "a tensor that TorchScript fills from a list"

_is_in_script = PerThread(False)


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


def _followed(call: Callable[..., Any], is_wanted: Callable[[], bool]) -> Callable[..., Any]:
    def followed(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_wanted() or _is_in_script.value:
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


def following_scripts(is_wanted: Callable[[], bool]) -> AbstractContextManager[None]:
    """The change holds for the whole process. `is_wanted` tells whether it applies to the running thread."""
    return replaced(
        *((each, "__call__", _followed(each.__call__, is_wanted)) for each in interop.SCRIPT_TYPES)
    )
