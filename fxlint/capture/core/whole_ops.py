"""Composite ops that are recorded as one node, because taken apart they lose what makes them safe."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fxlint.capture.core.recorder import active_recorder
from fxlint.capture.core.recurrences import recurrent_kernels
from fxlint.capture.core.reruns import gradients_by_rerun, note_second_derivative
from fxlint.torch_compat.dispatch import overriding, run_composite
from fxlint.torch_compat.patches import Shared
from fxlint.torch_compat.wrappers import is_transforming

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_ONE_HOT = torch.ops.aten.one_hot.default


def _run_attention(*args: Any) -> Any:
    *positional, scale, enable_gqa = args
    return run_composite(_ATTENTION, *positional, scale=scale, enable_gqa=enable_gqa)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        recorder = active_recorder()
        assert recorder is not None
        *args, compute, ctx.more = given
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

        note_second_derivative(ctx.recorder, "attention")

        shapes = [each if each is None else each.shape for each in inputs]
        args = (*gradients, *inputs, *ctx.options)
        results = ctx.recorder.record_whole("fxlint::attention_backward", args, compute, shapes)
        return *results, *(None for _ in ctx.options), None, None


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    args = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    is_whole = active_recorder() and not is_transforming()  # `torch.func` takes no such `autograd.Function`.
    return attention_computed_by(_run_attention, args) if is_whole else _run_attention(*args)


def attention_computed_by(
    compute: Callable[..., torch.Tensor], args: Sequence[Any], options: dict[str, Any] | None = None
) -> torch.Tensor:
    """Record one attention node. `args` are all those of `scaled_dot_product_attention`."""
    if (recorder := active_recorder()) and recorder.live_attention:
        return recorder.live_attention(compute, args, options)
    record: Callable[..., torch.Tensor] = _Attention.apply
    return record(*args, compute, options)


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> Any:
    recorder = active_recorder()
    if recorder is None:
        return run_composite(_ONE_HOT, labels, num_classes)
    if isinstance(num_classes, int) and num_classes < 0 and labels.numel():
        num_classes = labels.max().item() + 1  # type: ignore[assignment]
    shape = (*labels.shape, num_classes)
    return recorder.record_whole(
        "fxlint::one_hot", (labels, num_classes), partial(run_composite, _ONE_HOT), [shape]
    )


_KERNELS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "one_hot": _one_hot,
    **recurrent_kernels(),
}
keeping_ops_whole = Shared(partial(overriding, _KERNELS))
