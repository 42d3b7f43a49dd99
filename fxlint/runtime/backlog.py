"""When the host reads the flags. Each read makes it wait for the device, so a step gets at most one."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import torch

from fxlint.runtime import notices, ranks
from fxlint.runtime.buffers import Snapshot
from fxlint.runtime.guarded_call import GuardedCall, Pass
from fxlint.runtime.readings import Reading, is_queued, keep, read
from fxlint.runtime.responses import News, Responder
from fxlint.runtime.verdict import Fault
from fxlint.torch_compat import training
from fxlint.torch_compat.dispatch import without_modes
from fxlint.torch_compat.dynamo import untraced

_MAX_CALLS_IN_A_STEP = 16
"""After this many, the backward pass that they wait for is given up on."""


class Backlog:
    """The calls of one guarded function whose flags are unread, and the faults not yet acted on."""

    def __init__(
        self, every: int, judge: Callable[[GuardedCall], Fault | None], responder: Responder
    ) -> None:
        self._every, self._judge, self.responder = every, judge, responder
        self.shards: list[ranks.Group] = []
        self.snapshot: Snapshot | None = None
        """The buffers from before the earliest of these calls."""
        self._unread: dict[GuardedCall, None] = {}
        self._held: list[tuple[News, weakref.ref[GuardedCall] | None]] = []
        """Faults that wait for the other ranks, each with its step until the backward pass has come."""
        self._forward_turns = self._backward_turns = 0
        self._expects_backward = False
        _backlogs.add(self)

    def before_call(self) -> None:
        if self._held and (lost := [each for each in self._held if each[1] and each[1]() is None]):
            self._held = [each for each in self._held if each not in lost]
            _act([self], [news for news, _ in lost], self)

    def after_forward(self, step: GuardedCall, *, has_backward: bool, is_evaluating: bool) -> None:
        self._add(step)
        if not has_backward:
            self._forward_turns += 1
            if self._forward_turns % self._every == 0:
                # Only a sharded model's forward pass is one that all ranks make together.
                return _settle([self], self.shards, with_held=False)
        elif not self._may_wait(step, is_evaluating):
            self._expects_backward = False
            if not ranks.is_distributed():
                return _settle([self], ())
            read(self.readings())
            # The other ranks would wait for this one's gradients for ever.
            for each in self.take_faults():
                notices.log.error("fxlint will report this when the backward pass ends: %s", each.error)
                self._held.append((each, weakref.ref(step)))
            self.snapshot = self.snapshot if self._held else None
            return None
        return keep(step.forward.readings())

    def _may_wait(self, step: GuardedCall, is_evaluating: bool) -> bool:
        """Whether a forward pass can be left to the read at the end of a backward pass."""
        most = _MAX_CALLS_IN_A_STEP if self._expects_backward and not is_evaluating else 1
        if self._every > 1:
            return len(self._unread) <= self._every * most
        # Reading the CPU's memory costs nothing, and gives the error sooner.
        return len(self._unread) < most and _must_wait_for(step.forward)

    def after_exception(self, step: GuardedCall, fault: Fault, cause: Exception) -> None:
        self._add(step)
        del self._unread[step]
        _act([self], [self.responder.news(step, fault)], self, cause)

    def join_backward_pass(self, step: GuardedCall) -> None:
        """One of the call's hooks has run."""
        if self._is_settled_at_once(step):
            step.stop_following()
            step.forget_backward()
            step.release()
            return
        number = training.backward_pass_id()
        if (found := _backward_passes.get(number)) is None or (running := found()) is None:
            running = _BackwardPass(number)
        running.steps.setdefault(self, {})[step] = None

    def after_backward(self, steps: Iterable[GuardedCall]) -> list[ranks.Group] | None:
        """The ranks to read the flags with. None if they are not to be read now."""
        ddp, self._expects_backward = None, True
        for step in steps:
            step.stop_following()
            step.scaler, ddp = training.LossScaling.scaler_since(step.scaling), step.ddp
            self._add(step)
        self._held = self._held and [(news, None) for news, _ in self._held]
        # Under `no_sync` the weights stay as they are, and the ranks need not make as many passes.
        if ddp is None or ddp.require_backward_grad_sync:
            self._backward_turns += 1
            if self._backward_turns % self._every == 0:
                return ranks.groups_of_ddp(ddp) + self.shards
        for step in steps:
            step.keep_for_later()
        return None

    def _is_settled_at_once(self, step: GuardedCall) -> bool:
        """A clean call of one graph on the CPU need not wait for the end of the pass, which costs time."""
        is_alone = not (self._unread or self._held or self.shards or step.ddp or step.snapshot)
        if step.hooks > 1 or self._every > 1 or not is_alone or _must_wait_for(step.backward):
            return False
        read(step.backward.readings())
        return step.looks_clean()

    def _add(self, step: GuardedCall) -> None:
        self._unread[step] = None
        if step.snapshot is not None and (self.snapshot is None or step.number < self.snapshot.step):
            self.snapshot = step.snapshot

    def readings(self) -> list[Reading]:
        return [reading for step in self._unread for reading in step.readings()]

    def doubts(self, device: torch.device) -> torch.Tensor:
        """On the device: a count that is 0 if this rank has no fault to tell of."""
        count = torch.full((1,), bool(self._held), dtype=torch.int32, device=device)
        for step in self._unread:
            flags = _unread(each.reading for each in step.forward.flags)
            results = _unread(each.reading for each in step.forward.results + step.backward.results)
            # A product with 0 is NaN unless it is of a finite number.
            if vectors := [each.to(device) for each in (*flags, *(each * 0 for each in results))]:
                count += torch.cat(vectors).any()
            count += bool(step.numbers)
        return count

    def take_held(self) -> list[News]:
        held, self._held = self._held, []
        return [news for news, _ in held]

    def take_faults(self) -> list[News]:
        """Of the steps so far, once they are read. Later faults come of the first."""
        steps, self._unread = self._unread, {}
        for step in steps:
            fault = None if step.has_failed or step.looks_clean() else self._judge(step)
            news = None if fault is None else self.responder.news(step, fault)
            step.forget_backward()
            if news is not None:
                step.has_failed = True
                return [news]
        return []


def _must_wait_for(part: Pass) -> bool:
    return any(map(is_queued, _unread(part.readings())))


def _unread(readings: Iterable[Reading]) -> list[torch.Tensor]:
    return [each.numbers for each in readings if each.numbers is not None]


def _settle(backlogs: Sequence[Backlog], groups: Sequence[ranks.Group], *, with_held: bool = True) -> None:
    """Read all flags, and with them whether another rank may have a fault. Then act on the first."""
    readings = [reading for each in backlogs for reading in each.readings()]
    if groups:
        doubts = sum(each.doubts(groups[0].device) for each in backlogs)
        assert isinstance(doubts, torch.Tensor)
        readings.append(Reading(ranks.total(doubts, groups)))
    read(readings)
    news: list[News] = []
    teller = backlogs[0]
    for backlog in reversed(backlogs):
        if found := (backlog.take_held() if with_held else []) + backlog.take_faults():
            news, teller = found + news, backlog
    _act(backlogs, ranks.shared(news, groups) if groups and readings[-1].values[0] else news, teller)


def _act(
    backlogs: Sequence[Backlog], news: Sequence[News], teller: Backlog, cause: Exception | None = None
) -> None:
    """A step that raises leaves the buffers as it found them."""
    try:
        if news:
            teller.responder.act(news, cause)
    except BaseException:
        for snapshot in filter(None, (each.snapshot for each in backlogs)):
            snapshot.restore()
        raise
    finally:
        for backlog in backlogs:
            backlog.snapshot = None


class _BackwardPass:
    """The guarded steps in one backward pass. All ranks hear of all their faults at once."""

    def __init__(self, number: int | None) -> None:
        self.steps: dict[Backlog, dict[GuardedCall, None]] = {}
        _backward_passes[number] = weakref.ref(self, lambda _: _backward_passes.pop(number, None))
        training.after_backward(self._end)  # The engine holds it until then.

    @untraced
    def _end(self) -> None:
        due: list[Backlog] = []
        groups: dict[ranks.Group, None] = {}
        try:
            with without_modes():
                for backlog, steps in self.steps.items():
                    if (found := backlog.after_backward(steps)) is not None:
                        due.append(backlog)
                        groups.update(dict.fromkeys(found))
                if due:
                    _settle(due, list(groups))
        finally:
            for steps in self.steps.values():
                for step in steps:
                    step.release()


_backward_passes: dict[int | None, weakref.ref[_BackwardPass]] = {}
_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()


@atexit.register
def _log_unread_faults() -> None:
    """A program that tests its loss may stop before the backward pass that would have raised."""
    for backlog in list(_backlogs):
        with suppress(RuntimeError):  # The device is beyond reading.
            read(backlog.readings())
            for each in backlog.take_faults():
                notices.log.error("the program has ended before fxlint could raise this: %s", each.error)
