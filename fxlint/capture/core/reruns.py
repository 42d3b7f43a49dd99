"""The gradients of an op that is recorded whole, of which autograd has kept no graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxlint.capture.core.recorder import Recorder
from fxlint.capture.core.results import listed
from fxlint.finding import Unchecked
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.torch_compat.dispatch import without_modes


def gradients_by_rerun(
    compute: Callable[..., Any], inputs: Sequence[Any], needed: Sequence[bool], seeds: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """Real gradients where all values are real. Otherwise only their shapes matter."""
    pairs = list(zip(inputs, needed, strict=True))
    if any(each is not None and is_made_up(each) for each in (*inputs, *seeds)):
        return [torch.zeros_like(each) if wanted else None for each, wanted in pairs]
    with without_modes(), torch.enable_grad():
        given = [each if each is None else each.detach().requires_grad_(wanted) for each, wanted in pairs]
        leaves: list[Any] = [each for each, wanted in zip(given, needed, strict=True) if wanted]
        results = listed(compute(*given))
        found = iter(
            torch.autograd.grad(results, leaves, [each.detach() for each in seeds], materialize_grads=True)
        )
        # Each needs memory of its own, to be told from the others.
        return [next(found).clone() if wanted else None for wanted in needed]


def note_second_derivative(recorder: Recorder, what: str) -> None:
    """Call in the op's backward, where autograd is on if the gradient is to be differentiated again."""
    if torch.is_grad_enabled():
        detail = f"the second derivative of {what}"
        recorder.recording.unchecked.append(Unchecked.at(recorder.sites.here().location, "op", detail))
