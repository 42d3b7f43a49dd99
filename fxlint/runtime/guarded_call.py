"""One call of a guarded function: the flags that its passes leave on the device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxlint.runtime.readings import Reading, Survey
from fxlint.runtime.rewrite import Check
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import version_of, without_modes
from fxlint.torch_compat.dynamo import untraced

Hook = Callable[..., None]


@dataclass
class CheckFlags:
    checks: Sequence[Check]
    reading: Reading
    caller: Site
    """The module around the graph, which the same graph does not always have."""


@dataclass
class Pass:
    flags: list[CheckFlags] = field(default_factory=list)
    results: list[Survey] = field(default_factory=list)
    """The outputs, or the gradients of the inputs and parameters."""
    seeds: list[Survey] = field(default_factory=list)
    """The gradients that arrived at the outputs."""
    scaler: Any = None
    """The `GradScaler` that scaled the loss."""

    def readings(self) -> Iterator[Reading]:
        yield from (each.reading for each in self.flags)
        yield from (reading for survey in (*self.results, *self.seeds) for reading in survey.readings)


@dataclass
class Sources:
    inputs: Survey
    parameters: Survey
    buffers: Survey

    def readings(self) -> list[Reading]:
        return [*self.inputs.readings, *self.parameters.readings, *self.buffers.readings]


class GuardedCall:
    """The check flags and readings of one call, from its forward pass to the end of its backward pass."""

    def __init__(
        self, number: int, inputs: Mapping[str, torch.Tensor], on_backward: Callable[[GuardedCall], None]
    ) -> None:
        """`on_backward` is called whenever the backward pass comes to a part of this step."""
        self.number = number
        self.forward, self.backward = Pass(), Pass()
        self.sources: Sources | None = None
        """Set at once if the flags are read later, when the inputs are gone and the weights have changed."""
        self.batch: dict[str, Any] | None = None
        self.has_graphs = self.has_failed = False
        self.ddp: Any = None
        self._inputs = {name: (tensor, version_of(tensor)) for name, tensor in inputs.items()}
        self._on_backward = on_backward
        self._handles: list[Any] = []
        self._followed: set[int] = set()

    def inputs(self) -> dict[str, torch.Tensor]:
        """The input tensors that nothing has written to since the call began."""
        return {name: each for name, (each, version) in self._inputs.items() if version_of(each) == version}

    def release(self) -> None:
        """A loss that is kept for logging keeps its step alive, and must not keep the batch."""
        self._inputs = {}

    def forget_backward(self) -> None:
        """A graph that is retained may be differentiated again."""
        self.backward = Pass()

    def follow_gradients(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Check the gradients of tensors that outlive the step, and so must not keep it alive."""
        step = weakref.ref(self)
        handles = [
            tensor.register_hook(_hook(step, GuardedCall._note_result, name))  # type: ignore[no-untyped-call,unused-ignore]
            for name, tensor in tensors.items()
            if tensor.requires_grad
        ]
        if handles:
            weakref.finalize(self, _remove, handles)
            self._handles += handles
            self._followed.update(map(id, tensors.values()))

    def stop_following(self) -> None:
        _remove(self._handles)
        self._followed.clear()

    def follow_outputs(self, outputs: Mapping[str, torch.Tensor]) -> bool:
        """Whether a backward pass can follow."""
        differentiable = {name: each for name, each in outputs.items() if each.grad_fn is not None}
        for name, tensor in differentiable.items():
            tensor.register_hook(_hook(lambda: self, GuardedCall._note_seed, name))  # type: ignore[no-untyped-call,unused-ignore]
        return bool(differentiable)

    def follow_graph(
        self, node: Any, checks: Sequence[Check], probe: torch.Tensor | None, caller: Site
    ) -> None:
        """`node` runs the backward graph. Its gradients are this rank's own: DDP has yet to average them."""
        leaves = [getattr(earlier, "variable", None) for earlier, _ in node.next_functions]

        def note(step: GuardedCall, _: object, gradients: Sequence[torch.Tensor | None], *more: Any) -> None:
            results: dict[object, torch.Tensor] = {}
            for leaf, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None and leaf is not None:
                    if leaf is probe:
                        step.backward.flags.append(CheckFlags(checks, Reading(gradient.detach()), caller))
                    elif id(leaf) not in step._followed:
                        results[id(leaf)] = gradient
            step.backward.results.append(Survey(results, signed=False))

        node.register_hook(_hook(lambda: self, note, None))

    def _note_result(self, name: object, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.backward.results.append(Survey({name: gradient}, signed=False))

    def _note_seed(self, name: object, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.backward.seeds.append(Survey({name: gradient}, signed=False))


def _hook(find: Callable[[], GuardedCall | None], note: Hook, name: object) -> Hook:
    return lambda *gradients: _run_hook(find(), note, name, gradients)


@untraced
def _run_hook(step: GuardedCall | None, note: Hook, name: object, gradients: Sequence[Any]) -> None:
    if step is not None:
        with without_modes():
            step._on_backward(step)
            note(step, name, *gradients)


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
