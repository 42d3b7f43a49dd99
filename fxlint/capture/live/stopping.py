"""A session that ends the program after some iterations, or when something has really gone wrong."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch

from fxlint.capture.core.python_calls import SET_DATA
from fxlint.capture.core.recorder import HasModel
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.eager.construction import Allocations
from fxlint.capture.live.session import Session
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.sandbox.effects import audit_libraries
from fxlint.spelling import number
from fxlint.torch_compat.dispatch import describe, is_plain_op, written_by

_MOST_PASSES_IN_AN_ITERATION = 64


class StoppingSession(Session):
    def __init__(
        self,
        has_model: HasModel,
        outermost: FrameType,
        stop: Callable[[str], NoReturn],
        steps: int,
        seconds: float | None,
    ) -> None:
        """`stop` is told why, unless for the number of steps. `seconds` count from the first gradient."""
        super().__init__(has_model, outermost)
        self.would_update = False
        """Whether it stopped at a write to a weight that no backward pass had come before."""
        self.is_training = False
        self.stop_reason: str | None = None
        """Set it to have the program stopped at its next op."""
        self._stop, self._steps, self._seconds, self._started = stop, steps, seconds, 0.0
        self._allocations = Allocations(SiteFinder({}, outermost))
        self.unwritten = self._allocations.unwritten

    @contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching(), self.last_batches.brought_forward():
            yield

    def before_iteration(self) -> None:
        audit_libraries()
        self._stop_if_done(slack=1)

    def after_gradient(self) -> None:
        if not self.is_training:
            audit_libraries()
            self.is_training, self._started = True, time.monotonic()
        # A program need not ever come back to where its loop seemed to start.
        self._stop_if_done(slack=2)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        super().before_step(optimizer)
        self._stop_on_fault()

    def on_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.stop_reason is not None:
            self._stop(self.stop_reason)
        if not (self.monitor.passes or self._is_in_module) and is_plain_op(func) and describe(func).writes:
            self._before_writing(written_by(describe(func), args, kwargs))
        return super().on_op(func, types, args, kwargs)

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_set = getattr(func, "__name__", "") == "__set__" and func == SET_DATA
        if is_set and not (self.monitor.passes or self._is_in_module):
            self._before_writing(args[:1])
        return super().on_call(func, args, kwargs)

    def idle_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Fresh memory is marked only where a model is built. Data may be left unfilled for good reason.
        if self.is_training or not is_plain_op(func):
            return func(*args, **kwargs)
        if (
            "empty" in describe(func).name
            and caller_of(sys._getframe(), looks_far=True) is not Caller.BUILDER
        ):
            return func(*args, **kwargs)
        return self._allocations.__torch_dispatch__(func, types, args, kwargs)

    def _stop_if_done(self, slack: int) -> None:
        self._stop_on_fault()
        monitor = self.monitor
        is_endless = monitor.passes >= slack * (monitor.iterations + 1) * _MOST_PASSES_IN_AN_ITERATION
        if monitor.iterations >= slack * self._steps or is_endless:
            self._stop("")
        if self._seconds and time.monotonic() - self._started > slack * self._seconds:
            self._stop(f"the limit of {number(self._seconds)} s")

    def _stop_on_fault(self) -> None:
        if self.monitor.observed.fault:
            self._stop("the fault")

    def _before_writing(self, tensors: list[torch.Tensor]) -> None:
        """An update need not follow `backward`: it may use `create_graph`, or no gradient at all."""
        if self._step is None or self._is_elsewhere() or not any(map(self._step.is_weight, tensors)):
            return
        if self.is_training or caller_of(sys._getframe(), looks_far=False) is Caller.OPTIMIZER:
            self.would_update = True
            self._stop("")
