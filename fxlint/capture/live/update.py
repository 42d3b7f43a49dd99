"""Records what a live program does between a backward pass and the next forward pass.

That is a graph of its own, from weights, gradients and state to their new values. Whatever leads to no such
value, as logging and loading do not, is left out.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.graph import Recording, Source, info_of, type_of
from fxlint.capture.core.recorder import HasModel
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.live.calls import LiveCalls
from fxlint.capture.live.fused import FORMULAS
from fxlint.capture.live.origins import example_of, name_in_frames
from fxlint.capture.live.recorder import LiveRecorder
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.capture.live.step import MOST_NODES
from fxlint.capture.live.timeline import needed_by
from fxlint.capture.live.weights import Weight, Weights, memory_of
from fxlint.finding import Unchecked
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import (
    describe,
    is_plain_op,
    plain_torch,
    tensors_among,
    without_function_modes,
)
from fxlint.torch_compat.dynamo import has_plain_values

_TIMES = 2
_MOST_UPDATES = 32


@dataclass
class RecordedUpdate:
    recording: Recording
    owners: dict[fx.Node, Weight] = field(default_factory=dict)
    """The weight behind each source that is one, or is its gradient."""
    by_hand: set[Hashable] = field(default_factory=set)
    """The frames at which the program's own code has called an op, and not an optimizer of torch."""


class LiveUpdate:
    def __init__(self, has_model: HasModel, outermost: FrameType | None, weights: Weights) -> None:
        self._cleanup, self._outermost, self._weights = ExitStack(), outermost, weights
        self.recorder = LiveRecorder(has_model, SiteFinder({}, outermost), self._identify, self._cleanup)
        self._calls = LiveCalls(self.recorder)
        self.recorder.call_handler = self._calls.handle_call
        self.recorder.recording.is_update = True
        self._recorded = RecordedUpdate(self.recorder.recording)
        self._owners: dict[int, Weight] = {}

    @property
    def size(self) -> int:
        return len(self.recorder.recording.graph.nodes)

    def op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, caller = self.recorder, caller_of(sys._getframe(1), looks_far=True)
        if caller not in (Caller.PROGRAM, Caller.OPTIMIZER):
            return recorder.pass_over(func, args, kwargs)
        if is_plain_op(func) and (formula := FORMULAS.get(describe(func).name)):
            with recorder:
                updates = [(each, new.to(each.dtype)) for each, new in formula(args, kwargs)]
            for tensor, new in updates:
                recorder.node_of(tensor)
                recorder.memory.write(tensor, recorder.node_of(new))
            with recorder.looking_away():
                return func(*args, **kwargs)
        result = recorder.__torch_dispatch__(func, types, args, kwargs)
        if caller is Caller.PROGRAM:
            self._recorded.by_hand.add(recorder.builder.context["site"].frames)
        return result

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self._calls.handle_call(func, args, kwargs)

    def close(self) -> RecordedUpdate | None:
        """None if it has changed no weight, and nothing that follows one."""
        recorded, recording, memory = self._recorded, self.recorder.recording, self.recorder.memory
        self._cleanup.close()
        with plain_torch():
            sources = [node for node, _ in memory.sources()]
            recorded.owners = {
                node: self._owners[id(source)]
                for node in sources
                if id(source := info_of(node).source) in self._owners
            }
            following = _following(recording.graph, set(recorded.owners))
            written = memory.written_sources() | self._replaced(following)
        memory.release()
        recording.updates = {node: new for node, new in written.items() if _kind_of(node) != "gradient"}
        recording.outputs = [new for node, new in written.items() if _kind_of(node) == "gradient"]
        needed = needed_by(
            recording.graph, [*recording.outputs, *(new for new in written.values() if new in following)]
        )
        # A step counter is kept though it follows no weight: in 16 bits it stalls.
        recording.updates = {
            node: new
            for node, new in recording.updates.items()
            if node in needed or new in needed or type_of(node)[1] in ((), (1,))
        }
        if not needed:
            return None
        self._keep_tests_of(following, needed)
        return recorded

    def _identify(self, tensor: torch.Tensor) -> Source:
        with plain_torch():
            if not has_plain_values(tensor):
                return Source("unknown", f"a {type(tensor).__name__}")
            if weight := self._weights.at(tensor):
                source = Source("parameter", weight.name or "a weight", example_of(tensor, "parameter"))
            elif weight := self._weights.with_gradient_at(tensor):
                source = Source("gradient", f"{weight.name or 'weight'}.grad", _ends_of(tensor))
            else:
                name = name_in_frames(tensor, self._outermost) or "the optimizer's state"
                is_single = tensor.numel() == 1
                return Source(
                    "buffer" if is_single else "state",
                    name,
                    tensor.clone() if is_single else _ends_of(tensor),
                )
        self._owners[id(source)] = weight
        return source

    def _replaced(self, following: set[fx.Node]) -> dict[fx.Node, fx.Node]:
        """State that is assigned and not written to, as in `m[k] = 0.9 * m[k] + g`. The old one is dead."""
        memory = self.recorder.memory
        held = [
            (node, weakref.ref(storage))
            for node, each in memory.sources()
            if (storage := memory_of(each)) is not None
        ]
        written = memory.written_sources()
        memory.release()
        dead = {
            node
            for node, storage in held
            if storage() is None and _kind_of(node) != "gradient" and node not in written
        }
        alive = {node for _, node in memory.alive()} & following
        found: dict[fx.Node, fx.Node] = {}
        came_from: dict[fx.Node, fx.Node] = {node: node for node in dead}
        for node in self.recorder.recording.graph.nodes if dead else ():
            old = next((came_from[each] for each in node.all_input_nodes if each in came_from), None)
            if old is not None and old not in found and info_of(node).types[:1] == info_of(old).types[:1]:
                came_from[node] = old
                found |= {old: node} if node in alive else {}
        return found

    def _keep_tests_of(self, following: set[fx.Node], needed: set[fx.Node]) -> None:
        """A test of a norm can guard a hand-written update. One elsewhere, or of a loss, is logging."""
        recording, by_hand = self.recorder.recording, self._recorded.by_hand
        sites = (info_of(node).site for node in needed if not info_of(node).source)
        updating = {_function_of(site) for site in sites if site.frames in by_hand}

        def matters(node: fx.Node, site: Site) -> bool:
            return node in following and site.frames in by_hand and _function_of(site) in updating

        recording.branches = [each for each in recording.branches if matters(each.node, each.site)]
        recording.escapes = [each for each in recording.escapes if matters(each.node, each.site)]


class Updates:
    """Decides which updates to record: each line twice, as the first makes the state for the second."""

    def __init__(self, has_model: HasModel, outermost: FrameType | None, weights: Weights) -> None:
        self.recorded: list[RecordedUpdate] = []
        self.open: LiveUpdate | None = None
        self.gaps: dict[Unchecked, None] = {}
        self._start = partial(LiveUpdate, has_model, outermost, weights)
        self._weights, self._sites = weights, SiteFinder({}, outermost)
        self._times: Counter[Hashable] = Counter()
        self._in_open: set[Hashable] = set()

    def after_pass(self, kind: Hashable) -> None:
        self._record(kind)

    def on_op(self, args: Any) -> None:
        if self._weights.involve(tensors_among(*args)):
            self._record(self._sites.here().frames)
        if self.open and self.open.size > MOST_NODES:
            self.gaps[Unchecked("branch", f"all after the first {MOST_NODES:,} operations of an update")] = (
                None
            )
            self.close()

    def close(self) -> None:
        update, self.open = self.open, None
        if update is not None:
            self._times.update(self._in_open)
            self._in_open = set()
            self.recorded += filter(None, [update.close()])

    def _record(self, key: Hashable) -> None:
        if self.open is None and self._times[key] < _TIMES:
            if len(self.recorded) >= _MOST_UPDATES:
                self.gaps[Unchecked("branch", f"the kinds of update after the first {_MOST_UPDATES}")] = None
                return
            with without_function_modes():
                self.open = self._start()
        if self.open is not None:
            self._in_open.add(key)


def _following(graph: fx.Graph, sources: set[fx.Node]) -> set[fx.Node]:
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _kind_of(node: fx.Node) -> str | None:
    source = info_of(node).source
    return source.kind if source else None


def _function_of(site: Site) -> object:
    frame = site.frames[0] if site.frames else None
    return frame[0] if isinstance(frame, tuple) else frame


def _ends_of(tensor: torch.Tensor) -> torch.Tensor:
    """The least and greatest finite values. A scaler lets gradients overflow, and then skips the step."""
    if not tensor.numel() or tensor.is_complex() or tensor.layout is not torch.strided:
        return tensor.detach().clone()
    return torch.stack(torch.aminmax(tensor.detach())).nan_to_num(0, 0, 0)
