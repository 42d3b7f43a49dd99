"""The optimizers and schedules of a live program: which have stepped, and with what learning rate."""

from __future__ import annotations

import ast
import cmath
import numbers
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.live.memory import WeakTable
from fxlint.capture.live.observed import BadRate, Observed
from fxlint.finding import Location, Unchecked
from fxlint.source.frames import location_of
from fxlint.source.sites import Site, is_internal
from fxlint.source.syntax import is_dependency, tree_of
from fxlint.torch_compat.dispatch import plain_torch
from fxlint.torch_compat.patches import replaced


class Optimizers:
    def __init__(self, observed: Observed, sites: SiteFinder) -> None:
        self._observed, self._sites = observed, sites
        self._idle: list[tuple[weakref.ref[Optimizer], Site]] = []
        """Those that have not stepped yet, with where each was made."""
        self._last_rates, self._schedules = WeakTable(), WeakTable()

    @contextmanager
    def watching(
        self, is_ours: Callable[[], bool], before_step: Callable[[Optimizer], None]
    ) -> Iterator[None]:
        initialise, schedule = Optimizer.__init__, lr_scheduler.LRScheduler.step

        @wraps(initialise)
        def noting_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            if is_ours():
                self._idle.append((weakref.ref(optimizer), self._sites.here()))

        @wraps(schedule)
        def noting_schedule(scheduler: lr_scheduler.LRScheduler, *args: Any, **kwargs: Any) -> None:
            schedule(scheduler, *args, **kwargs)
            if is_ours() and any(map(_is_bad, _rates(scheduler.optimizer))):
                site = _line_of_schedule(scheduler) or self._sites.here()
                self._schedules.set(scheduler.optimizer.param_groups[0]["params"][0], site)

        def on_step(optimizer: Optimizer, *_: Any) -> None:
            if is_ours():
                before_step(optimizer)

        with (
            replaced(
                (Optimizer, "__init__", noting_optimizer), (lr_scheduler.LRScheduler, "step", noting_schedule)
            ),
            register_optimizer_step_pre_hook(on_step),
        ):
            yield

    def before_step(self, optimizer: Optimizer) -> BadRate | None:
        # An optimizer that wraps another, or a spare one for the same weights, is not waited for.
        mine = set(map(id, parameters_of(optimizer)))
        self._idle = [
            (reference, site)
            for reference, site in self._idle
            if (other := reference()) is not None and not mine.issuperset(map(id, parameters_of(other)))
        ]
        rates, earlier = _rates(optimizer), self._last_rates.get(optimizer)
        self._last_rates.set(optimizer, rates)
        if (bad := next(filter(_is_bad, rates), None)) is not None:
            site = self._schedules.get(next(iter(parameters_of(optimizer)), None))
            return BadRate(site or _line_that_sets_rate(self._sites.here()), bad)
        if earlier:
            self._observed.is_warming_up = any(
                now.real > was.real for now, was in zip(rates, earlier, strict=False)
            )
        return None

    def gaps(self) -> Iterator[Unchecked]:
        for reference, site in self._idle:
            if (optimizer := reference()) is not None:
                own = next((each for each in site.stack if not is_dependency(each.file)), site.location)
                yield Unchecked.at(
                    own, "branch", f"the update by this {type(optimizer).__name__}, which never stepped"
                )


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _rates(optimizer: Optimizer) -> list[complex]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    with plain_torch():
        return [complex(each) for each in rates if isinstance(each, numbers.Number | torch.Tensor)]  # type: ignore[arg-type]


def _is_bad(rate: complex) -> bool:
    return bool(rate.imag) or rate.real < 0 or not cmath.isfinite(rate)


def _line_of_schedule(scheduler: Any) -> Site | None:
    """Run a `LambdaLR`'s function again, to find the line at which a bad number is first returned."""
    found: list[Location] = []

    def on_event(frame: FrameType, event: str, value: Any) -> Any:
        is_bad = event == "return" and isinstance(value, int | float | complex) and _is_bad(complex(value))
        if is_bad and not is_internal(frame.f_code.co_filename):
            found.append(
                Location(frame.f_code.co_filename, frame.f_lineno, function=location_of(frame).function)
            )
        return on_event

    outer = sys.gettrace()
    sys.settrace(on_event)
    try:
        for function in getattr(scheduler, "lr_lambdas", ()):
            with suppress(Exception):  # The line of `step` will do then.
                function(scheduler.last_epoch)
    finally:
        sys.settrace(outer)
    return Site((found[0],)) if found else None


def _line_that_sets_rate(step: Site) -> Site:
    """The assignment to `group["lr"]` in the calling files, if they have only one."""
    files = dict.fromkeys(each.file for each in step.stack if not is_dependency(each.file))
    lines = [
        Location(file, node.lineno)
        for file in files
        for node in ast.walk(tree_of(file))
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.slice, "value", None) == "lr"
    ]
    return Site((lines[0],)) if len(lines) == 1 else step
