"""Following values through the calls that bypass the dispatcher, without changing what they return."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxlint.capture.core.graph import info_of
from fxlint.capture.core.python_calls import (
    EXPORTS,
    PRINTING,
    PythonCalls,
)
from fxlint.capture.live.reads import is_only_shown
from fxlint.capture.live.recorder import LiveRecorder
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.source.sites import caller_of_torch, is_internal

_SIZE_READS = {"size", "numel", "nelement", "__len__"}
_GET_SHAPE = torch.Tensor.shape.__get__  # type: ignore[attr-defined,unused-ignore]


class LiveCalls(PythonCalls):
    _recorder: LiveRecorder

    def handle_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        name = getattr(func, "__name__", "")
        is_lazy = bool(args) and nn.parameter.is_lazy(args[0])  # It has no shape yet.
        if name in PRINTING or name in EXPORTS or is_lazy:
            if name in EXPORTS:
                self._exported(args[0], EXPORTS[name])
            with recorder.looking_away():
                return func(*args, **kwargs)
        if name in _SIZE_READS or (name == "__get__" and func == _GET_SHAPE):
            self._size_read(name, *args, *kwargs.values())
        return self._follow(func, name, args, kwargs)

    def _exported(self, tensor: torch.Tensor, how: str) -> None:
        recorder = self._recorder
        is_new = recorder.memory.read(tensor) is None
        if is_new and caller_of(sys._getframe(), looks_far=True) is Caller.SETUP:
            return  # Such as a sampler's order.
        if info_of(node := recorder.node_of(tensor)).varies and not is_only_shown(recorder.sites.here()):
            recorder.decisions.escape(node, f"the tensor passed to {how}")
            recorder.decisions.has_exported = True
        elif how != ".tolist()" and not info_of(node).varies:
            recorder.memory.forget(tensor)  # A write through NumPy would show in no op.

    def _size_read(self, name: str, tensor: Any, axis: Any = None) -> None:
        recorder = self._recorder
        if (sizes := recorder.symbols.sizes_of(tensor)) is None:
            return
        if (asker := caller_of_torch()) is not None and not is_internal(asker.file):
            axis = 0 if name == "__len__" else axis
            is_one_axis = type(axis) is int and -len(sizes) <= axis < len(sizes)
            recorder.reads.sizes_read([sizes[axis]] if is_one_axis else sizes, recorder.sites.here())

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        recorder = self._recorder
        node = recorder.node_of(data)
        is_known = recorder.memory.read(tensor) is not None
        with recorder.looking_away():
            same_type = (tensor.dtype, tensor.shape) == (data.dtype, data.shape)
            tensor.data = data
        if is_known and same_type:
            recorder.memory.write(tensor, node)
        else:
            recorder.memory.forget(tensor)

    def _built_from_ops(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The program gets torch's own `torch.tensor([a, b])`, and the graph the same built from ops."""
        recorder = self._recorder
        with recorder.looking_away():
            result = func(*args, **kwargs)
        try:
            recorder.memory.bind(result, recorder.node_of(super()._built_from_ops(func, *args, **kwargs)))
        except Exception:  # Such as NumPy arrays among the tensors. The result is an input then.
            recorder.memory.forget(result)
        return result
