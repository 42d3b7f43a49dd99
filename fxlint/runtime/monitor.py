"""The guard of one compiled function: it follows each call, and leaves its flags in a backlog."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fxlint.capture.core import assumption
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.dynamo.graphs import Origin
from fxlint.capture.dynamo.sites import as_written
from fxlint.config import Options
from fxlint.errors import NumericalError
from fxlint.finding import Unchecked
from fxlint.runtime import batches, check_flags, notices, ranks
from fxlint.runtime.backlog import Backlog
from fxlint.runtime.buffers import Snapshot, WrittenBuffers
from fxlint.runtime.declared import DeclaredInputs
from fxlint.runtime.guarded_call import CheckFlags, GuardedCall, Sources
from fxlint.runtime.knowledge import Knowledge
from fxlint.runtime.plan import Kind, Place, Watch, declared_in_code, declared_input
from fxlint.runtime.readings import Reading, keep, read, surveyed
from fxlint.runtime.responses import Responder
from fxlint.runtime.rewrite import Check
from fxlint.runtime.settings import GuardOptions
from fxlint.runtime.verdict import Certainty, Judge
from fxlint.sandbox.structure import found_in, modules_of, owned_tensors
from fxlint.source.frames import entries_of, file_of
from fxlint.source.sites import Site
from fxlint.torch_compat import training
from fxlint.torch_compat.dispatch import without_modes
from fxlint.torch_compat.dynamo import is_tracing, passed_over, untraced
from fxlint.torch_compat.patches import PerThread
from fxlint.torch_compat.training import LossScaling

Function = Callable[..., Any]


class Running(NamedTuple):
    monitor: Monitor
    step: GuardedCall
    sites: SiteFinder
    outer: Running | None


_current: PerThread[Running | None] = PerThread(None)


def running() -> Running | None:
    """The guarded call that this thread is in."""
    return _current.value


class Monitor:
    """The guard's state for one compiled function, across its calls."""

    def __init__(self, function: Function | None, options: Options, guard: GuardOptions) -> None:
        self._function, self._guard = function, guard
        self._root = function if isinstance(function, nn.Module) else None
        self._declared = DeclaredInputs(function)
        self.knowledge = Knowledge(options, guard.checks == "unproven", self._declared)
        self._modules: dict[str, nn.Module] = {}
        self._paths: dict[int, str] = {}
        self._graphs: dict[int, set[Place]] = {}
        self._buffers = WrittenBuffers()
        self._backlog = Backlog(
            guard.every, lambda call: self._judge(call).fault(), Responder(guard, self._root)
        )
        self._modes: set[object] = set()
        self._calls = 0
        self._scaling: object = None
        LossScaling.notice()

    def around(self, compiled: Function) -> Function:
        start, finish = untraced(self._start), untraced(self._finish)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            start(args, kwargs, sys._getframe())
            try:
                result = compiled(*args, **kwargs)
            except BaseException as error:
                finish(None, error)
                raise
            finish(result, None)
            return result

        return passed_over(guarded)

    def _start(self, args: Sequence[Any], kwargs: Mapping[str, Any], frame: Any) -> None:
        if training.backward_pass_id() is None:  # Otherwise checkpointing is repeating a call.
            self._scaling = LossScaling.latest
            self._backlog.before_call()
            self._calls += 1
        if self._calls <= 1:
            self._look_at_modules()
        inputs = self._declared.tensors(args, kwargs)
        step = GuardedCall(self._calls, inputs, self._backlog.join_backward_pass)
        step.scaling = self._scaling
        root = self._modules.get("")
        step.ddp = root if isinstance(root, DistributedDataParallel) else training.running_ddp()
        with without_modes():
            for name, low, high in self._declared.ranges(inputs) if self._declared.has_specs else ():
                watch = declared_input(name, low, high, self.knowledge.first_use.get(name, Site()))
                _check_range(step, inputs[name], low, high, watch, Site())
            if self._guard.save_to is not None:
                step.batch = batches.kept(args, kwargs)
            self._keep_buffers(step)
            if self._guard.every > 1:
                step.sources = self._survey_sources(step)
                keep(each.reading for surveys in step.sources for each in surveys)
        if torch.is_grad_enabled():
            self._follow_gradients_outside_graphs(step, inputs)
        _current.value = Running(self, step, SiteFinder(self._paths, frame), _current.value)

    def _keep_buffers(self, step: GuardedCall) -> None:
        written = self._buffers.now()
        if self._guard.every > 1 and (since_last_read := self._backlog.snapshot) is not None:
            since_last_read.add_missing(written)
        elif written:
            _snapshot_of(step).add(written)
        # Code that runs only in training may write to buffers before any graph does.
        mode = torch.is_grad_enabled(), getattr(next(iter(self._modules.values()), None), "training", None)
        if mode not in self._modes:
            self._modes.add(mode)
            self._buffers.start_trial(self._modules, _snapshot_of(step))

    def note_graph(self, step: GuardedCall, places: set[Place]) -> None:
        """A graph with these checks is about to run."""
        step.has_graphs = True
        if self._backlog.shards and self._calls == 1:
            self.knowledge.names |= {id(each): name for name, each in owned_tensors(self._function).items()}
        if id(places) not in self._graphs:
            self._graphs[id(places)] = places
            self.knowledge.placed |= places
            self._look_at_modules()
            with without_modes():
                self._buffers.start_trial(self._modules, _snapshot_of(step))

    def _look_at_modules(self) -> None:
        self._modules = modules_of(self._function)
        self._paths.update({id(module): path for path, module in self._modules.items()})
        if ranks.is_distributed() and not self._backlog.shards:
            self._backlog.shards = ranks.groups_of_shards(owned_tensors(self._function).values())

    def _follow_gradients_outside_graphs(self, step: GuardedCall, inputs: Mapping[str, torch.Tensor]) -> None:
        """The backward graphs check the others."""
        inside = self.knowledge.inside_graphs
        found = {name: each for name, each in inputs.items() if each.requires_grad and name not in inside}
        for name in self.knowledge.outside_graphs:
            path, _, attribute = name.rpartition(".")
            if isinstance(parameter := getattr(self._modules.get(path), attribute, None), nn.Parameter):
                found[name] = parameter
        if found:
            step.follow_gradients(found)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        now = _current.value
        assert now is not None
        _current.value = now.outer
        with without_modes():
            self._buffers.end_trial(self._modules, now.step.snapshot)
            if error is None:
                self._after_forward(now.step, result)
                return
            now.step.follow_outputs({})
            if isinstance(error, Exception) and not isinstance(
                error, NumericalError | MemoryError | torch.OutOfMemoryError
            ):
                self._after_exception(now.step, error)

    def _after_forward(self, step: GuardedCall, result: Any) -> None:
        outputs, numbers = _outputs_in(result, step)
        if numbers:
            step.numbers = numbers
            step.read_out_surveys = surveyed(dict(enumerate(step.read_out)))
        step.survey_outputs(outputs)
        step.forward.results += self._buffers.surveys()
        has_backward = step.follow_outputs(outputs)
        if outputs and not step.has_graphs:
            notices.log_gaps(
                "unguarded", [Unchecked("op", "a call that dynamo ran without compiling any of it")]
            )
            step.follow_gradients(owned_tensors(self._function) | step.inputs() if has_backward else {})
        elif has_backward and step.number == 1:  # Only now has the analysis said which they are.
            self._follow_gradients_outside_graphs(step, {})
        if not has_backward:
            step.stop_following()
        is_evaluating = self._root is not None and not self._root.training
        self._backlog.after_forward(step, has_backward=has_backward, is_evaluating=is_evaluating)

    def _after_exception(self, step: GuardedCall, error: Exception) -> None:
        """The call may have raised because of a fault, in code between the graphs."""
        lines = [(file_of(each.tb_frame), each.tb_lineno) for each in entries_of(error.__traceback__)]
        try:
            read(step.forward.readings())
            judge = self._judge(step)
            fault = judge.fault(lines)
            # Such as `assert not h.isnan().any()`, or a distribution's check. Its error stays as it is.
            is_test = fault is None and isinstance(error, AssertionError | ValueError)
            suspect = judge.suspect(error) if is_test else None
        except RuntimeError:  # The device is beyond reading, and the call's own error says why.
            return
        if fault is not None:
            self._backlog.after_exception(step, fault, error)
        elif suspect and (suspect.certainty is not Certainty.SYMPTOM or self._guard.save_to):
            notices.log.error("%s", self._backlog.responder.news(step, suspect).error)

    def _judge(self, step: GuardedCall) -> Judge:
        @cache
        def sources() -> Sources:
            found = step.sources or self._survey_sources(step)
            read(each.reading for surveys in found for each in surveys)
            return found

        return Judge(step, self.knowledge, sources, partial(self._name_of, step))

    def _survey_sources(self, step: GuardedCall) -> Sources:
        owned, before = owned_tensors(self._function), step.buffers_before()
        parameters = {name: before.get(name, each) for name, each in owned.items() if _is_weight(each)}
        buffers = {name: before.get(name, each) for name, each in owned.items() if not _is_weight(each)}
        return Sources(step.input_surveys(), surveyed(parameters, signed=False), surveyed(buffers))

    def _name_of(self, step: GuardedCall, key: object) -> str | None:
        if isinstance(key, str):
            return key
        known = owned_tensors(self._function) | step.inputs()
        names = {id(each): name for name, each in known.items()}
        return (self.knowledge.names | names).get(key)


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _snapshot_of(step: GuardedCall) -> Snapshot:
    step.snapshot = step.snapshot or Snapshot(step.number)
    return step.snapshot


def _outputs_in(result: Any, step: GuardedCall) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """The tensors that are not just inputs handed back, and the Python numbers that are not finite."""
    if type(result) is torch.Tensor and id(result) not in step.given:
        return {"": result}, {}
    tensors, numbers = {}, {}
    for name, each in found_in(result, _RESULTS):
        if not isinstance(each, torch.Tensor):
            if not math.isfinite(each):
                numbers[name] = each
        elif id(each) not in step.given or step.given[id(each)][0] not in step.inputs():
            tensors[name] = each
    return tensors, numbers


_RESULTS: Any = (torch.Tensor, float)


def _check_assumption(tensor: torch.Tensor, low: float | None, high: float | None) -> None:
    """A call of `fxlint.assume` between the graphs."""
    if (now := running()) is not None and not is_tracing():
        site = as_written(now.sites.here())
        with without_modes():
            _check_range(now.step, tensor, low, high, declared_in_code(low, high, site), site)


assumption.always_tell(_check_assumption)


def _check_range(
    step: GuardedCall, tensor: torch.Tensor, low: Any, high: Any, watch: Watch, site: Site
) -> None:
    check = Check(Origin(site, "assume", None), Kind.RANGE, watch)
    step.forward.flags.append(CheckFlags([check], Reading(check_flags.outside(tensor, low, high).reshape(1))))
