"""Everything that stands in for a GPU, as one context."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxlint.capture.gpu import usage
from fxlint.capture.gpu.cuda_module import harmless_answers
from fxlint.capture.gpu.devices import OnCpu
from fxlint.capture.gpu.imports import importing_stand_ins
from fxlint.torch_compat.autocast import cuda_autocast_on_cpu


@contextmanager
def cpu_as_gpu() -> Iterator[None]:
    """Let this thread's GPU-only code run, with real results. Where there is a GPU, this does nothing."""
    if usage.used() is not None or torch.cuda.is_available():
        yield
        return
    with (
        usage.noting(),
        harmless_answers(),
        importing_stand_ins(),
        cuda_autocast_on_cpu(usage.note),
        OnCpu(),
    ):
        yield
