"""A long GRU, RNN or LSTM as the one node that cuDNN would make of it. The CPU runs thousands of ops."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fxlint.capture.core.recorder import Recorder, active_recorder
from fxlint.capture.core.reruns import gradients_by_rerun
from fxlint.sandbox.weightless.mode import results_if_skipped
from fxlint.torch_compat.dispatch import Op, run_composite, without_modes

_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
_MOST_UNROLLED = 64
"""Up to this many steps, over all layers, are recorded one by one, which proves more."""


@dataclass(frozen=True)
class _Layer:
    op: Op
    mode: int
    batch_sizes: torch.Tensor | None
    """Set for packed sequences."""
    settings: Sequence[Any]
    """The op's last arguments: biases, layers, dropout, training, both directions, and batch first."""

    @property
    def state_count(self) -> int:
        return 2 if self.mode == _MODES["lstm"] else 1

    @property
    def is_batch_first(self) -> bool:
        return self.batch_sizes is None and bool(self.settings[5])

    def run(self, x: torch.Tensor, states: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> Any:
        data = (x,) if self.batch_sizes is None else (x, self.batch_sizes)
        return run_composite(
            self.op, *data, states if len(states) > 1 else states[0], weights, *self.settings
        )

    def result_shapes(self, x: torch.Tensor, states: Sequence[torch.Tensor]) -> list[Sequence[Any]]:
        width = states[0].shape[-1] * (2 if self.settings[4] else 1)
        return [(*x.shape[:-1], width), *(each.shape for each in states)]


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, layer: _Layer, x: torch.Tensor, *rest: torch.Tensor) -> Any:
        states, weights = rest[: layer.state_count], list(rest[layer.state_count :])
        hidden, cell = states[0], (*states, None)[1]
        shapes = layer.result_shapes(x, states)

        def compute(*_: Any) -> list[torch.Tensor]:
            given = recorder.symbols.plain((x, list(states), weights))
            work = math.prod(given[0].shape[:-1]) * sum(each.numel() for each in weights)
            skipped = results_if_skipped(
                work, [given[0], *given[1], *weights], recorder.symbols.plain(shapes)
            )
            with without_modes(), torch.autocast("cpu", enabled=False):
                return skipped or list(layer.run(*given))

        _, layers, dropout, is_training = layer.settings[:4]
        units = states[-1].shape[-1]
        projection = 0 if hidden.shape[-1] == units else hidden.shape[-1]
        args: tuple[Any, ...] = (x, weights, 0, None, hidden, cell, layer.mode, units, projection, layers)
        args += (layer.is_batch_first, dropout if is_training else 0.0)
        results = recorder.record_whole("_cudnn_rnn", args, compute, shapes)
        ctx.save_for_backward(x, *rest)
        ctx.recorder, ctx.layer, ctx.state_count = weakref.proxy(recorder), layer, layer.state_count
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        inputs = x, *rest = ctx.saved_tensors
        states, weights = rest[: ctx.state_count], rest[ctx.state_count :]

        def run(x: torch.Tensor, *rest: torch.Tensor) -> Any:
            with torch.autocast("cpu", enabled=False):
                return ctx.layer.run(x, rest[: ctx.state_count], rest[ctx.state_count :])

        def compute(*_: Any) -> list[torch.Tensor | None]:
            given, seeds = ctx.recorder.symbols.plain((inputs, gradients))
            return gradients_by_rerun(run, given, [True] * len(given), seeds)

        ctx.recorder.note_second_derivative("a long recurrent layer")

        args = (x, weights, 0, None, *(*states, None)[:2], None, *(*gradients, None)[:3])
        shapes = [each.shape for each in inputs]
        return None, None, *ctx.recorder.record_whole("_cudnn_rnn_backward", args, compute, shapes)


def _recurrence(op: Op, mode: int, is_packed: bool, x: torch.Tensor, *args: Any) -> Any:
    state, weights, *settings = args[is_packed:]
    layer = _Layer(op, mode, args[0] if is_packed else None, settings)
    states = list(state) if isinstance(state, list | tuple) else [state]
    recorder = active_recorder()
    if recorder is None or recorder.is_live or not x.is_cpu or not _is_long(recorder, layer, x, states):
        return layer.run(x, states, weights)
    tensors = [x, *states, *weights]
    if torch.is_autocast_enabled("cpu"):
        tensors = [each.to(torch.get_autocast_dtype("cpu")) for each in tensors]
    record: Callable[..., Any] = _Whole.apply
    return record(recorder, layer, *tensors)


def _is_long(recorder: Recorder, layer: _Layer, x: torch.Tensor, states: Sequence[torch.Tensor]) -> bool:
    x, hidden, last = recorder.symbols.plain((x, states[0], states[-1]))
    steps = x.shape[layer.is_batch_first] if layer.batch_sizes is None else layer.batch_sizes.numel()
    has_fused_kernel = (
        layer.state_count == 2
        and layer.batch_sizes is None
        and x.dtype is torch.float32
        and hidden.shape == last.shape
        and torch.backends.mkldnn.is_available()
        and not torch.is_autocast_enabled("cpu")
    )
    return bool(steps * hidden.shape[0] > _MOST_UNROLLED) and not has_fused_kernel


def recurrent_kernels() -> dict[str, Callable[..., Any]]:
    return {
        f"{name}.{form}": partial(
            _recurrence, getattr(getattr(torch.ops.aten, name), form), mode, form == "data"
        )
        for name, mode in _MODES.items()
        for form in ("input", "data")
    }
