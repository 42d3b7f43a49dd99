"""When the host reads the flags. Each read makes it wait for the device, so a step gets at most one."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxlint.runtime import notices, ranks
from fxlint.runtime.buffers import Snapshot
from fxlint.runtime.guarded_call import GuardedCall, Pass
from fxlint.runtime.readings import Reading, is_queued, keep, read
from fxlint.runtime.responses import News, Responder
from fxlint.runtime.verdict import Fault
from fxlint.torch_compat import training
from fxlint.torch_compat.dispatch import without_modes
from fxlint.torch_compat.dynamo import untraced
from fxlint.torch_compat.patches import Assigned

_MAX_CALLS_WAITING = 16
"""After this many, the backward pass that they wait for is given up on."""


class _Held(NamedTuple):
    """A fault that waits for the other ranks."""

    news: News
    call: weakref.ref[GuardedCall] | None
    """None once the backward pass has come."""

    @property
    def is_abandoned(self) -> bool:
        return self.call is not None and self.call() is None


class Backlog:
    """The calls of one guarded function whose flags are unread, and the faults not yet acted on."""

    def __init__(
        self, every: int, judge: Callable[[GuardedCall], Fault | None], responder: Responder
    ) -> None:
        self._every, self._judge, self.responder = every, judge, responder
        self.shards: list[ranks.Group] = []
        self.snapshot: Snapshot | None = None
        """What an error takes the buffers back to. It lasts until the next read is acted on."""
        self._unread: dict[GuardedCall, None] = {}
        self._held: list[_Held] = []
        self._forward_turns = self._backward_turns = 0
        self._expects_backward = False
        _backlogs.add(self)

    def before_call(self) -> None:
        if self._held and (lost := [each.news for each in self._held if each.is_abandoned]):
            self._held = [each for each in self._held if not each.is_abandoned]
            _act([self], lost, self)

    def after_forward(self, call: GuardedCall, *, has_backward: bool, is_evaluating: bool) -> None:
        self._unread[call] = None
        if self._every > 1:
            self._go_back_to(call)
        self._forward_turns += not has_backward
        if self._may_wait(call, is_evaluating) if has_backward else self._forward_turns % self._every:
            keep(call.forward.readings())
            if self._every == 1 and not ranks.is_distributed():
                _waiting.add(self)
        elif not has_backward:
            # Only a sharded model's forward pass is one that all ranks make together.
            _settle([self], self.shards, with_held=False)
        else:
            self._expects_backward = False
            if ranks.is_distributed():
                self._hold_faults(call)
            else:
                _settle([self], ())

    def _may_wait(self, call: GuardedCall, is_evaluating: bool) -> bool:
        """Whether a forward pass can be left to the read at the end of a backward pass."""
        most = _MAX_CALLS_WAITING if self._expects_backward and not is_evaluating else 1
        if self._every > 1:
            return len(self._unread) <= self._every * most
        # Reading the CPU's memory costs nothing, and gives the error sooner.
        return len(self._unread) < most and _must_wait_for(call.forward)

    def _hold_faults(self, call: GuardedCall) -> None:
        """If this rank raised now, the others would wait for its gradients for ever."""
        read(self.readings())
        for each in self.take_faults():
            notices.log.error("fxlint will report this when the backward pass ends: %s", each.error)
            self._held.append(_Held(each, weakref.ref(call)))
        self.snapshot = self.snapshot if self._held else None

    def after_exception(self, call: GuardedCall, fault: Fault, cause: Exception) -> None:
        self._go_back_to(call)
        _act([self], [self.responder.news(call, fault)], self, cause)

    def join_backward_pass(self, call: GuardedCall) -> None:
        """One of the call's hooks has run."""
        if self._is_settled_at_once(call):
            call.stop_following()
            call.forget_backward()
            call.release()
            return
        number = training.backward_pass_id()
        if (found := _backward_passes.get(number)) is None or (running := found()) is None:
            running = _BackwardPass(number)
        running.calls.setdefault(self, {})[call] = None

    def _is_settled_at_once(self, call: GuardedCall) -> bool:
        """A clean call of one graph on the CPU need not wait for the end of the pass, which costs time."""
        is_alone = not (self._unread or self._held or self.shards or call.ddp or call.snapshot)
        if call.hooks > 1 or self._every > 1 or not is_alone or _must_wait_for(call.backward):
            return False
        read(call.backward.readings())
        return call.looks_clean()

    def after_backward(self, calls: Iterable[GuardedCall]) -> list[ranks.Group] | None:
        """The ranks to read the flags with. None if they are not to be read now."""
        ddp, self._expects_backward = None, True
        for call in calls:
            call.stop_following()
            call.scaler, ddp = training.LossScaling.scaler_since(call.scaling), call.ddp
            self._unread[call] = None
            self._go_back_to(call)
        self._held = [each._replace(call=None) for each in self._held]
        # Under `no_sync` the weights stay as they are, and the ranks need not make as many passes.
        if ddp is None or ddp.require_backward_grad_sync:
            self._backward_turns += 1
            if self._backward_turns % self._every == 0:
                return ranks.groups_of_ddp(ddp) + self.shards
        for call in calls:
            call.keep_for_later()
        return None

    def _go_back_to(self, call: GuardedCall) -> None:
        """An error is to undo this call too."""
        if call.snapshot is not None and (self.snapshot is None or call.number < self.snapshot.step):
            self.snapshot = call.snapshot

    def readings(self) -> list[Reading]:
        return [reading for call in self._unread for reading in call.readings()]

    def doubts(self, device: torch.device) -> torch.Tensor:
        """On the device: a count that is 0 if this rank has no fault to tell of."""
        count = torch.full((1,), bool(self._held), dtype=torch.int32, device=device)
        for call in self._unread:
            flags = _unread(each.reading for each in call.forward.flags)
            results = _unread(each.reading for each in call.forward.results + call.backward.results)
            # A product with 0 is NaN unless it is of a finite number.
            if vectors := [each.to(device) for each in (*flags, *(each * 0 for each in results))]:
                count += torch.cat(vectors).any()
            count += bool(call.numbers)
        return count

    def take_held(self) -> list[News]:
        held, self._held = self._held, []
        return [each.news for each in held]

    def take_faults(self) -> list[News]:
        """Of the calls so far, once they are read. Later faults come of the first."""
        calls, self._unread = self._unread, {}
        _waiting.discard(self)
        for call in calls:
            fault = None if call.has_failed or call.looks_clean() else self._judge(call)
            if fault is not None:
                call.has_failed, news = True, self.responder.news(call, fault)
                self._go_back_to(call)
                call.forget_backward()
                return [news]
            call.forget_backward()
        return []


def _must_wait_for(part: Pass) -> bool:
    return any(map(is_queued, _unread(part.readings())))


def _unread(readings: Iterable[Reading]) -> list[torch.Tensor]:
    return [each.numbers for each in readings if each.numbers is not None]


def _settle(
    backlogs: Sequence[Backlog],
    groups: Sequence[ranks.Group],
    *,
    with_held: bool = True,
    earlier: Sequence[Backlog] = (),
) -> None:
    """Read all flags, and with them whether another rank may have a fault. Then act on the first.

    A fault in `earlier` comes before the others, which may have been fed its NaN.
    """
    everyone = [*earlier, *backlogs]
    readings = [reading for each in everyone for reading in each.readings()]
    if groups:
        doubts = torch.stack([each.doubts(groups[0].device) for each in backlogs]).sum(0)
        readings.append(Reading(ranks.total(doubts, groups)))
    read(readings)
    found = {each: (each.take_held() if with_held else []) + each.take_faults() for each in everyone}
    teller = next((each for each in everyone if found[each]), everyone[0])
    news = found[teller] if teller in earlier else [item for each in backlogs for item in found[each]]
    _act(everyone, ranks.shared(news, groups) if groups and readings[-1].values[0] else news, teller)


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
    """The guarded calls in one backward pass. All ranks hear of all their faults at once."""

    def __init__(self, number: int | None) -> None:
        self.calls: dict[Backlog, dict[GuardedCall, None]] = {}
        _backward_passes[number] = weakref.ref(self, lambda _: _backward_passes.pop(number, None))
        training.after_backward(self._end)  # The engine holds it until then.

    @untraced
    def _end(self) -> None:
        due: list[Backlog] = []
        groups: dict[ranks.Group, None] = {}
        try:
            with without_modes():
                for backlog, calls in self.calls.items():
                    if (found := backlog.after_backward(calls)) is not None:
                        due.append(backlog)
                        groups.update(dict.fromkeys(found))
                if due:
                    _settle(due, list(groups), earlier=_waiting.besides(due))
        finally:
            for calls in self.calls.values():
                for call in calls:
                    call.release()


class _Waiting:
    """The backlogs with an unread forward pass.

    Its output may be detached, as a generator's is, and train other weights. So no optimizer steps past one.
    """

    def __init__(self) -> None:
        self._backlogs: dict[Backlog, None] = {}
        self._hook: Any = None
        self._is_in_hook = False

    def add(self, backlog: Backlog) -> None:
        self._backlogs[backlog] = None
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_update)

    def discard(self, backlog: Backlog) -> None:
        self._backlogs.pop(backlog, None)
        # A hook would break the graph of a compiled optimizer, and none can be removed while it runs.
        if self._hook and not (self._backlogs or self._is_in_hook):
            self._hook.remove()
            self._hook = None

    def besides(self, others: Sequence[Backlog]) -> list[Backlog]:
        return [each for each in self._backlogs if each not in others]

    @untraced
    def _before_update(self, *_: Any) -> None:
        if self._backlogs:
            with Assigned(self, "_is_in_hook", True), without_modes():
                _settle(list(self._backlogs), ())


_waiting = _Waiting()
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
