"""Everything that stands in for a GPU, as one context."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fxlint.sandbox.gpu import usage
from fxlint.sandbox.gpu.autocast import following_cuda_autocast
from fxlint.sandbox.gpu.cuda_module import harmless_answers
from fxlint.sandbox.gpu.devices import is_redirecting, redirecting
from fxlint.sandbox.gpu.imports import importing_stand_ins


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
