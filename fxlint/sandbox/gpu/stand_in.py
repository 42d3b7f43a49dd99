"""Everything that stands in for a GPU as one context, and CUDA's autocast for CPU tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from fxlint.sandbox.gpu import usage
from fxlint.sandbox.gpu.cuda_module import harmless_answers
from fxlint.sandbox.gpu.devices import is_redirecting, redirecting
from fxlint.sandbox.gpu.imports import importing_stand_ins
from fxlint.sandbox.listener import listener
from fxlint.torch_compat.autocast import cuda_autocast_on_cpu
from fxlint.torch_compat.cast_policy import Refusal


@contextmanager
def cpu_as_gpu(*, may_start_gpu: bool = False) -> Iterator[None]:
    """Let this thread's GPU-only code run on CPU tensors, with real results.

    Tensors stay off the GPU unless CUDA has started, since until then nothing can be on it. A program
    that has yet to build its model `may_start_gpu`, if the machine has one.
    """
    with ExitStack() as stand_ins:
        if usage.used() is None:
            for context in (usage.noting, importing_stand_ins, following_cuda_autocast):
                stand_ins.enter_context(context())
        uses_gpu = torch.cuda.is_initialized() or (may_start_gpu and _has_gpu())
        if not (uses_gpu or is_redirecting()):
            stand_ins.enter_context(harmless_answers())
            stand_ins.enter_context(redirecting())
        yield


def _has_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.device_count() > 0


def _record(refusal: Refusal) -> None:
    if listener.value:
        listener.value.record_refusal(refusal)


def following_cuda_autocast() -> AbstractContextManager[None]:
    """The program's own `autocast("cuda", ...)` blocks apply to CPU tensors."""
    return cuda_autocast_on_cpu(usage.note, _record)


@contextmanager
def autocast_as_on_gpu(dtype: torch.dtype) -> Iterator[None]:
    """An `autocast("cuda", dtype)` block that applies to CPU tensors."""
    with following_cuda_autocast(), torch.autocast("cuda", dtype):
        yield
