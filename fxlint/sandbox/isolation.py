"""The one way to run a user's program and put everything back."""

from __future__ import annotations

import gc
import io
import random
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fxlint.sandbox.gpu.stand_in import cpu_as_gpu
from fxlint.sandbox.lock import locked
from fxlint.sandbox.state import State
from fxlint.sandbox.structure import modules_of
from fxlint.sandbox.undo import Undo
from fxlint.sandbox.weightless.mode import Sparing
from fxlint.torch_compat.patches import PerThread, Shared

_is_sandboxed = PerThread(False)


@dataclass(frozen=True)
class Sandbox:
    state: State
    """What the program could reach when the block began."""
    undo: Undo
    """Must be told before a tensor's memory is written, as `UndoingWrites` and the recorder do."""
    cleanup: ExitStack
    """Closed at the end of the block, before `state` is restored."""


@contextmanager
def sandboxed(
    function: Any = None,
    arguments: Iterable[Any] = (),
    *,
    eval: bool = False,
    as_gpu: bool = False,
    sparing: Sparing | None = None,
    mute: bool = False,
    seed: bool = True,
    state: State | None = None,
) -> Iterator[Sandbox]:
    """A block in which to run `function`: under the lock, seeded with 0, with autograd on and warnings off.

    Afterwards the generators, torch's settings and all that `function` and `arguments` reach are restored.
    `eval` puts its modules in eval mode, `as_gpu` runs GPU-only code on the CPU, `sparing` skips costly ops,
    and `mute` drops what it prints. Without `seed`, for a block that draws nothing, the generators are
    not touched. `state` is that of an earlier block, if nothing has changed since: taking it is slow.
    """
    with locked() as of_process, ExitStack() as cleanup:
        if seed:
            of_process.enter_context(restoring_generators())
            seed_generators(0)
        of_process.callback(torch.set_default_dtype, torch.get_default_dtype())
        of_process.enter_context(torch.autograd.set_detect_anomaly(False))
        of_process.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", _SandboxedWarning)
        if mute:
            of_process.enter_context(redirect_stdout(_MutedOutput(sys.stdout)))

        cleanup.enter_context(_is_sandboxed.set_to(True))
        if as_gpu:
            cleanup.enter_context(cpu_as_gpu())
        if sparing is not None:
            cleanup.enter_context(sparing.running(undoing=True))
        cleanup.enter_context(torch.inference_mode(False))
        cleanup.enter_context(torch.enable_grad())
        cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))

        state = state or State(function, arguments)
        cleanup.callback(state.restore)
        for module in modules_of(function).values() if eval else ():
            module.eval()
        yield Sandbox(state, Undo(cleanup), cleanup)


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Put back the global random generators of Python, NumPy and torch."""
    with torch.random.fork_rng(_started_gpus()), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # `torch.manual_seed` would also queue a seed for devices that have not started yet.
    torch.default_generator.manual_seed(seed)
    for device in _started_gpus():
        torch.cuda.default_generators[device].manual_seed(seed)


def _started_gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


class _MatchingByThread(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_sandboxed.value


class _SandboxedWarning(Warning, metaclass=_MatchingByThread):
    """The category of every warning on a sandboxed thread. Filters are shared, so they cannot say that."""


class _MutedOutput:
    """A stream that drops what a sandboxed thread writes, and passes on the rest."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._sink = stream, io.StringIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink if _is_sandboxed.value else self._stream, name)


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
