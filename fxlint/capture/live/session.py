"""Finding the steps in whatever a program does, and recording each kind of step once."""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxlint.capture.core.compiling import without_compiling
from fxlint.capture.core.recorder import HasModel, active_recorder
from fxlint.capture.core.side_channels import noticing_side_channels
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.core.whole_ops import keeping_ops_whole
from fxlint.capture.live.origins import Unwritten
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.capture.live.step import MOST_NODES, LiveStep, Recorded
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
    tensors_among,
    without_function_modes,
)
from fxlint.torch_compat.patches import PerThread, Shared, replaced

MOST_STEPS = 8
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
    """Splits a live run into steps. Each starts at a module call or a weight's use, and ends at a repeat."""

    def __init__(self, has_model: HasModel, outermost: FrameType | None) -> None:
        """Sites go no further out than the frame `outermost`."""
        self.process = os.getpid()
        self.training: list[Recorded] = []
        self.inference: list[Recorded] = []
        self.plain: Recorded | None = None
        """The ops of a block in which no step has started."""
        self.gaps: dict[Unchecked, None] = {}
        self.backward_passes = 0
        self.unwritten: Unwritten | None = None
        self._has_model, self._outermost, self._sites = has_model, outermost, SiteFinder({}, outermost)
        self._step: LiveStep | None = None
        self._is_plain = self._is_in_module = self._has_used_modules = self._is_new = False
        self._places: dict[Hashable, list[int]] = {}
        """Where the open step has started a computation, with the number of graphs that it had by then."""
        self._passes_at: dict[Hashable, int] = {}
        """How many backward passes it had run when it first came to each."""
        self._graphs: list[weakref.ref[_Token]] = []
        self._trained_at: set[Hashable] = set()
        self._untrained_at: Counter[Hashable] = Counter()
        self._cut_off: tuple[Recorded, list[weakref.ref[_Token]]] | None = None
        """A step that ran past the budget before its backward pass, with its graphs."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as contexts:
            patches = (without_compiling(), keeping_ops_whole(), noticing_side_channels(), _module_calls())
            for context in (*patches, _Ops(), _Calls(), _session.set_to(self)):
                contexts.enter_context(context)
            yield

    def record_plain_ops(self) -> None:
        """Record from now on, in case no step ever starts."""
        self._open()
        self._is_plain = True

    def close_step(self, gap: Unchecked | None = None) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        recorded = step.close(None if step.is_between_passes else gap)
        if self._is_plain:
            self.plain = recorded
        elif recorded.backward_at:
            self.training.append(recorded)
            self._trained_at.update(self._places)
        else:
            self._untrained_at.update(self._places.keys())
            self._cut_off = (recorded, self._graphs) if gap else self._cut_off
            if self._is_new and len(self.inference) < MOST_STEPS:
                self.inference.append(recorded)

    def after_gradient(self, is_final: bool) -> None:
        """A hook, called after each backward pass. One for a penalty, or for inputs only, is not final."""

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
                results.append(call(module, *args, **kwargs))
            self._note_graphs(results)
            return results.pop()
        finally:
            self._is_in_module = False

    def on_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_elsewhere():
            return func(*args, **kwargs)
        if not self._is_in_module and _is_differentiated() and (trained := _trained_operands(func, args)):
            self._on_trained_op(uses_leaf=any(each.is_leaf for each in trained))
        if self._step is not None and self._step.position > MOST_NODES:
            gap = Unchecked("branch", f"everything after the first {MOST_NODES:,} operations of a step")
            self.gaps |= {gap: None} if self._step.backward_at else {}
            self.close_step(gap)
        return (self._step.op if self._step else self.idle_op)(func, types, args, kwargs)

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_elsewhere():
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in ("backward", "grad") and func in _BACKWARD:
            return self._backward(func, args, kwargs)
        return self._step.call(func, args, kwargs) if self._step else func(*args, **kwargs)

    def _on_trained_op(self, *, uses_leaf: bool) -> None:
        # Once steps are known, this is more likely the middle of one that is not recorded again.
        is_first = not (self.training or self._untrained_at)
        may_start = is_first or (uses_leaf and not (self.training and self._has_used_modules))
        if (self._step or may_start) and caller_of(sys._getframe(), looks_far=True) is Caller.PROGRAM:
            self._arrive(may_start=may_start, is_module=False)

    def _is_elsewhere(self) -> bool:
        """Whether the recorder is looking away, or a check that the program itself has started is running."""
        return not self._step.recorder.is_recording if self._step else active_recorder() is not None

    def _backward(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_grad = func is torch.autograd.grad
        is_pass = not (is_grad and (kwargs.get("create_graph") or self._is_in_module))
        site = self._sites.here()
        step = None if self._is_plain else self._step
        roots = [each for _, each in tensors_in(args[0])]
        was_in_module, self._is_in_module = self._is_in_module, True  # Checkpointing calls modules again.
        try:
            if step is None or not roots:
                result = func(*args, **kwargs)
            else:
                with step.in_backward(roots, _own_line(site), is_pass=is_pass):
                    result = func(*args, **kwargs)
        finally:
            self._is_in_module = was_in_module
        if not is_pass:
            self.after_gradient(False)
            return result
        self.backward_passes += 1
        if self._cut_off and (not self._cut_off[1] or any(token() for token in self._cut_off[1])):
            self.training.append(self._cut_off[0])
            self._trained_at.update([site.frames, *self._untrained_at])
        elif step is not None:
            self._trained_at.add(site.frames)
        elif site.frames not in self._trained_at:
            detail = "this backward pass, whose forward pass was not recorded"
            self.gaps[Unchecked.at(site.location, "branch", detail)] = None
        self._cut_off = None
        by_weights = not is_grad or any(isinstance(each, nn.Parameter) for _, each in tensors_in(args[1]))
        self.after_gradient(by_weights or step is None or not step.has_parameters())
        return result

    def _arrive(self, *, may_start: bool, is_module: bool = True) -> None:
        """The program starts a computation. That may end the open step, and may start another."""
        place = self._sites.here().frames, _is_differentiated()
        if self._step is not None and (may_start if self._is_plain else self._ends_step(place, is_module)):
            self.close_step()
        if self._step is None and may_start and self._is_worth_recording(place):
            self._open()
            self._is_new = place not in self._untrained_at
        if self._step is not None and not self._is_plain:
            self._step.is_between_passes = False
            self._places.setdefault(place, []).append(len(self._graphs))
            self._passes_at.setdefault(place, len(self._step.backward_at))

    def _ends_step(self, place: tuple[Hashable, bool], is_module: bool) -> bool:
        assert self._step is not None
        if place not in self._places:
            return False
        if self._passes_at[place] < len(self._step.backward_at):
            return True
        if not is_module:
            return False
        # A loop that drops its graphs only runs inference. Its last round is still in a variable.
        earlier = self._graphs[: self._places[place][-1]]
        is_loop = len(self._places[place]) > 1 or not self._graphs
        return is_loop and all(token() is None for token in earlier)

    def _is_worth_recording(self, place: tuple[Hashable, bool]) -> bool:
        if place in self._trained_at or len(self.training) >= MOST_STEPS:
            return False
        if place[1]:
            return self._untrained_at[place] < _MOST_FRESH_STARTS
        return not self.training and place not in self._untrained_at

    def _open(self) -> None:
        with without_function_modes():
            self._step = LiveStep(self._has_model, self._outermost, self.unwritten)
        self._is_plain, self._places, self._graphs = False, {}, []
        self._passes_at = {}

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
