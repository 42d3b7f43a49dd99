"""One step of a live program: its forward passes, its losses and its backward passes."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from fxlint.capture.core.budget import MAX_NODES
from fxlint.capture.core.graph import Recording, Source, info_of, type_of
from fxlint.capture.core.recorder import HasModel
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.live.calls import LiveCalls
from fxlint.capture.live.origins import Origins, Unwritten, example_of
from fxlint.capture.live.recorder import LiveRecorder
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.capture.live.timeline import Timeline, prune
from fxlint.finding import Location, Unchecked
from fxlint.sandbox.gpu import usage
from fxlint.sandbox.structure import tensors_in
from fxlint.source.syntax import assigned_name, expression_at, short_text
from fxlint.torch_compat.dispatch import (
    describe,
    is_plain_op,
    next_sequence_number,
    plain_torch,
    running_autograd_node,
    storage_id,
    tensors_among,
)

MOST_NODES = MAX_NODES * 3 // 4
"""Well under the recorder's own limit, past which it would raise into the program."""

_DRAWS = {"rand", "randn", "randint", "randperm", "normal"}
_UNASKED = {"getitem", "empty", "empty_like", "new_empty", "slice", "select"}
"""Results that come along with others, or that only make room for an `out=`."""
_aten = torch.ops.aten


@dataclass
class Recorded:
    recording: Recording
    backward_at: list[Location | None] = field(default_factory=list)
    """Where each of its backward passes was started."""
    last_batch: int | None = None
    """The rows of its batch, if that was the smaller last one of an epoch."""
    weights: dict[fx.Node, weakref.ref[torch.Tensor]] = field(default_factory=dict)
    """The parameters that are too large for the recording to hold their values."""


class LiveStep:
    """Records one step of a live program, leaving out the ops of loaders, optimizers and loss scalers."""

    def __init__(self, has_model: HasModel, outermost: FrameType | None, unwritten: Unwritten | None) -> None:
        self._cleanup = ExitStack()
        self.origins = Origins(outermost, unwritten)
        sites = SiteFinder(self.origins.module_paths, outermost)
        self.recorder = LiveRecorder(has_model, sites, self.origins.identify, self._cleanup)
        self.is_between_passes = False
        self.is_whole = True
        """Whether each of its backward passes has gone through nothing but recorded ops."""
        self.input_shapes: Hashable = None
        """Known once it is closed."""
        self.backward_at: list[Location | None] = []
        self._first_number = next_sequence_number()
        self._recording, self._memory = self.recorder.recording, self.recorder.memory
        self._calls = LiveCalls(self.recorder)
        self.recorder.call_handler = self._calls.handle_call
        self._timeline = Timeline(self._recording)
        self._returned: set[fx.Node] = set()
        self._has_called_with_gradient = self._is_in_backward = False
        self._scales: dict[int, torch.Tensor] = {}

    @property
    def position(self) -> int:
        return self._timeline.position

    def op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        try:
            if self._is_in_backward:
                return self._backward_op(func, types, args, kwargs)
            is_outside = not self.origins.is_in_module
            caller = caller_of(sys._getframe(1), looks_far=is_outside)
            if caller is Caller.SCALER and func is _aten.mul.Tensor and isinstance(args[1], torch.Tensor):
                self._scales[storage_id(args[1])] = args[1]
                return self._same_as(args[0], recorder.pass_over(func, args, kwargs))
            is_aside = caller in (Caller.SETUP, Caller.BUILDER) and not any(
                self._is_learned(each) for each in tensors_among(args)
            )
            if is_aside or self.is_between_passes or caller in (Caller.SCALER, Caller.OPTIMIZER):
                return recorder.pass_over(func, args, kwargs)
            if is_outside and _makes_data(func, args) and not self.origins.is_model_code():
                return self._as_input(recorder.pass_over(func, args, kwargs))
            return recorder.__torch_dispatch__(func, types, args, kwargs)
        finally:
            self._timeline.catch_up()

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return (
                func(*args, **kwargs)
                if self.is_between_passes
                else self._calls.handle_call(func, args, kwargs)
            )
        finally:
            self._timeline.catch_up()

    @contextmanager
    def in_module(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Iterator[list[Any]]:
        """Around the call of an outermost module. Its result goes into the list."""
        with plain_torch():
            self.origins.on_call(module, args, kwargs)
            self._start_afresh(module, [tensor for _, tensor in tensors_in([args, kwargs])])
        self._has_called_with_gradient |= torch.is_grad_enabled()
        self.is_between_passes, self.origins.is_in_module = False, True
        self._timeline.start_call()
        results: list[Any] = []
        try:
            yield results
        finally:
            self.origins.is_in_module = False
            with plain_torch():
                self._returned.update(
                    filter(None, (self._memory.read(each) for _, each in tensors_in(results)))
                )
            self._timeline.end_call()

    @contextmanager
    def in_backward(
        self, roots: Sequence[torch.Tensor], at: Location | None, *, is_pass: bool
    ) -> Iterator[None]:
        """Around a backward call. Unless it `is_pass`, its gradient is a forward value, as in a penalty."""
        self.is_between_passes = False
        with ExitStack() as during:
            # The recorder is known to this thread only.
            during.enter_context(torch.autograd.set_multithreading_enabled(False))
            during.enter_context(self.recorder.decisions.inside_torch())
            if is_pass:
                with plain_torch():
                    self._start_pass(roots, during)
                self.backward_at.append(at)
            self._is_in_backward = True
            try:
                yield
            finally:
                self._is_in_backward = self.recorder.is_in_whole_derivative = False
                if is_pass:
                    self._timeline.passes[-1].end, self.is_between_passes = self.position, True

    def has_seen_since(self, sequence_number: int | None) -> bool:
        """Whether an autograd node was made in this step. That of its first op is made just before it."""
        is_seen = sequence_number is None or sequence_number >= self._first_number - 1
        self.is_whole &= is_seen
        return is_seen

    def parameters(self) -> list[tuple[fx.Node, torch.Tensor]]:
        return [(node, each) for node, each in self._memory.sources() if each.requires_grad and each.is_leaf]

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Whether a write to this tensor would change a parameter that the step has used."""
        with plain_torch():
            weights = (each for _, each in self._memory.sources() if isinstance(each, nn.Parameter))
            return any(each.requires_grad and storage_id(each) == storage_id(tensor) for each in weights)

    def close(self, gap: Unchecked | None = None, *, is_validation: bool = False) -> Recorded:
        """`gap` says what is missing of a step that has not come to its end."""
        recording = self._recording
        self._cleanup.close()
        with plain_torch():
            if self._timeline.passes:
                recording.differentiable_outputs = [
                    root for each in self._timeline.passes for root in each.roots
                ]
                recording.outputs = [*recording.differentiable_outputs, *self._validated()]
            else:
                recording.outputs = self._validated() if is_validation else self._loose_ends()
                self._note_updates()
        if self._timeline.passes or is_validation:
            self._timeline.drop_logging()
        recording.unchecked += filter(None, [gap])
        recording.assumptions += usage.used() or ()
        prune(recording)
        weights = {node: weakref.ref(each) for node, each in self.parameters() if _lacks_values(node)}
        self._memory.release()
        sources = (info_of(node) for node in recording.graph.find_nodes(op="placeholder"))
        self.input_shapes = frozenset(
            str(each.types) for each in sources if each.source and each.source.kind == "input"
        )
        if gap is not None and not self._timeline.passes:
            recording.is_cut_off, recording.outputs = True, []
        return Recorded(recording, self.backward_at, weights=weights)

    def _backward_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        if func is _aten.ones_like.default and running_autograd_node() is None:
            return recorder.add_seed(recorder.pass_over(func, args, kwargs))
        is_scaling = func is _aten.mul.Tensor and isinstance(args[1], torch.Tensor) and self._scales
        if is_scaling and storage_id(args[1]) in self._scales:
            return self._same_as(args[0], recorder.pass_over(func, args, kwargs))
        return recorder.__torch_dispatch__(func, types, args, kwargs)

    def _same_as(self, tensor: torch.Tensor, scaled: torch.Tensor) -> torch.Tensor:
        """A `GradScaler` lowers its scale until nothing overflows, so the step is analysed without it."""
        node, type_ = self.recorder.node_of(tensor), self.recorder.symbols.type_of(scaled)
        if type_of(node) != type_:
            node = self.recorder.builder.call("fxlint::cast", (node,), type_, gradient_inputs=(node,))
        self._memory.bind(scaled, node)
        return scaled

    def _as_input(self, tensor: torch.Tensor) -> torch.Tensor:
        location = self.recorder.sites.here().location
        name = assigned_name(location) or short_text(expression_at(location)) or "a tensor"
        self._memory.forget(tensor)
        self.recorder.add_source(tensor, Source("input", name, example_of(tensor, "input")))
        return tensor

    def _start_afresh(self, module: nn.Module, given: list[torch.Tensor]) -> None:
        """What was only prepared for a model comes from outside, even if some module has run before."""
        stale: list[torch.Tensor] = [
            each
            for each in torch.nn.Module.parameters(module)
            if each.requires_grad and not nn.parameter.is_lazy(each)
        ]
        if next(torch.nn.Module.parameters(module), None) is not None and not any(
            map(self._is_learned, given)
        ):
            stale += given
            if not self._has_called_with_gradient:
                alive = self._memory.alive()
                stale += [each for each, node in alive if info_of(node).varies and not self._is_learned(each)]
        for tensor in stale:
            if (node := self._memory.read(tensor)) is not None and info_of(node).source is None:
                self._memory.forget(tensor)

    def _is_learned(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor comes from a module, or from an op on something that is trained."""
        node = self._memory.read(tensor)
        return node is not None and self._timeline.is_learned(node)

    def _start_pass(self, roots: Sequence[torch.Tensor], during: ExitStack) -> None:
        nodes = [self.recorder.node_of(each) for each in roots]
        self._note_updates()
        self._timeline.start_backward(nodes)
        for node, tensor in self._memory.sources():
            if tensor.requires_grad:
                self._recording.gradients.setdefault(node, None)
                # A view of a weight that has moved gets a new node now. Inside `register_hook`, that crashes.
                _ = tensor.grad_fn
                during.callback(tensor.register_hook(partial(self._on_gradient, node)).remove)

    def _on_gradient(self, source: fx.Node, gradient: torch.Tensor | None) -> None:
        if gradient is None or not self.recorder.is_recording:
            return
        node, gradients = self.recorder.node_of(gradient), self._recording.gradients
        if (earlier := gradients[source]) is not None:  # `.grad` sums them up.
            self.recorder.enter_op()
            node = self.recorder.builder.call(
                "add", (earlier, node), type_of(node), overload="Tensor", phase="backward", is_derivative=True
            )
        gradients[source] = node

    def _note_updates(self) -> None:
        """The state that the forward pass has changed, in place or by assigning to an attribute."""
        updates = self._memory.written_sources()
        sources = {id(tensor): node for node, tensor in self._memory.sources()}
        for path, tensor in self.origins.state().items():
            before = self.origins.state_before.get(path, tensor)
            if before is not tensor and id(before) in sources and (after := self._memory.read(tensor)):
                updates[sources[id(before)]] = after
        for node, after in updates.items():
            if (source := info_of(node).source) and source.kind in ("buffer", "frozen"):
                self._recording.updates[node] = after

    def _validated(self) -> list[fx.Node]:
        """What is computed from the module calls that no backward pass has followed."""
        calls = self._timeline.later_calls
        following: set[fx.Node] = set()
        for position, node in enumerate(self._recording.graph.nodes if calls else ()):
            is_in_call = position >= calls[0][0] and self._timeline.call_around(position)
            if (is_in_call and not info_of(node).source) or not following.isdisjoint(node.all_input_nodes):
                following.add(node)
        return [node for node in (self._loose_ends() if calls else ()) if node in following]

    def _loose_ends(self) -> list[fx.Node]:
        """Without a loss, the results are what nothing else has used."""
        held = {*self._returned, *(node for _, node in self._memory.alive())}
        written = set(self._memory.written_sources().values())
        ends = []
        for position, node in enumerate(self._recording.graph.nodes):
            info = info_of(node)
            is_value = len(info.types) == 1 and info.types[0] and not (info.has_many_results or info.source)
            is_result = node in self._returned or (
                info.varies and (info.name not in _UNASKED or node in held)
            )
            is_end = is_value and is_result and not node.users and not (info.abandoned or info.raised)
            if is_end and (
                node in self._returned or not (node in written or self._timeline.call_around(position))
            ):
                ends.append(node)
        return ends


def _lacks_values(node: fx.Node) -> bool:
    source = info_of(node).source
    return (
        source is not None and source.example is not None and tuple(source.example.shape) != type_of(node)[1]
    )


def _makes_data(func: Any, args: Sequence[Any]) -> bool:
    """Whether an op draws a tensor, or takes one over from Python or NumPy. A lone number is a constant."""
    if func is _aten.lift_fresh.default:
        return bool(args[0].dim())
    return is_plain_op(func) and describe(func).name in _DRAWS and not any(map(torch.is_tensor, args))
