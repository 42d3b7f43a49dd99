"""Follows a `GradScaler`'s factor from the loss to the gradients, until it is taken out again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fxlint.capture.live.observed import Observed, StillScaled
from fxlint.capture.live.weights import Weight, Weights
from fxlint.source.frames import module_of, within_torch
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import OpInfo, tensors_among

_LIMITS = ("max_norm", "clip_value")
_SCALED_LIMIT = 1e-2
"""A limit of this share of the factor, or more, is taken to have been multiplied by it."""


class Scaling:
    def __init__(self, observed: Observed, weights: Weights) -> None:
        self._observed, self._weights = observed, weights
        self.factor: float | None = None
        """That of the loss for the next backward pass, or of the one that is running."""
        self._scaled: dict[Weight, float] = {}

    def on_scaler_op(self, info: OpInfo, args: Sequence[Any]) -> None:
        if info.name == "mul" and isinstance(args[1], torch.Tensor) and args[0].requires_grad:
            self.factor = float(args[1])
        elif "unscale" in info.name:
            self._forget(tensors_among(args[0]))

    def after_backward(self, leaves: Iterable[torch.Tensor]) -> None:
        for weight in map(self._weights.add, leaves):
            if self.factor is not None and self.factor > 1:
                self._scaled[weight] = self.factor
            else:
                self._scaled.pop(weight, None)
        self.factor = None

    def on_write(
        self, info: OpInfo, args: Sequence[Any], written: Sequence[torch.Tensor], site: Callable[[], Site]
    ) -> None:
        weights = (self._weights.with_gradient_at(each) for each in written) if self._scaled else ()
        if (scale := next((self._scaled[each] for each in weights if each in self._scaled), None)) is None:
            return
        limit = _limit_of_clipping(info, args)
        if limit is None:  # The program may take the factor out by itself.
            self._forget(written)
        elif limit < scale * _SCALED_LIMIT:
            self._note(StillScaled(site(), scale, is_clipping=True))

    def before_step(
        self, optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor], site: Site
    ) -> None:
        weights = map(self._weights.add, parameters) if self._scaled else ()
        scale = next((self._scaled[each] for each in weights if each in self._scaled), None)
        # A scaler hands its factor to an optimizer that takes it out itself, as the fused ones do.
        if scale is not None and not getattr(optimizer, "_step_supports_amp_scaling", False):
            self._note(StillScaled(site, scale, is_clipping=False))

    def _note(self, misuse: StillScaled) -> None:
        self._observed.still_scaled.setdefault(misuse.site.frames, misuse)

    def _forget(self, gradients: Iterable[torch.Tensor]) -> None:
        for weight in filter(None, map(self._weights.with_gradient_at, gradients)):
            self._scaled.pop(weight, None)


def _limit_of_clipping(info: OpInfo, args: Sequence[Any]) -> float | None:
    for frame in within_torch(sys._getframe(1)):
        if module_of(frame).endswith("clip_grad") and (
            name := next((n for n in _LIMITS if n in frame.f_locals), None)
        ):
            return float(frame.f_locals[name])
    bounds = [abs(each) for each in args[1:] if isinstance(each, int | float)]
    return max(bounds) if info.name.startswith("clamp") and bounds else None
