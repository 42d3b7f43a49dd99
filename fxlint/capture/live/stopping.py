"""A session that ends the program after one backward pass, before any weight is updated."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from fxlint.capture.core.python_calls import SET_DATA
from fxlint.capture.core.recorder import HasModel
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.eager.construction import Allocations
from fxlint.capture.live.session import Session
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.torch_compat.dispatch import describe, is_plain_op, written_by


class StoppingSession(Session):
    def __init__(self, has_model: HasModel, outermost: FrameType, stop: Callable[[], NoReturn]) -> None:
        super().__init__(has_model, outermost)
        self.would_update = False
        """Whether it stopped at a write to a weight, and not after a backward pass."""
        self._stop, self._has_gradient = stop, False
        self._allocations = Allocations(SiteFinder({}, outermost))
        self.unwritten = self._allocations.unwritten

    def after_gradient(self, is_final: bool) -> None:
        self._has_gradient = True
        if is_final:
            self._stop()

    def on_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_plain_op(func) and describe(func).writes and not self._is_in_module:
            self._before_writing(written_by(describe(func), args, kwargs))
        return super().on_op(func, types, args, kwargs)

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(func, "__name__", "") == "__set__" and func == SET_DATA and not self._is_in_module:
            self._before_writing(args[:1])
        return super().on_call(func, args, kwargs)

    def idle_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Fresh memory is marked only where a model is built. Data may be left unfilled for good reason.
        if not is_plain_op(func) or (
            "empty" in describe(func).name
            and caller_of(sys._getframe(), looks_far=True) is not Caller.BUILDER
        ):
            return func(*args, **kwargs)
        return self._allocations.__torch_dispatch__(func, types, args, kwargs)

    def _before_writing(self, tensors: list[torch.Tensor]) -> None:
        """An update need not follow `backward`: it may use `create_graph`, or no gradient at all."""
        if self._step is None or self._is_elsewhere() or not any(map(self._step.is_weight, tensors)):
            return
        if self._has_gradient or caller_of(sys._getframe(), looks_far=False) is Caller.OPTIMIZER:
            self.would_update = True
            self._stop()
