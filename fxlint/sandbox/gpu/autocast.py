"""CUDA's autocast for CPU tensors, with what it assumes and what it refuses put in the recording."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from fxlint.sandbox.gpu import usage
from fxlint.sandbox.listener import listener
from fxlint.torch_compat.autocast import cuda_autocast_on_cpu
from fxlint.torch_compat.cast_policy import Refusal


def _record(refusal: Refusal) -> None:
    if listener.value:
        listener.value.record_refusal(refusal)


def following_cuda_autocast() -> AbstractContextManager[None]:
    """The program's own `autocast("cuda", ...)` blocks apply to CPU tensors."""
    return cuda_autocast_on_cpu(usage.note, _record)


@contextmanager
def autocast_as_on_gpu(dtype: torch.dtype) -> Iterator[None]:
    """The same, inside one such block."""
    with following_cuda_autocast(), torch.autocast("cuda", dtype):
        yield
