"""Attention as one node of the graph, while autograd runs torch's own kernels for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.autograd.graph import get_gradient_edge

from fxlint.torch_compat.dispatch import next_sequence_number
from fxlint.torch_compat.live import sequence_number_of

if TYPE_CHECKING:
    from fxlint.capture.live.recorder import LiveRecorder


def record_attention(
    recorder: LiveRecorder,
    compute: Callable[..., torch.Tensor],
    args: Sequence[Any],
    options: dict[str, Any] | None,
) -> torch.Tensor:
    first = next_sequence_number()
    with recorder.looking_away():
        result = compute(*args)
    query_sizes = recorder.symbols.sizes_of(args[0])
    recorder.symbols.note(result, query_sizes and (*query_sizes[:-1], result.shape[-1]))
    node = recorder.add_whole("fxlint::attention", args, result, options)
    if result.grad_fn is not None:
        with recorder.looking_away():
            _Backward(recorder, node, args[:4]).follow(result.grad_fn, first)
    return result


class _Backward:
    """Hooks on the autograd nodes of one attention. They change no gradient, and hold no tensor."""

    def __init__(self, recorder: LiveRecorder, forward: fx.Node, inputs: Sequence[Any]) -> None:
        self._recorder, self._forward = weakref.ref(recorder), forward
        self._types = [None if each is None else recorder.symbols.type_of(each) for each in inputs]
        self._edges = [
            get_gradient_edge(each)[:2] if each is not None and each.requires_grad else None
            for each in inputs
        ]
        self._node: fx.Node | None = None

    def follow(self, last: Any, first_number: int) -> None:
        last.register_prehook(self._start)
        for step in _nodes_from(last, first_number):
            # One tensor can be query, key and value at once. Each of its edges then takes the next role.
            roles = [self._take_role(edge) for edge in step.next_functions]
            step.register_prehook(self._look_away)
            step.register_hook(partial(self._look_again, roles))
        self._edges = []

    def _take_role(self, edge: tuple[Any, int]) -> int | None:
        roles = [role for role, each in enumerate(self._edges) if each == edge]
        if len(roles) > 1:
            self._edges[roles[0]] = None
        return roles[0] if roles else None

    def _start(self, gradients: Sequence[Any]) -> None:
        self._node = None
        if (recorder := self._recorder()) and recorder.is_recording and gradients[0] is not None:
            recorder.enter_op()
            args = (recorder.node_of(gradients[0]), *self._forward.args)
            self._node = recorder.builder.call(
                "fxlint::attention_backward", args, list(self._types), is_derivative=True
            )

    def _look_away(self, _: Sequence[Any]) -> None:
        if (recorder := self._recorder()) and self._node:
            recorder.is_in_whole_derivative = True

    def _look_again(self, roles: Sequence[int | None], gradients: Sequence[Any], _: Sequence[Any]) -> None:
        if not ((recorder := self._recorder()) and self._node):
            return
        recorder.is_in_whole_derivative = False
        for role, gradient in zip(roles, gradients, strict=True):
            if role is not None and gradient is not None:
                recorder.memory.forget(gradient)
                recorder.memory.bind(gradient, recorder.builder.result(self._node, role))


def _nodes_from(last: Any, first_number: int) -> Iterator[Any]:
    found = [last]
    for node in found:
        yield node
        for earlier, _ in node.next_functions:
            number = sequence_number_of(earlier)
            if number is not None and number >= first_number and earlier not in found:
                found.append(earlier)
