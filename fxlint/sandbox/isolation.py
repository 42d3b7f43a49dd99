"""Leaving the model, the random generators and torch's settings as they were."""

from __future__ import annotations

import gc
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from fxlint.sandbox.weightless.tensors import has_no_values
from fxlint.torch_compat.dispatch import base_of, restore_version, version_of, without_modes
from fxlint.torch_compat.patches import Shared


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


@contextmanager
def same_randomness() -> Iterator[None]:
    """Seed every generator, and put back their states afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices):
            random.seed(0)
            np.random.seed(0)
            # `torch.manual_seed` would also queue a seed for devices that have not started yet.
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[each] for each in devices),
            ):
                generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def training_settings() -> Iterator[None]:
    """Autograd on, on this thread, with warnings off; what the program changes is changed back."""
    default_dtype = torch.get_default_dtype()
    with (
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
    ):
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)


@contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


without_collecting = Shared(_collector_paused)
"""For building a graph or its facts: all of it stays alive, so looking for garbage only takes time."""
