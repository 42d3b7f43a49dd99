"""Leaving the model, the random generators and torch's settings as they were."""

from __future__ import annotations

import copy
import gc
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from fxlint.capture.weightless.tensors import has_no_values
from fxlint.torch_compat.dispatch import restore_version, version_of, without_modes
from fxlint.torch_compat.patches import Shared

_CONTAINERS = (dict, list, set, deque)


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

    def before_rebinding(self, tensor: torch.Tensor) -> None:
        """`tensor.data = ...` is about to run."""
        self._cleanup.callback(setattr, tensor, "data", tensor.data)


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


def without_compiling() -> AbstractContextManager[Any]:
    """Run whatever the program has given to `torch.compile` as plain Python, and compile nothing."""
    # If dynamo is not loaded, nothing is compiled yet, and loading it would take seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def same_attributes(modules: list[nn.Module]) -> Iterator[None]:
    """Undo assignments to the modules' attributes, and changes to the containers and generators in them."""
    containers: list[tuple[Any, Any]] = []
    generators: list[tuple[torch.Generator, torch.Tensor]] = []
    seen: set[int] = set()

    def remember(value: Any, depth: int) -> None:
        if isinstance(value, torch.Generator):
            generators.append((value, value.get_state()))
        elif isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            containers.append((value, dict(value) if isinstance(value, dict) else copy.copy(value)))
            for item in (value.values() if isinstance(value, dict) else value) if depth else ():
                remember(item, depth - 1)

    for module in modules:
        remember(vars(module), depth=3)
    try:
        yield
    finally:
        for container, contents in containers:
            _refill(container, contents)
        for generator, state in generators:
            generator.set_state(state)


def _refill(container: Any, contents: Any) -> None:
    def items(each: Any) -> list[int]:
        return [id(item) for item in ((*each, *each.values()) if isinstance(each, dict) else each)]

    if (container or contents) and items(container) != items(contents):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)
