"""Running the two passes of a program as the options ask."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fxlint.config import Options
from fxlint.sandbox.gpu.stand_in import autocast_as_on_gpu
from fxlint.sandbox.structure import tensors_in
from fxlint.torch_compat.patches import replaced


def autocasting(options: Options, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
    if options.autocast is None:
        return nullcontext()
    device = next((tensor.device.type for _, tensor in tensors_in([args, kwargs])), "cpu")
    dtype = getattr(torch, options.autocast)
    return autocast_as_on_gpu(dtype) if device in ("cpu", "cuda") else torch.autocast(device, dtype)


def gradients_of(
    outputs: list[torch.Tensor], leaves: list[torch.Tensor], seeds: list[torch.Tensor]
) -> Sequence[Any]:
    """The gradient of each leaf, or None. Every `.grad` is left as it was."""
    try:
        return torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "checkpoint" not in str(error):
            raise
    # Reentrant checkpointing works only with `backward`, which leaves its results in `.grad`.
    with replaced(*((leaf, "grad", None) for leaf in leaves)):
        torch.autograd.backward(outputs, seeds, retain_graph=True)
        return [leaf.grad for leaf in leaves]
