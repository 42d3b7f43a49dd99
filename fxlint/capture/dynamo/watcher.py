"""Noting the ops that run between dynamo's graphs, such as `nonzero` and the test of an `if`.

Dynamo can be configured to keep some of them in its graphs. That would change what gets compiled,
and Inductor cannot compile all that results. Watching changes nothing.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import nn

from fxlint.capture.core.assumption import telling
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.capture.dynamo.journal import Assumption, Backward, Export, GraphCall, Journal, OpCall, Seen, seen
from fxlint.sandbox.structure import modules_of, owned_tensors, tensors_in
from fxlint.source.sites import innermost_user_frame
from fxlint.torch_compat.dispatch import (
    base_of,
    leaves_with_paths,
    map_leaves,
    running_autograd_node,
    stepping_aside,
    without_modes,
)
from fxlint.torch_compat.dynamo import (
    PassiveDynamoMode,
    has_plain_values,
    is_seeding_backward,
    is_tracing,
    untraced,
)
from fxlint.torch_compat.patches import PerThread, Shared, replaced
from fxlint.torch_compat.training import is_data_parallelism

_LARGEST_COPY = 1 << 16
_HANDING_ON = (torch.ops.aten.view.default, torch.ops.aten.alias.default, torch.ops.aten._to_copy.default)
_TRUTH_TESTS = ("JUMP", "TO_BOOL", "UNARY_NOT")

_watcher: PerThread[Watcher | None] = PerThread(None)


class Watcher(PassiveDynamoMode):
    """A passive mode that adds the ops between graphs to a journal. It is slow, so few runs get one."""

    def __init__(self, journal: Journal, outermost: Any) -> None:
        """Sites go no further out than the frame `outermost`."""
        super().__init__()
        self._journal = journal
        journal.is_complete = True
        journal.owned_before = owned_tensors(journal.function)
        paths = {id(module): path for path, module in modules_of(journal.function).items()}
        self._sites = SiteFinder(paths, outermost)
        self._watching = ExitStack()
        self._met = journal.met
        self._inputs = [each for _, each in tensors_in([journal.args, journal.kwargs])]
        self._in_graph = self._is_parallel = False

    def start(self) -> None:
        self._watching.enter_context(telling(self._assumed))
        self._watching.enter_context(_noticing_exports())
        self._watching.enter_context(_watcher.set_to(self))
        self._watching.enter_context(self)

    def stop(self) -> None:
        self._watching.close()
        for _, tensor in tensors_in(self._journal.result):
            self._note_unseen_view(tensor)

    def note_export(self, tensor: torch.Tensor, how: str) -> None:
        if not (self._in_graph or is_tracing() or running_autograd_node() is not None):
            (sighting,) = self._keep_examples([tensor])
            self._journal.steps.append(Export(sighting, how, self._sites.here()))

    def note_call(self, graph: CompiledGraph, args: Sequence[Any]) -> GraphCall:
        self._keep_examples(args)
        return self._journal.note_call(graph, args)

    def followed_by(self, graph: CompiledGraph, args: Sequence[Any]) -> Journal:
        self._keep_examples(args)
        return self._journal.followed_by(graph, args)

    def call(self, graph: CompiledGraph, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        self._in_graph = True
        try:
            with stepping_aside(self):
                self._keep_examples(args)
                position = len(self._journal.steps)
                results = self._journal.call(graph, compiled, args)
        finally:
            self._in_graph = False
        step = self._journal.steps[position]
        assert isinstance(step, GraphCall)
        step.caller = self._sites.here()
        self._met.update({each.key: each for each in step.results if isinstance(each, Seen)})
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_graph or is_tracing() or running_autograd_node() is not None:
            return func(*args, **kwargs)
        if func is torch.ops.aten.ones_like.default and is_seeding_backward(sys._getframe()):
            self._journal.steps.append(Backward(Seen(args[0])))
            return func(*args, **kwargs)
        site, grad_enabled = self._sites.here(), torch.is_grad_enabled()
        if is_data_parallelism(sys._getframe()):
            self._is_parallel = True
            if not self._hands_on_data(func, args):
                return func(*args, **kwargs)
            # FSDP passes the arguments through an `autograd.Function` that does nothing to them.
            site, grad_enabled = (
                replace(site, in_custom_function=False),
                grad_enabled or site.in_custom_function,
            )
        seen_args, seen_kwargs = map_leaves(seen, (args, kwargs))
        step = OpCall(func, seen_args, seen_kwargs, site, grad_enabled)
        self._keep_examples([leaf for _, leaf in leaves_with_paths((args, kwargs))])
        self._journal.steps.append(step)
        result = func(*args, **kwargs)
        step.result = map_leaves(seen, result)
        step.is_truth_test = isinstance(result, bool) or (
            isinstance(result, int | float) and _is_truth_test()
        )
        self._met.update(
            {leaf.key: leaf for _, leaf in leaves_with_paths(step.result) if isinstance(leaf, Seen)}
        )
        return result

    def _hands_on_data(self, func: Any, args: Sequence[Any]) -> bool:
        """Whether DDP or FSDP is moving or casting the program's own data, and not parameters."""
        if func not in _HANDING_ON or isinstance(args[0], nn.Parameter):
            return False
        return Seen(args[0]).key in self._met or any(args[0] is each for each in self._inputs)

    def _assumed(self, tensor: torch.Tensor, low: float | None, high: float | None) -> None:
        if not (self._in_graph or is_tracing()):
            (sighting,) = self._keep_examples([tensor])
            self._journal.steps.append(Assumption(sighting, low, high, self._sites.here()))

    def _keep_examples(self, values: Sequence[Any]) -> list[Any]:
        """Keep the tensors that no step has made. The run may write to them before they are analysed."""
        sightings = [seen(value) for value in values]
        for value, sighting in zip(values, sightings, strict=True):
            if (
                isinstance(sighting, Seen)
                and sighting.key not in self._met
                and not self._note_unseen_view(value)
            ):
                self._met[sighting.key] = sighting
                with without_modes():
                    self._journal.examples[sighting.key] = self._example_of(value)
        return sightings

    def _note_unseen_view(self, tensor: torch.Tensor) -> bool:
        """`as_subclass` hides its op from modes. Dynamo calls it on each result that is of a subclass."""
        if type(tensor) is torch.Tensor or not has_plain_values(tensor):
            return False
        view, base = Seen(tensor), Seen(base_of(tensor))
        if view.key in self._met or base.key not in self._met or view.strides is None:
            return False
        is_whole = (view.shape, view.strides) == (base.shape, base.strides)
        op, *rest = (
            (torch.ops.aten.alias.default,)
            if is_whole
            else (torch.ops.aten.as_strided.default, view.shape, view.strides, tensor.storage_offset())
        )
        self._journal.steps.append(OpCall(op, (base, *rest), {}, self._sites.here(), True, view))
        self._met[view.key] = view
        return True

    def _example_of(self, tensor: torch.Tensor) -> torch.Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        # FSDP frees a parameter as soon as its layer has run.
        if not has_plain_values(tensor) or (is_parameter and not self._is_parallel):
            return tensor
        if tensor.numel() <= _LARGEST_COPY:
            return tensor.detach().clone()
        is_trained = is_parameter and tensor.requires_grad and tensor.is_floating_point()
        return torch.stack(torch.aminmax(tensor.detach())) if is_trained else tensor


def _noticed(name: str) -> tuple[Any, str, Any]:
    export = getattr(torch.Tensor, name)

    @wraps(export)
    def noticed(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if watcher := _watcher.value:
            watcher.note_export(tensor, f".{name}()")
        return export(tensor, *args, **kwargs)

    return torch.Tensor, name, untraced(noticed)


_noticing_exports = Shared(lambda: replaced(_noticed("numpy"), _noticed("tolist")))


def _is_truth_test() -> bool:
    """Whether the program is reading a tensor for an `if`, as opposed to a call such as `.item()`."""
    frame = innermost_user_frame()
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]] if frame else ""
    return any(word in instruction for word in _TRUTH_TESTS)
