"""Undoing a program's writes to the tensors that existed before it ran."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from fxlint.sandbox.weightless.tensors import has_no_values
from fxlint.torch_compat.dispatch import (
    DispatchMode,
    Op,
    base_of,
    describe,
    restore_version,
    storage_id,
    tensors_among,
    version_of,
    without_modes,
    written_by,
)


class Undo:
    """Puts back the contents of the outside tensors that a program writes to."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._saved: set[int] = set()

    def before_write(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._saved:
            return
        self._saved.add(id(tensor))
        if not has_no_values(tensor):
            with without_modes():  # The copy must be real, however large it is.
                self._cleanup.callback(_restore_contents, tensor, tensor.detach(), tensor.detach().clone())
        self._cleanup.callback(restore_version, tensor, version_of(tensor))
        if not tensor.requires_grad:
            self._cleanup.callback(_drop_history, tensor)

    def before_rebinding(self, tensor: torch.Tensor) -> None:
        """`tensor.data = ...` is about to run."""
        self._cleanup.callback(setattr, tensor, "data", tensor.data)


def _drop_history(tensor: torch.Tensor) -> None:
    """Writing a value that carries gradient into a buffer makes the buffer carry it too."""
    if tensor.grad_fn is not None:
        with without_modes():
            base_of(tensor).detach_()


def _restore_contents(tensor: torch.Tensor, memory: torch.Tensor, contents: torch.Tensor) -> None:
    with without_modes(), torch.inference_mode(tensor.is_inference()):
        memory.data.copy_(contents)


class UndoingWrites(DispatchMode):
    """Saves each tensor from before the run, ahead of the first op that writes to it."""

    def __init__(self, undo: Undo) -> None:
        super().__init__()
        self._undo, self._fresh = undo, set[int]()

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = describe(func), kwargs or {}
        written = written_by(info, args, kwargs)
        if "batch_norm" in info.name:  # Few of their schemas own up to the running statistics.
            written += tensors_among(args[1:])
        for tensor in written:
            if storage_id(tensor) not in self._fresh:
                self._undo.before_write(tensor)
        result = func(*args, **kwargs)
        if not (info.is_view or info.writes or info.changes_metadata):
            self._fresh |= {*map(storage_id, tensors_among(result))} - {*map(storage_id, tensors_among(args))}
        return result
