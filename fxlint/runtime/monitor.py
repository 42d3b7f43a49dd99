"""The guard of one compiled function: it follows each step, reads the flags, and acts on a fault."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxlint.capture.core.assumption import telling
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.dynamo.graphs import Origin
from fxlint.capture.dynamo.sites import as_written
from fxlint.config import Options
from fxlint.errors import NumericalError
from fxlint.finding import Unchecked
from fxlint.runtime import batches, check_flags, notices, ranks
from fxlint.runtime.declared import DeclaredInputs
from fxlint.runtime.guarded_call import CheckFlags, GuardedCall, Sources
from fxlint.runtime.knowledge import Knowledge
from fxlint.runtime.plan import Kind, Place, Watch, declared_in_code, declared_input
from fxlint.runtime.readings import Reading, Survey, read
from fxlint.runtime.responses import News, Responder
from fxlint.runtime.rewrite import Check
from fxlint.runtime.settings import GuardOptions
from fxlint.runtime.verdict import Judge
from fxlint.sandbox.structure import modules_of, owned_tensors, tensors_in
from fxlint.source.frames import entries_of, file_of
from fxlint.source.sites import Site
from fxlint.torch_compat import training
from fxlint.torch_compat.dispatch import without_modes
from fxlint.torch_compat.dynamo import is_tracing, passed_over, untraced
from fxlint.torch_compat.patches import PerThread
from fxlint.torch_compat.training import LossScaling

Function = Callable[..., Any]

_NOWHERE = Site()


class Running(NamedTuple):
    monitor: Monitor
    step: GuardedCall
    sites: SiteFinder


_current: PerThread[Running | None] = PerThread(None)


def running() -> Running | None:
    """The guarded call that this thread is in."""
    return _current.value


class Monitor:
    """The guard's state for one compiled function, across its calls."""

    def __init__(self, function: Function | None, options: Options, guard: GuardOptions) -> None:
        self._function, self._guard = function, guard
        self._declared = DeclaredInputs(function)
        self.knowledge = Knowledge(options, guard.checks == "unproven", self._declared)
        self._modules: dict[str, nn.Module] = {}
        self._paths: dict[int, str] = {}
        self._shards: list[ranks.Group] = []
        self._graphs: dict[int, set[Place]] = {}
        self._calls = 0
        self._turns = {"forward": 0, "backward": 0}
        self._unread: dict[GuardedCall, None] = {}
        self._held: list[tuple[News, weakref.ref[GuardedCall] | None]] = []
        """Faults that wait for the other ranks, each with its step until the backward pass has come."""
        self.responder = Responder(guard, function if isinstance(function, nn.Module) else None)
        LossScaling.notice()

    def around(self, compiled: Function) -> Function:
        start, finish = untraced(self._start), untraced(self._finish)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            outer = _current.value
            step, listening = start(args, kwargs, sys._getframe())
            try:
                result = compiled(*args, **kwargs)
            except BaseException as error:
                finish(step, listening, outer, None, error)
                raise
            finish(step, listening, outer, result, None)
            return result

        return passed_over(guarded)

    def _start(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], frame: Any
    ) -> tuple[GuardedCall, ExitStack]:
        if training.backward_pass_id() is None:  # Otherwise checkpointing is repeating a call.
            LossScaling.scaler = None
            self._act_on_abandoned()
            self._calls += 1
        if self._calls <= 1 or not self._modules:
            self._look_at_modules()
        inputs = self._declared.tensors(args, kwargs)
        step = GuardedCall(self._calls, inputs, self._join_backward_pass)
        root = self._modules.get("")
        step.ddp = root if isinstance(root, DistributedDataParallel) else training.running_ddp()
        with without_modes():
            for name, low, high in self._declared.ranges(inputs):
                watch = declared_input(name, low, high, self.knowledge.first_use.get(name, Site()))
                _check_range(step, inputs[name], low, high, watch, Site())
            if self._guard.save_to is not None:
                step.batch = batches.kept(args, kwargs)
            if self._guard.every > 1:
                step.sources = self._survey_sources(step)
        if torch.is_grad_enabled():
            step.follow_gradients(inputs | self._parameters_outside_graphs())
        _current.value = now = Running(self, step, SiteFinder(self._paths, frame))
        listening = ExitStack()
        listening.enter_context(telling(lambda *declared: _check_assumption(now, *declared)))
        return step, listening

    def note_graph(self, now: Running, places: set[Place]) -> Site:
        """A graph with these checks has run. Returns where it was called from."""
        now.step.has_graphs = True
        if self._shards and self._calls == 1:
            self.knowledge.names |= {id(each): name for name, each in owned_tensors(self._function).items()}
        if not places:
            return _NOWHERE
        if id(places) not in self._graphs:
            self._graphs[id(places)] = places
            self.knowledge.placed |= places
        return now.sites.here()

    def _look_at_modules(self) -> None:
        self._modules = modules_of(self._function)
        self._paths = {id(module): path for path, module in self._modules.items()}
        if ranks.is_distributed():
            self._shards = ranks.groups_of_shards(owned_tensors(self._function).values())

    def _parameters_outside_graphs(self) -> dict[str, torch.Tensor]:
        found = {}
        for name in self.knowledge.outside_graphs:
            path, _, attribute = name.rpartition(".")
            if isinstance(parameter := getattr(self._modules.get(path), attribute, None), nn.Parameter):
                found[name] = parameter
        return dict(found)

    def _finish(
        self,
        step: GuardedCall,
        listening: ExitStack,
        outer: Running | None,
        result: Any,
        error: BaseException | None,
    ) -> None:
        listening.close()
        _current.value = outer
        with without_modes():
            if error is None:
                self._after_forward(step, result)
            elif isinstance(error, Exception) and not isinstance(
                error, NumericalError | MemoryError | torch.OutOfMemoryError
            ):
                self._after_exception(step, error)

    def _after_forward(self, step: GuardedCall, result: Any) -> None:
        given = {id(each) for each in step.inputs().values()}
        outputs = {name: each for name, each in tensors_in(result) if id(each) not in given}
        step.forward.results.append(Survey(outputs))
        has_backward = step.follow_outputs(outputs)
        if outputs and not step.has_graphs:
            notices.log_gaps(
                "unguarded", [Unchecked("op", "a call that dynamo ran without compiling any of it")]
            )
            step.follow_gradients(owned_tensors(self._function) if has_backward else {})
        elif has_backward and step.number == 1:  # Only now has the analysis said which they are.
            step.follow_gradients(self._parameters_outside_graphs())
        self._unread[step] = None
        every = self._guard.every
        if not has_backward:
            step.stop_following()
            if self._is_due("forward"):
                # Only a sharded model's forward pass is one that all ranks make together.
                self.responder.act(ranks.shared(self._faults(), self._shards))
        elif every == 1 or len(self._unread) > every:
            news = self._faults()
            if not ranks.is_distributed():
                return self.responder.act(news)
            # The other ranks would wait for this one's gradients for ever.
            for each in news:
                notices.log.error("fxlint will report this when the backward pass ends: %s", each.error)
                self._held.append((each, weakref.ref(step)))
        return None

    def _after_exception(self, step: GuardedCall, error: Exception) -> None:
        """The call may have raised because of a fault, in code between the graphs."""
        lines = [(file_of(each.tb_frame), each.tb_lineno) for each in entries_of(error.__traceback__)]
        try:
            read(step.forward.readings())
            fault = self._judge(step).fault(lines)
        except RuntimeError:  # The device is beyond reading, and the call's own error says why.
            return
        if fault is not None:
            self.responder.act([self.responder.news(step, fault)], cause=error)

    def _act_on_abandoned(self) -> None:
        abandoned = [each for each in self._held if each[1] is not None and each[1]() is None]
        if abandoned:
            self._held = [each for each in self._held if each not in abandoned]
            self.responder.act([news for news, _ in abandoned])

    def _join_backward_pass(self, step: GuardedCall) -> None:
        _BackwardPass.current().steps.setdefault(self, {})[step] = None

    def after_backward(self, steps: Iterable[GuardedCall]) -> tuple[list[News], list[ranks.Group]]:
        """The faults to act on now, and the ranks to share them with."""
        ddp = None
        for step in steps:
            step.stop_following()
            step.backward.scaler, ddp = LossScaling.scaler, step.ddp
            self._unread[step] = None
        self._held = [(news, None) for news, _ in self._held]
        is_in_step = ddp is None or ddp.require_backward_grad_sync
        if is_in_step and not self._is_due("backward"):
            return [], []
        if is_in_step or self._guard.every == 1:
            self._held += [(news, None) for news in self._faults()]
        if not is_in_step:  # Under `no_sync`, the ranks need not make the same number of passes.
            return [], []
        held, self._held = self._held, []
        return [news for news, _ in held], [*ranks.groups_of_ddp(ddp), *self._shards]

    def _is_due(self, phase: str) -> bool:
        self._turns[phase] += 1
        return self._turns[phase] % self._guard.every == 0

    def _faults(self) -> list[News]:
        """Read the steps so far. Later faults come of the first."""
        steps, self._unread = list(self._unread), {}
        read(
            reading for step in steps for part in (step.forward, step.backward) for reading in part.readings()
        )
        for step in steps:
            fault = None if step.has_failed else self._judge(step).fault()
            step.forget_backward()
            if fault is not None:
                step.has_failed = True
                return [self.responder.news(step, fault)]
        return []

    def _judge(self, step: GuardedCall) -> Judge:
        def sources() -> Sources:
            found = step.sources or self._survey_sources(step)
            read(found.readings())
            return found

        return Judge(step, self.knowledge, sources, partial(self._name_of, step))

    def _survey_sources(self, step: GuardedCall) -> Sources:
        owned = owned_tensors(self._function)
        parameters = {name: each for name, each in owned.items() if isinstance(each, nn.Parameter)}
        buffers = {name: each for name, each in owned.items() if name not in parameters}
        return Sources(Survey(step.inputs()), Survey(parameters, signed=False), Survey(buffers))

    def _name_of(self, step: GuardedCall, key: object) -> str | None:
        if isinstance(key, str):
            return key
        known = owned_tensors(self._function) | step.inputs()
        names = {id(each): name for name, each in known.items()}
        return (self.knowledge.names | names).get(key)


class _BackwardPass:
    """The guarded steps in one backward pass. All ranks hear of all their faults at once."""

    _running: ClassVar[weakref.WeakValueDictionary[int | None, _BackwardPass]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.steps: dict[Monitor, dict[GuardedCall, None]] = {}

    @classmethod
    def current(cls) -> _BackwardPass:
        number = training.backward_pass_id()
        if (found := cls._running.get(number)) is None:
            found = cls._running[number] = cls()
            training.after_backward(found._end)  # The engine holds it until then.
        return found

    @untraced
    def _end(self) -> None:
        with without_modes():
            told = {monitor: monitor.after_backward(steps) for monitor, steps in self.steps.items()}
            news = [each for found, _ in told.values() for each in found]
            groups = dict.fromkeys(group for _, found in told.values() for group in found)
            teller = next((monitor for monitor, (found, _) in told.items() if found), next(iter(told)))
            for step in (step for steps in self.steps.values() for step in steps):
                step.release()
            teller.responder.act(ranks.shared(news, groups))


def _check_assumption(now: Running, tensor: torch.Tensor, low: float | None, high: float | None) -> None:
    """A call of `fxlint.assume` between the graphs."""
    if not is_tracing():
        site = as_written(now.sites.here())
        with without_modes():
            _check_range(now.step, tensor, low, high, declared_in_code(low, high, site), site)


def _check_range(
    step: GuardedCall, tensor: torch.Tensor, low: Any, high: Any, watch: Watch, site: Site
) -> None:
    check = Check(Origin(site, "assume", None), Kind.RANGE, watch)
    step.forward.flags.append(
        CheckFlags([check], Reading(check_flags.outside(tensor, low, high).reshape(1)), Site())
    )
