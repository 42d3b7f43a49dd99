"""Finding the steps in whatever a program does, and recording each kind of step once."""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxlint.capture.core.compiling import without_compiling
from fxlint.capture.core.graph import source_name
from fxlint.capture.core.python_calls import SET_DATA
from fxlint.capture.core.recorder import HasModel, active_recorder
from fxlint.capture.core.side_channels import noticing_side_channels
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.core.whole_ops import keeping_ops_whole
from fxlint.capture.live.faults import is_spoilt
from fxlint.capture.live.kinds import Graph, Kinds, graph_behind
from fxlint.capture.live.last_batch import LastBatches
from fxlint.capture.live.monitor import Monitor
from fxlint.capture.live.origins import Unwritten
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.capture.live.step import MOST_NODES, LiveStep, Recorded
from fxlint.capture.live.update import Updates
from fxlint.finding import Location, Unchecked
from fxlint.sandbox.structure import tensors_in
from fxlint.source.sites import Site
from fxlint.source.syntax import is_dependency
from fxlint.torch_compat.dispatch import (
    PassiveMode,
    describe,
    in_custom_forward,
    is_plain_op,
    plain_torch,
    running_autograd_node,
    tensors_among,
    without_function_modes,
)
from fxlint.torch_compat.patches import PerThread, Shared, replaced
from fxlint.torch_compat.training import is_fake_type, is_sharded_type

Place = tuple[Hashable, bool]
"""The frames at which a computation starts, and whether it is differentiated."""
MOST_STEPS = 8
_MOST_ROUNDS = 1
"""How often a call without gradient may repeat after a backward pass before it counts as validation."""
_MOST_FRESH_STARTS = 16
"""How often a call with gradient is recorded again, though no backward pass has followed it so far."""
_NO_COMPUTATION = {"detach", "alias", "_local_scalar_dense", "lift_fresh"}
_BACKWARD = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}

_session: PerThread[Session | None] = PerThread(None)


def current_session() -> Session | None:
    session = _session.value
    # A forked process, such as a DataLoader's worker, inherits the modes.
    return session if session is not None and session.process == os.getpid() else None


class _Token:
    """A marker stored on an autograd node. A weak reference to it tells whether that graph is still alive."""


class Session:
    """Splits a live run into steps and updates, and records each kind of them once.

    A step starts at a module call or a weight's use, and ends at a repeat. An update lies between passes.
    """

    def __init__(self, has_model: HasModel, outermost: FrameType | None) -> None:
        """Sites go no further out than the frame `outermost`."""
        self.process = os.getpid()
        self.training: list[Recorded] = []
        self.inference: list[Recorded] = []
        self.validation: list[Recorded] = []
        """The steps with no backward pass that came once training had begun."""
        self.plain: Recorded | None = None
        """The ops of a block in which no step has started."""
        self.gaps: dict[Unchecked, None] = {}
        self.unwritten: Unwritten | None = None
        self._has_model, self._outermost, self._sites = has_model, outermost, SiteFinder({}, outermost)
        self.monitor, self.kinds = Monitor(self._sites), Kinds()
        self.updates = Updates(has_model, outermost, self.monitor.weights)
        self.last_batches = LastBatches(lambda: self.monitor.passes)
        self._step: LiveStep | None = None
        self._is_plain = self._is_in_module = self._has_used_modules = self._is_new = self._has_begun = False
        self._adds_a_kind = False
        self._places: dict[Place, list[int]] = {}
        """Where the open step has started a computation, with the number of graphs that it had by then."""
        self._passes_at: dict[Place, int] = {}
        """How many backward passes it had run when it first came to each."""
        self._graphs: list[weakref.ref[_Token]] = []
        self._trained_at: set[Hashable] = set()
        self._validated_at: set[Place] = set()
        self._untrained_at: Counter[Place] = Counter()
        self._starts: dict[Place, None] = {}
        """The first place of each step that trained."""
        self._loop_start: Place | None = None
        """The first place to come again. The first step may have begun earlier, in the program's set-up."""
        self._shapes: set[Hashable] = set()
        """Those of the inputs of the steps that were kept."""
        self._cut_off: tuple[Recorded, list[weakref.ref[_Token]]] | None = None
        """A step that ran past the budget before its backward pass, with its graphs."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        optimizers = self.monitor.optimizers.watching(self._is_own_step, self.before_step)
        with ExitStack() as contexts:
            patches = (without_compiling(), keeping_ops_whole(), noticing_side_channels(), _module_calls())
            for context in (*patches, optimizers, _Ops(), _Calls(), _session.set_to(self)):
                contexts.enter_context(context)
            yield

    def record_plain_ops(self) -> None:
        """Record from now on, in case no step ever starts."""
        self._open()
        self._is_plain = True

    def close_step(self, gap: Unchecked | None = None) -> None:
        self.updates.close()
        step, self._step = self._step, None
        if step is None:
            return
        is_validation = bool(self.training) and not step.backward_at
        recorded = step.close(None if step.is_between_passes else gap, is_validation=is_validation)
        is_last_batch = self._is_last_batch(step)
        if self._is_plain:
            self.plain = recorded
        elif recorded.backward_at:
            trained = {each for each in self._places if self._passes_at[each] < len(recorded.backward_at)}
            self._trained_at |= trained
            is_news = not self._validated_at.issuperset(self._places.keys() - trained)
            self._validated_at |= self._places.keys() - trained
            if self._adds_a_kind or is_last_batch or not self.training or (is_news and step.is_whole):
                self._keep(recorded, step, self.training, is_last_batch)
        else:
            self._untrained_at.update(self._places.keys())
            self._cut_off = (recorded, self._graphs) if gap else self._cut_off
            if is_validation and (is_last_batch or not self._validated_at.issuperset(self._places)):
                self._validated_at.update(self._places)
                self._keep(recorded, step, self.validation, is_last_batch)
            elif self._is_new and len(self.inference) < MOST_STEPS:
                self.inference.append(recorded)
        self.monitor.last_batch = None

    def before_iteration(self) -> None:
        """A hook, called when the program comes back to where its training began."""

    def after_gradient(self) -> None:
        """A hook, called after each backward pass, and after a gradient that is taken for a penalty."""

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        with plain_torch():
            self.monitor.before_step(optimizer)

    def idle_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def on_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_inner = self._is_in_module or self._is_elsewhere()
        if is_inner or caller_of(sys._getframe(), looks_far=True) is not Caller.PROGRAM:
            return call(module, *args, **kwargs)
        self._has_used_modules = True
        self._arrive(may_start=True)
        step, self._is_in_module = self._step, True
        try:
            if step is None:
                return call(module, *args, **kwargs)
            with step.in_module(module, args, kwargs) as results:
                self._note_batch([args, kwargs])
                results.append(call(module, *args, **kwargs))
            self._note_graphs(results)
            return results.pop()
        finally:
            self._is_in_module = False

    def on_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(map(is_sharded_type, types)):
            return NotImplemented  # It then runs on the local tensors, and those ops come here.
        if self._is_elsewhere() or any(map(is_fake_type, types)):
            return func(*args, **kwargs)
        is_outside = not self._is_in_module
        if is_outside and _is_differentiated() and (trained := _trained_operands(func, args)):
            self._on_trained_op(uses_leaf=any(each.is_leaf for each in trained))
        elif is_outside and self.monitor.passes:
            self.updates.on_op(args)
        if self._step is not None and self._step.position > MOST_NODES:
            gap = Unchecked("branch", f"everything after the first {MOST_NODES:,} operations of a step")
            self.gaps |= {gap: None} if self._step.backward_at else {}
            self.close_step(gap)
        run = partial(self._run_op, func, types, args, kwargs)
        if not (self._has_begun and is_plain_op(func)):
            return run()
        return self.monitor.run_op(func, args, kwargs, run, in_pass=not is_outside)

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_elsewhere():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("backward", "grad") and func in _BACKWARD:
            return self._backward(func, args, kwargs)
        recorder = self.updates.open or self._step
        result = recorder.call(func, args, kwargs) if recorder else func(*args, **kwargs)
        if name == "__set__" and func == SET_DATA and self.monitor.passes and not self._is_in_module:
            self._on_data_set(args[0])
        return result

    def _run_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (update := self.updates.open) is None:
            return (self._step.op if self._step else self.idle_op)(func, types, args, kwargs)
        if self._step is not None:
            self._step.recorder.forget_written(func, args, kwargs)
        return update.op(func, types, args, kwargs)

    def _on_data_set(self, tensor: torch.Tensor) -> None:
        if self._step is not None and self.updates.open:
            self._step.recorder.memory.forget(tensor)
        if tensor.requires_grad:
            self.monitor.weights.locate([tensor])
            with plain_torch():
                self.monitor.on_weight_written(tensor, tensor if is_spoilt(tensor) else None)

    def _on_trained_op(self, *, uses_leaf: bool) -> None:
        # Once steps are known, this is more likely the middle of one that is not recorded again.
        is_first = not (self.training or self._untrained_at)
        may_start = is_first or (uses_leaf and not (self.training and self._has_used_modules))
        is_of_use = self._step or may_start or uses_leaf or self.updates.open
        if is_of_use and caller_of(sys._getframe(), looks_far=True) is Caller.PROGRAM:
            self._arrive(may_start=may_start, is_module=False)

    def _is_elsewhere(self) -> bool:
        """Whether the recorder is looking away, or a check that the program itself has started is running."""
        recording = self.updates.open or self._step
        return not recording.recorder.is_recording if recording else active_recorder() is not None

    def _is_own_step(self) -> bool:
        return current_session() is self and not (self._is_in_module or self._is_elsewhere())

    def _backward(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_grad = func is torch.autograd.grad
        is_pass = not (is_grad and (kwargs.get("create_graph") or self._is_in_module))
        self.updates.close()
        site, step = self._sites.here(), None if self._is_plain else self._step
        roots = [each for _, each in tensors_in(args[0])]
        # Checkpointing runs a pass inside the pass, which is part of the outer one.
        graph = graph_behind(roots, site.frames) if is_pass and running_autograd_node() is None else None
        if graph is not None:
            if graph.kind == self.kinds.first and not (step or self._has_used_modules):
                self.before_iteration()
            self.monitor.before_backward(roots)
        was_in_module, self._is_in_module = self._is_in_module, True  # Checkpointing calls modules again.
        try:
            if step is None or not roots:
                result = func(*args, **kwargs)
            else:
                with step.in_backward(roots, _own_line(site), is_pass=is_pass):
                    result = func(*args, **kwargs)
        finally:
            self._is_in_module = was_in_module
        if graph is not None:
            self._after_pass(graph, site, step)
        self.after_gradient()
        if graph is not None:
            self.updates.after_pass(graph.kind)
        return result

    def _after_pass(self, graph: Graph, site: Site, step: LiveStep | None) -> None:
        is_recorded = step is not None and step.has_seen_since(graph.first_number)
        if self._cut_off and (not self._cut_off[1] or any(token() for token in self._cut_off[1])):
            self.training.append(self._cut_off[0])
            self._trained_at.update(self._untrained_at)
            is_recorded = True
        self._cut_off = None
        if step is not None:
            for node, tensor in step.parameters():
                weight = self.monitor.weights.add(tensor)
                weight.name = weight.name or source_name(node)
                weight.sources += [node] * (node not in weight.sources)
            if is_recorded:
                self._starts.update(dict.fromkeys(list(self._places)[:1]))
        # The first step is kept whatever it lacks, and lists that itself.
        is_recorded |= step is not None and not self.training
        has_room = len(self.training) < MOST_STEPS
        self._adds_a_kind |= self.kinds.note(
            graph.kind, _own_line(site), is_recorded=is_recorded and has_room
        )
        self.monitor.after_backward([each for each in graph.leaves if each.requires_grad])

    def _arrive(self, *, may_start: bool, is_module: bool = True) -> None:
        """The program starts a computation. That may end the open step, and may start another."""
        self.updates.close()
        self._has_begun = True
        place = self._sites.here().frames, _is_differentiated()
        if self._step is not None and (may_start if self._is_plain else self._ends_step(place, is_module)):
            self.close_step()
        if self._step is None and self._loop_start is None and place in self._trained_at:
            self._loop_start = place
            self._starts[place] = None
        if self._step is None and place == self._loop_start:
            self.before_iteration()
        if self._step is None and (self._is_sought(place) or (may_start and self._is_worth_recording(place))):
            self._open()
            self._is_new = place not in self._untrained_at
        if self._step is not None and not self._is_plain:
            self._step.is_between_passes = False
            self._places.setdefault(place, []).append(len(self._graphs))
            self._passes_at.setdefault(place, len(self._step.backward_at))

    def _ends_step(self, place: Place, is_module: bool) -> bool:
        assert self._step is not None
        if place not in self._places:
            # A step of another kind gives way to the next iteration.
            return place in self._starts and (bool(self._step.backward_at) or not self._graphs)
        if self._passes_at[place] < len(self._step.backward_at):
            return True
        if not is_module:
            return False
        # A loop that drops its graphs only runs inference. Its last round is still in a variable.
        earlier = self._graphs[: self._places[place][-1]]
        is_loop = len(self._places[place]) > 1 or not self._graphs
        is_validating = (
            bool(self._step.backward_at) and not place[1] and len(self._places[place]) > _MOST_ROUNDS
        )
        return is_validating or (is_loop and all(token() is None for token in earlier))

    def _is_sought(self, place: Place) -> bool:
        """Whether an iteration that starts here may be one of a kind that is known to be missing."""
        return place in self._starts and (self.last_batches.wants_recording() | self.kinds.wants_recording())

    def _is_worth_recording(self, place: Place) -> bool:
        if place in self._trained_at or len(self.training) >= MOST_STEPS:
            return False
        if place[1]:
            return self._untrained_at[place] < _MOST_FRESH_STARTS
        if self.training:
            return place not in self._validated_at and len(self.validation) < MOST_STEPS
        return place not in self._untrained_at

    def _is_last_batch(self, step: LiveStep) -> bool:
        return (
            self.last_batches.expected is not None
            and bool(self._shapes)
            and step.input_shapes not in self._shapes
        )

    def _note_batch(self, arguments: Any) -> None:
        rows = self.last_batches.expected
        if rows is not None and len(self._places) == 1:
            with plain_torch():
                is_last = any(
                    each.dim() and not each.is_nested and len(each) == rows
                    for _, each in tensors_in(arguments)
                )
            self.monitor.last_batch = rows if is_last else None

    def _keep(self, recorded: Recorded, step: LiveStep, kept: list[Recorded], is_last_batch: bool) -> None:
        if is_last_batch:
            recorded.last_batch, self.last_batches.expected = self.last_batches.expected, None
        self._shapes.add(step.input_shapes)
        kept.append(recorded)

    def _open(self) -> None:
        with without_function_modes():
            self._step = LiveStep(self._has_model, self._outermost, self.unwritten)
        self._is_plain = self._adds_a_kind = False
        self._places, self._graphs, self._passes_at = {}, [], {}

    def _note_graphs(self, results: Sequence[Any]) -> None:
        with plain_torch():
            nodes: list[Any] = [each.grad_fn for _, each in tensors_in(results)]
            for node in filter(None, nodes):
                self._graphs.append(weakref.ref(node.metadata.setdefault("fxlint", _Token())))


def _own_line(site: Site) -> Location | None:
    """A trainer's line says less than the one that has started the trainer."""
    return next((each for each in site.stack if not is_dependency(each.file)), site.location)


def _is_differentiated() -> bool:
    return torch.is_grad_enabled() or in_custom_forward()


def _trained_operands(func: Any, args: Sequence[Any]) -> list[torch.Tensor]:
    trained = [each for each in tensors_among(args) if each.requires_grad]
    return [] if trained and is_plain_op(func) and describe(func).name in _NO_COMPUTATION else trained


class _Ops(PassiveMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        session = current_session()
        with without_function_modes():
            if session is None:
                return func(*args, **(kwargs or {}))
            return session.on_op(func, types, args, kwargs or {})


class _Calls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        session = current_session()
        return session.on_call(func, args, kwargs or {}) if session else func(*args, **(kwargs or {}))


@contextmanager
def _noticing_module_calls() -> Iterator[None]:
    call = nn.Module.__call__

    @wraps(call)
    def noticed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        session = None if torch.compiler.is_dynamo_compiling() else current_session()
        return session.on_module(call, module, args, kwargs) if session else call(module, *args, **kwargs)

    with replaced((nn.Module, "__call__", noticed)):
        yield


_module_calls = Shared(_noticing_module_calls)
