"""Following values through the calls that bypass the dispatcher, without changing what they return."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxlint.capture.core.graph import info_of
from fxlint.capture.core.python_calls import (
    _CONVERSIONS,
    _EXPORTS,
    _PRINTING,
    _READ_UNSEEN,
    _SET_DATA,
    PythonCalls,
    _copy_of_traced_values,
)
from fxlint.capture.live.reads import is_only_shown
from fxlint.capture.live.recorder import LiveRecorder
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.source.sites import SiteFinder, is_internal
from fxlint.torch_compat.dispatch import are_modes_bypassed

_SIZE_READS = {"size", "numel", "nelement", "__len__"}
_GET_SHAPE = torch.Tensor.shape.__get__  # type: ignore[attr-defined,unused-ignore]


class LiveCalls(PythonCalls):
    _recorder: LiveRecorder

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, decisions = self._recorder, self._recorder.decisions
        name = getattr(func, "__name__", "")
        is_lazy = bool(args) and nn.parameter.is_lazy(args[0])  # It has no shape yet.
        if name in _PRINTING or name in _EXPORTS or is_lazy:
            if name in _EXPORTS:
                self._exported(args[0], _EXPORTS[name])
            with recorder.looking_away():
                return func(*args, **kwargs)
        if name in _SIZE_READS or (name == "__get__" and func == _GET_SHAPE):
            self._size_read(name, *args, *kwargs.values())
        elif name in _READ_UNSEEN and len(args) > 1 and isinstance(args[1], torch.Tensor):
            decisions.escape(recorder.node_of(args[1]), f"the tensor of sizes passed to {name.strip('_')}")
        elif name in _CONVERSIONS and are_modes_bypassed():
            decisions.escape(recorder.node_of(args[0]), "the value copied into a new tensor")
        elif name == "__set__" and func == _SET_DATA:
            return self._set_data(*args)
        elif copy := _copy_of_traced_values(func, args, kwargs):
            return self._copied(copy.func, copy.args, copy.keywords)
        outer, decisions.torch_call = decisions.torch_call, name
        try:
            return func(*args, **kwargs)
        finally:
            decisions.torch_call = outer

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
        if (asker := SiteFinder.caller()) is not None and not is_internal(asker.file):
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

    def _copied(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The program gets torch's own `torch.tensor([a, b])`, and the graph the same built from ops."""
        recorder = self._recorder
        with recorder.looking_away():
            result = func(*args, **kwargs)
        try:
            recorder.memory.bind(result, recorder.node_of(self._stacked(func, *args, **kwargs)))
        except Exception:  # Such as NumPy arrays among the tensors. The result is an input then.
            recorder.memory.forget(result)
        return result
