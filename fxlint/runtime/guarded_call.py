"""One call of a guarded function: the flags that its passes leave on the device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fxlint.runtime.buffers import Snapshot
from fxlint.runtime.readings import Reading, Survey, keep, surveyed
from fxlint.runtime.rewrite import Check
from fxlint.torch_compat.dispatch import base_of, version_of, without_modes
from fxlint.torch_compat.dynamo import has_plain_values, untraced

Gradients = Sequence[torch.Tensor | None]


class CheckFlags(NamedTuple):
    checks: Sequence[Check]
    reading: Reading
    module: str | None = None
    """The module around the graph, which the same graph does not always have."""


class Pass:
    """What a forward or a backward pass has left to be read."""

    __slots__ = ("flags", "results")

    def __init__(self) -> None:
        self.flags: list[CheckFlags] = []
        self.results: list[Survey] = []
        """The outputs and written buffers, or the gradients of the inputs and parameters."""

    def readings(self) -> list[Reading]:
        return [each.reading for each in self.flags] + [each.reading for each in self.results]


class Sources(NamedTuple):
    """What a call was given."""

    inputs: list[Survey]
    parameters: list[Survey]
    buffers: list[Survey]


class GraphRun(NamedTuple):
    """One run of a compiled graph, as far as its backward pass must know of it."""

    checks: Sequence[Check]
    module: str | None
    tapped: Sequence[object] | None
    """The ids of the arguments whose gradients the graph checks itself. None if it has no probe."""
    untapped: Mapping[int, int]
    """The ids of the other leaves, by position among the gradients."""


class _Loss(NamedTuple):
    """A result that its graph has checked. It gets a name in that survey if it turns out to be an output."""

    tensor: torch.Tensor
    version: int
    names: list[object]
    position: int


class GuardedCall:
    """The check flags and readings of one call, from its forward pass to the end of its backward pass."""

    # Most calls keep these, and setting each would slow a short step.
    sources: Sources | None = None
    """Set at once if the flags are read later, when the inputs are gone and the weights have changed."""
    batch: dict[str, Any] | None = None
    snapshot: Snapshot | None = None
    numbers: Mapping[str, float] = {}
    """The outputs that are Python numbers, and not finite."""
    read_out: Sequence[torch.Tensor] = ()
    """Until the call ends: the results of the graphs after which Python has read a number."""
    read_out_surveys: Sequence[Survey] = ()
    ddp: Any = None
    scaling: Any = None
    """The latest loss scaling when the call began."""
    scaler: Any = None
    """The `GradScaler` that has scaled its loss."""
    has_graphs = has_failed = False
    is_unread = False
    """Whether its backward pass has ended without a read."""
    hooks = 0
    """How many autograd hooks it has registered."""
    _kept_inputs: Sequence[Survey] = ()
    _kept_seeds: Sequence[Survey] = ()

    def __init__(
        self, number: int, inputs: Mapping[str, torch.Tensor], on_backward: Callable[[GuardedCall], None]
    ) -> None:
        """`on_backward` is called whenever the backward pass comes to a part of this step."""
        self.number = number
        self.forward, self.backward = Pass(), Pass()
        self.given = {id(tensor): (name, tensor, version_of(tensor)) for name, tensor in inputs.items()}
        self._on_backward = on_backward
        self._seeds: dict[str, torch.Tensor] = {}
        self._nodes: dict[Any, dict[str, int]] = {}
        """Until the call ends: for each graph's autograd node, which of its results are outputs."""
        self._losses: dict[int, _Loss] = {}
        """By id, until the call ends."""
        self._handles: list[Any] = []
        self._followed: set[int] = set()

    def inputs(self) -> dict[str, torch.Tensor]:
        """The input tensors that nothing has written to since the call began."""
        return {name: each for name, each, version in self.given.values() if version_of(each) == version}

    def buffers_before(self) -> dict[str, torch.Tensor]:
        return {slot.name: copy for slot, copy in self.snapshot.copies().items()} if self.snapshot else {}

    def input_surveys(self) -> list[Survey]:
        return list(self._kept_inputs) or surveyed(self.inputs())

    def seed_surveys(self) -> list[Survey]:
        """Of the gradients that arrived at the outputs."""
        return [*self._kept_seeds, *surveyed(self._seeds, signed=False)]

    def readings(self) -> list[Reading]:
        return self.forward.readings() + self.backward.readings()

    def looks_clean(self) -> bool:
        """Once read. This spares most steps the search for a fault."""
        for flags in self.forward.flags:
            if any(flags.reading.values):
                return False
        for survey in self.forward.results + self.backward.results:
            if not math.isfinite(sum(survey.reading.values)):
                return False
        return not self.numbers

    def keep_for_later(self) -> None:
        """The backward pass has ended and is not read yet. Survey what `release` lets go of."""
        self._kept_seeds, self.is_unread = self.seed_surveys(), True
        if self.sources is None:
            self._kept_inputs = self.input_surveys()
        keep(self.backward.readings() + [each.reading for each in (*self._kept_seeds, *self._kept_inputs)])

    def release(self) -> None:
        """A loss that is kept for logging keeps its step alive, and must not keep the batch."""
        self.given, self._seeds = {}, {}
        if not self.is_unread:
            self.snapshot = None

    def forget_backward(self) -> None:
        """A graph that is retained may be differentiated again."""
        self.backward, self._kept_seeds = Pass(), ()
        if self.is_unread:
            self.is_unread, self.snapshot = False, None

    def follow_gradients(self, tensors: Mapping[Any, torch.Tensor]) -> None:
        """Check the gradients of tensors that outlive the step, and so must not keep it alive."""
        step = weakref.ref(self)
        handles = [
            tensor.register_hook(partial(_run_hook, step, GuardedCall._note_result, name))  # type: ignore[no-untyped-call,unused-ignore]
            for name, tensor in tensors.items()
            if tensor.requires_grad and id(tensor) not in self._followed
        ]
        if handles:
            weakref.finalize(self, _remove, handles)
            self._handles += handles
            self.hooks += len(handles)
            self._followed.update(map(id, tensors.values()))

    def stop_following(self) -> None:
        if self._handles:
            _remove(self._handles)
            self._followed.clear()

    def follow_graph(self, node: Any, run: GraphRun) -> None:
        """`node` runs the backward graph. Its gradients are this rank's own: DDP has yet to average them."""
        outputs = self._nodes[node] = {}
        self.hooks += 1
        node.register_hook(partial(_run_hook, lambda: self, GuardedCall._note_graph, run, outputs))

    def note_flags(self, flags: CheckFlags, losses: Sequence[torch.Tensor]) -> None:
        """The reading ends with a flag for each of `losses`, which may turn out to be outputs."""
        self.forward.flags.append(flags)
        if losses:
            names: list[object] = [None] * len(losses)
            self.forward.results.append(Survey(names, flags.reading, len(flags.checks)))
            for position, loss in enumerate(losses):
                self._losses[id(loss)] = _Loss(loss, version_of(loss), names, position)

    def survey_outputs(self, outputs: Mapping[str, torch.Tensor]) -> None:
        others = {}
        for name, tensor in outputs.items():
            loss = self._losses.get(id(tensor))
            if loss is not None and version_of(tensor) == loss.version:
                loss.names[loss.position] = name
            else:
                others[name] = tensor
        if others:
            self.forward.results += surveyed(others)

    def follow_outputs(self, outputs: Mapping[str, torch.Tensor]) -> bool:
        """Whether a backward pass can follow. The call has ended."""
        nodes, is_differentiable = self._nodes, False
        self._nodes, self._losses, self.read_out = {}, {}, ()
        for name, tensor in outputs.items():
            # Such as a policy's `log_std.expand(...)`, whose gradient passes through no graph.
            if tensor.grad_fn not in nodes and isinstance(weight := base_of(tensor), nn.Parameter):
                self.follow_gradients({id(weight): weight} if torch.is_grad_enabled() else {})
                is_differentiable |= tensor.requires_grad and torch.is_grad_enabled()
            if (node := tensor.grad_fn) is not None:
                is_differentiable = True
                if node in nodes:
                    nodes[node][name] = tensor.output_nr
                else:
                    self.hooks += 1
                    tensor.register_hook(partial(_run_hook, lambda: self, GuardedCall._note_seed, name))  # type: ignore[no-untyped-call,unused-ignore]
        return is_differentiable

    def _note_graph(
        self, run: GraphRun, outputs: Mapping[str, int], gradients: Gradients, seeds: Gradients
    ) -> Gradients | None:
        for name, position in outputs.items():
            self._note_seed(name, seeds[position])
        if run.tapped is not None and (flags := gradients[-1]) is not None and has_plain_values(flags):
            reading = Reading(flags.detach() if flags.requires_grad else flags)
            self.backward.flags.append(CheckFlags(run.checks, reading, run.module))
            self.backward.results.append(Survey(run.tapped, reading, 2 * len(run.checks)))
        if run.untapped:
            others = {
                key: gradient
                for position, key in run.untapped.items()
                if key not in self._followed and (gradient := gradients[position]) is not None
            }
            self.backward.results += surveyed(others, signed=False)
        return None if run.tapped is None else (*gradients[:-1], None)  # Nothing must pile up in the probe.

    def _note_result(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.backward.results += surveyed({name: gradient}, signed=False)

    def _note_seed(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._seeds[name] = gradient


@untraced
def _run_hook(find: Callable[[], GuardedCall | None], note: Callable[..., Any], *args: Any) -> Any:
    if (step := find()) is None:
        return None
    with without_modes():
        gradients = note(step, *args)
        step._on_backward(step)
    return gradients


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
