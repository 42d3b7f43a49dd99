"""Patches that notice values leaving torch unseen: by NumPy, DLPack, `apply_` or another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch

from fxlint.capture.core.graph import Source
from fxlint.capture.core.python_calls import PythonCalls
from fxlint.capture.core.recorder import Recorder, active_recorder
from fxlint.torch_compat.dispatch import running_autograd_node, without_modes
from fxlint.torch_compat.interop import DLPACK_IMPORT
from fxlint.torch_compat.patches import Shared, replaced

_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")

Handler = Callable[..., Any]
"""Called with the active recorder, the function that it stands in for, and that function's arguments."""


def _handled(owner: Any, name: str, handler: Handler) -> tuple[Any, str, Any]:
    original = getattr(owner, name)

    @wraps(original)
    def handled(*args: Any, **kwargs: Any) -> Any:
        recorder = active_recorder()
        return handler(recorder, original, args, kwargs) if recorder else original(*args, **kwargs)

    return owner, name, handled


def _export(recorder: Recorder, export: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Function modes are off in a backward pass, so a value that a hook gives to NumPy would go unseen."""
    if running_autograd_node() is None:
        return export(*args, **kwargs)
    return (recorder.call_handler or PythonCalls(recorder).handle_call)(export, args, kwargs)


def _import(recorder: Recorder, import_: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = import_(*args, **kwargs)
    if recorder.is_live:  # For that one, it is an input.
        return tensor
    if recorder.decisions.torch_call in _FROM_DATA:  # Newer releases take NumPy's data this way.
        recorder.enter_op()
        with without_modes():
            copy = tensor.clone()
        recorder.add_source(tensor, recorder.decisions.source_of_literal(copy))
    else:
        recorder.leave_unchecked("scalar", detail := "a tensor that came in through DLPack")
        recorder.add_source(tensor, Source("unknown", detail))
    return tensor


def _start(recorder: Recorder, start: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    # A daemon, such as that of a progress bar, is no part of the computation. Nor are a live loop's loaders.
    if not (getattr(args[0], "daemon", False) or recorder.is_live):
        recorder.leave_unchecked("scalar", "what runs in another thread")
    return start(*args, **kwargs)


def _fill(recorder: Recorder, fill: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    recorder.leave_unchecked("scalar", f"the values that `{fill.__name__}` computes in Python")
    return fill(*args, **kwargs)


def _patching() -> AbstractContextManager[None]:
    return replaced(
        *(_handled(torch.Tensor, name, _export) for name in ("numpy", "tolist", "__dlpack__")),
        *(_handled(torch.Tensor, name, _fill) for name in ("apply_", "map_", "map2_")),
        _handled(*DLPACK_IMPORT, _import),
        _handled(threading.Thread, "start", _start),
        _handled(ThreadPoolExecutor, "submit", _start),
    )


noticing_side_channels = Shared(_patching)
