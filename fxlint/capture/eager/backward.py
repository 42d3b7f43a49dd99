"""Recording the backward pass, and finding the op at which it raises."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.graph import BackwardError, Recording, info_of
from fxlint.capture.core.recorder import Recorder
from fxlint.finding import Unchecked
from fxlint.sandbox.passes import gradients_of
from fxlint.source.sites import Site, is_raised_by_fxlint, raised_at
from fxlint.torch_compat.dispatch import has_hook_after_accumulation, sequence_number_of


def record_backward(
    recorder: Recorder, outputs: list[torch.Tensor], leaves: dict[fx.Node, torch.Tensor]
) -> dict[fx.Node, torch.Tensor | None]:
    """The gradient of each leaf, for any finite gradient of the outputs."""
    if any(map(has_hook_after_accumulation, leaves.values())):  # It may well step an optimizer.
        recorder.recording.unchecked.append(Unchecked("op", "the hooks that run once `.grad` is accumulated"))
    with recorder.running(), recorder.decisions.inside_torch():
        seeds = [recorder.add_seed(torch.ones_like(output)) for output in outputs]
        return dict(zip(leaves, gradients_of(outputs, list(leaves.values()), seeds), strict=True))


def is_after_own_backward(recording: Recording, error: Exception) -> bool:
    """Whether the graph is gone because the program called `backward` itself, as a training step does."""
    return "a second time" in str(error) and any(each.kind == "gradient" for each in recording.side_results)


def note_failure(
    recorder: Recorder, error: Exception, outputs: list[torch.Tensor], leaves: list[torch.Tensor]
) -> None:
    recording, message = recorder.recording, str(error).partition("\n")[0].partition(" Hint: ")[0]
    # A metric that is returned beside the loss need not be differentiable.
    losses = [each for each in outputs if not each.dim()] or outputs
    node = None if recording.forced else _failing_node(recorder, losses, leaves)
    site = info_of(node).site if node else Site()
    if (location := raised_at(error.__traceback__)) is not None:
        site = Site((location,), site.module)
    detail = f"the backward pass, which raised {type(error).__name__}: {message}"
    recording.unchecked.append(Unchecked.at(site.location, "op", detail))
    if node is not None:
        recording.backward_error = BackwardError(
            type(error).__name__,
            message,
            node,
            site,
            is_raised_by_fxlint(error),
            recorder.memory.overwritten_by,
        )


def _failing_node(recorder: Recorder, outputs: list[torch.Tensor], leaves: list[torch.Tensor]) -> Any:
    """Run the backward pass again, to see which op's derivative it does not get past."""
    entered: list[Any] = []
    with contextlib.ExitStack() as hooks:
        for step in autograd_nodes(outputs):
            hooks.callback(step.register_prehook(partial(lambda step, _: entered.append(step), step)).remove)
        try:
            gradients_of(outputs, leaves, [torch.ones_like(each) for each in outputs])
        except Exception as error:  # It is the error that the caller has already.
            if entered and type(entered[-1]).__name__ == "NotImplemented":  # Such a node has no number.
                nodes = (each for each in recorder.recording.graph.nodes if info_of(each).gradient_inputs)
                return next((each for each in nodes if f"::{info_of(each).name} " in str(error)), None)
            numbers = (sequence_number_of(step) for step in reversed(entered))
            return next((recorder.forward_node(each) for each in numbers if each is not None), None)
    return None


def autograd_nodes(outputs: Sequence[torch.Tensor]) -> Iterator[Any]:
    return _nodes_from(each.grad_fn for each in outputs if each.grad_fn is not None)


def _nodes_from(steps: Iterable[Any]) -> Iterator[Any]:
    found = list(dict.fromkeys(steps))
    seen = set(found)
    for step in found:
        yield step
        earlier = [each for each, _ in step.next_functions if each is not None and each not in seen]
        found += dict.fromkeys(earlier)
        seen.update(earlier)


def have_no_derivative(outputs: Sequence[torch.Tensor], leaves: Iterable[torch.Tensor]) -> bool:
    """Whether each output depends on each leaf through an op without a derivative, such as `_scaled_mm`."""

    def blocked(output: torch.Tensor) -> set[int]:
        ends = (step for step in autograd_nodes([output]) if type(step).__name__ == "NotImplemented")
        return {id(step.variable) for step in _nodes_from(ends) if hasattr(step, "variable")}

    wanted = set(map(id, leaves))
    return all(wanted <= blocked(each) for each in outputs)


def trains_anything(output: torch.Tensor, besides: Collection[int]) -> bool:
    """Whether an output has a gradient for any leaf but those with these ids."""
    leaves = (getattr(step, "variable", None) for step in autograd_nodes([output]))
    return output.is_leaf or any(leaf is not None and id(leaf) not in besides for leaf in leaves)
