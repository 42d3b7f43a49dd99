"""The backward pass of an op recorded as one node, which runs it again since autograd kept no graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxlint.capture.core.results import listed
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


class WholeAttention(torch.autograd.Function):
    """Attention as one node forward and one backward."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        *args, recorder, compute, ctx.more = given
        ctx.compute = compute
        query, _, value = args[:3]
        ctx.save_for_backward(*args[:4])
        # A strong reference would close a cycle through autograd, which Python cannot collect.
        ctx.options, ctx.recorder = args[4:], weakref.proxy(recorder)
        return recorder.record_whole(
            "fxlint::attention", args, compute, [(*query.shape[:-1], value.shape[-1])], ctx.more
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        inputs = ctx.saved_tensors

        def compute(gradient: torch.Tensor, *args: Any) -> list[torch.Tensor | None]:
            needed = [True, True, True, ctx.needs_input_grad[3]]
            return gradients_by_rerun(
                lambda *given: ctx.compute(*given, *args[4:]), args[:4], needed, [gradient]
            )

        ctx.recorder.note_second_derivative("attention")

        shapes = [each if each is None else each.shape for each in inputs]
        args = (*gradients, *inputs, *ctx.options)
        results = ctx.recorder.record_whole("fxlint::attention_backward", args, compute, shapes)
        return *results, *(None for _ in ctx.options), None, None, None
