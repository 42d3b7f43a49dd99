"""The recorder for a live run: each op runs once, as it was called, whatever becomes of the recording."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import get_gradient_edge

from fxlint.capture.core.decisions import TRUTH_TESTS
from fxlint.capture.core.graph import Source, info_of
from fxlint.capture.core.recorder import HasModel, Recorder, active_recorder, is_query
from fxlint.capture.core.results import is_opaque_call, listed
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.live.memory import WeakMemory
from fxlint.capture.live.reads import Reads
from fxlint.capture.live.sizes import SizesAside
from fxlint.sandbox.listener import listener
from fxlint.torch_compat.dispatch import (
    Op,
    OpInfo,
    describe,
    is_only_composite,
    is_plain_op,
    next_sequence_number,
    plain_torch,
    run_composite,
    running_autograd_node,
    sequence_number_of,
    tensors_among,
    written_by,
)

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "floor_divide", "remainder"}
_NOT_RUN, _RAISED = object(), object()


class LiveRecorder(Recorder):
    """A `Recorder` that leaves the program's values, gradients and errors exactly as they would be."""

    is_live = True
    memory_type, symbols_type = WeakMemory, SizesAside
    memory: WeakMemory
    symbols: SizesAside

    def __init__(
        self,
        has_model: HasModel,
        sites: SiteFinder,
        identify: Callable[[torch.Tensor], Source],
        cleanup: ExitStack,
    ) -> None:
        super().__init__(has_model, sites, identify, cleanup)
        self.reads = Reads(self)
        self.is_in_whole_derivative = False
        self._outcome: Any = _NOT_RUN
        cleanup.enter_context(listener.set_to(self))

    @property
    def is_recording(self) -> bool:
        # Checkpointing turns autograd on to run a forward pass again, wherever the backward pass is.
        return active_recorder() is self and (torch.is_grad_enabled() or not self.is_in_whole_derivative)

    def looking_away(self) -> AbstractContextManager[None]:
        return listener.set_to(None)

    def record_attention(
        self, compute: Callable[..., torch.Tensor], args: Sequence[Any], options: dict[str, Any] | None = None
    ) -> torch.Tensor:
        """One node in the graph, while autograd runs torch's own kernels for it."""
        first = next_sequence_number()
        with self.looking_away():
            result = compute(*args)
        query_sizes = self.symbols.sizes_of(args[0])
        self.symbols.note(result, query_sizes and (*query_sizes[:-1], result.shape[-1]))
        self.enter_op()
        with plain_torch():
            node = self.builder.call(
                "fxlint::attention", self._argument(args), self.symbols.type_of(result), options,
                gradient_inputs=self._with_gradient(args),
            )  # fmt: skip
            self.memory.bind(result, node)
        self._claim_sequence_numbers(node)
        if result.grad_fn is not None:
            with self.looking_away():
                _AttentionBackward(self, node, args[:4]).follow(result.grad_fn, first)
        return result

    def pass_over(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op that is no part of the step. What it writes to comes from outside afterwards."""
        self.forget_written(func, args, kwargs)
        with self.looking_away():
            return func(*args, **kwargs)

    def forget_written(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in written_by(describe(func), args, kwargs) if is_plain_op(func) else ():
            self.memory.forget(tensor)

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._decomposing:
            return super().__torch_dispatch__(func, types, args, kwargs)
        run = partial(func, *args, **kwargs)
        if not is_plain_op(func):
            return self._unrecorded(func, args, kwargs, run)
        if is_query(info := describe(func)):
            return run()
        if is_opaque_call(info, args, kwargs):
            return self._unrecorded(func, args, kwargs, run)
        is_composite = info.is_composite and not self._has_model(info.name, info.overload)
        if is_composite and is_only_composite(func):
            with self:
                return run_composite(func, *args, **kwargs)
        if info.name.startswith("_foreach_") and all(each.is_cpu for each in tensors_among(args)):
            return self._each(func, info, args, kwargs)
        self._outcome = _NOT_RUN
        try:
            if is_composite or info.name.startswith("_foreach_"):
                # Taken apart in Python, these could round in another way.
                self.enter_op()
                return self._record(func, info, args, kwargs)
            return super().__torch_dispatch__(func, types, args, kwargs)
        except Exception:
            if self._outcome is _RAISED:
                raise
            outcome = self._outcome
        finally:
            self._outcome = _NOT_RUN
        return self._unrecorded(func, args, kwargs, run if outcome is _NOT_RUN else lambda: outcome)

    def run_higher_order(self, op: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        return run()  # The session's mode is given these ops too.

    def _node_of_carrier(self, tensor: torch.Tensor) -> fx.Node:
        return self.node_of(self.symbols.plain(tensor))

    def _on_symbol(self, expr: Any, example: Any) -> Any:
        return example  # Only torch's formulas for shapes ever see a symbol.

    def _before_writing(self, written: list[torch.Tensor]) -> None:
        for tensor in written:  # What a live program writes stays written.
            self.node_of(tensor)

    def _each(self, func: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """On a CPU, the kernel of a foreach op is a loop over ordinary ops."""
        with self:
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

    def _call(self, func: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        self._outcome = _RAISED
        with self.looking_away():
            self._outcome = func(*self.symbols.plain(args), **kwargs)
        return self._outcome

    def _record(self, func: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        context = self.builder.context
        if (
            info.name in _ARITHMETIC
            and self.symbols.in_use
            and not self._decomposing
            and "phase" not in context
        ):
            args = [self._symbolic(arg) for arg in args]
            self.builder.context = context
        return super()._record(func, info, args, kwargs)

    def _symbolic(self, operand: Any) -> Any:
        """A number as the formula that it came from, if the op still gets the very same number."""
        formula = self.reads.operand(operand, self.builder.context["site"])
        return formula if type(self.symbols.plain(formula)) is type(operand) else operand

    def _run(self, func: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        symbols, site = self.symbols, self.builder.context["site"]
        result = func(*symbols.plain(args), **kwargs) if self._decomposing else self._call(func, args, kwargs)
        if running_autograd_node() is not None or info.in_place or info.out_names:
            return result
        if not (symbols.has_dynamic_shape(func, args, kwargs) or symbols.any_in(args)):
            return result
        results, is_followed = listed(result), not info.changes_metadata
        if is_followed:
            try:
                with self.looking_away():
                    symbols.follow(func, args, kwargs, results)
            except Exception:  # Torch has no symbolic formula for this op's shapes.
                is_followed = False
        else:
            symbols.note(args[0], None)
        if sizes := symbols.sizes_of(results[0]):
            self.reads.note_sizes(sizes, site)
        elif not is_followed or info.name in ("view", "_unsafe_view"):
            self.decisions.escape(self.node_of(tensors_among(args)[0]), f"the size of {info.name}'s result")
        return result

    def _decomposed(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[fx.Node | None] | None:
        # It runs besides the op itself, and so must draw no random numbers.
        return None if info.is_random else super()._decomposed(info, self.symbols.plain(args), kwargs)

    def _read_value(self, func: Op, args: Any, kwargs: Any) -> Any:
        if self._decomposing:
            return super()._read_value(func, args, kwargs)
        nodes = [self.node_of(each) for each in tensors_among(args)]
        value = self._call(func, args, kwargs)
        if len(nodes) > 1 or isinstance(value, bool) or self.decisions.torch_call in TRUTH_TESTS:
            self.decisions.on_value(nodes, value, is_exact=describe(func).name == "equal")
        elif info_of(nodes[0]).varies:
            is_copy = isinstance(value, float) and self._with_gradient(args)
            node = self.decisions.copied_out(nodes[0]) if is_copy else nodes[0]
            self.reads.number_read(node, value, self.builder.context["site"])
        return value


class _AttentionBackward:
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
