"""The steps of one run of a compiled function: its graphs, and the ops that dynamo left between them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import version_of


class Seen:
    """A weak reference to a tensor, with its type and version at one moment."""

    __slots__ = ("device", "dtype", "is_nested", "reference", "requires_grad", "shape", "strides", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.reference = weakref.ref(tensor)
        self.version = version_of(tensor)
        self.is_nested = tensor.is_nested
        is_plain = tensor.layout is torch.strided and not self.is_nested
        self.shape = () if self.is_nested else tensor.shape
        self.strides = tensor.stride() if is_plain else None
        self.dtype, self.device, self.requires_grad = tensor.dtype, tensor.device, tensor.requires_grad

    @property
    def key(self) -> int:
        """Python keeps one plain weak reference to an object, so this outlasts the tensor, unlike its id."""
        return id(self.reference)


def seen(value: Any) -> Any:
    return Seen(value) if isinstance(value, torch.Tensor) else value


@dataclass
class GraphCall:
    graph: CompiledGraph
    args: list[Any]
    """Numbers, parameters and buffers as they are, and a `Seen` for each other tensor."""
    caller: Site | None = None
    results: Sequence[Any] = ()
    versions_after: Sequence[int] = ()
    """The versions of `graph.passing`, which the graph may have written to."""
    condition: torch.Tensor | None = None
    """The result that `graph.test` names."""
    is_compiled: bool = True

    @staticmethod
    def of(graph: CompiledGraph, args: Sequence[Any]) -> GraphCall:
        step = GraphCall(graph, list(args))
        for position in graph.passing:
            step.args[position] = Seen(args[position])
        return step


@dataclass
class OpCall:
    op: Any
    args: Any
    kwargs: Mapping[str, Any]
    site: Site
    grad_enabled: bool
    result: Any = None
    is_truth_test: bool = False


class Assumption(NamedTuple):
    """A call of `fxlint.assume` outside any graph."""

    tensor: Seen
    low: float | None
    high: float | None
    site: Site


class Export(NamedTuple):
    """A tensor leaves for NumPy or a list."""

    tensor: Seen
    how: str
    site: Site


class Backward(NamedTuple):
    """The compiled function itself starts a backward pass."""

    root: Seen


JournalEntry = GraphCall | OpCall | Assumption | Export | Backward


@dataclass
class Journal:
    """The graph calls and ops of one run of a compiled function, in order."""

    function: Callable[..., Any] | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_complete: bool = False
    """Whether it has the ops between the graphs too."""
    steps: list[JournalEntry] = field(default_factory=list)
    result: Any = None
    has_new_graph: bool = False
    met: dict[int, Seen] = field(default_factory=dict)
    """In a complete journal, every tensor so far. Holding them keeps their keys unique."""
    examples: dict[int, torch.Tensor] = field(default_factory=dict)
    """By `Seen.key`, the tensors from before the run, with the values that they had then."""
    owned_before: dict[str, torch.Tensor] | None = None
    """The tensors of the function's modules when it started."""

    def call(self, graph: CompiledGraph, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Run a graph. This is all that a warm run pays for, so it touches no parameter and no value."""
        step = self.note_call(graph, args)
        results = compiled(*args)
        step.results = [seen(each) for each in results]
        step.versions_after = [version_of(args[position]) for position in graph.passing]
        if graph.test is not None:
            step.condition = results[graph.test[0]]
        return results

    def note_call(self, graph: CompiledGraph, args: Sequence[Any]) -> GraphCall:
        step = GraphCall.of(graph, args)
        self.steps.append(step)
        if not graph.has_run:
            graph.has_run = self.has_new_graph = True
        return step

    def followed_by(self, graph: CompiledGraph, args: Sequence[Any]) -> Journal:
        """The run so far, and then a graph that has yet to run."""
        return replace(self, steps=[*self.steps, GraphCall.of(graph, args)])

    def outline(self) -> tuple[Hashable, ...]:
        """Equal for two runs that took the same way through the same graphs."""
        return tuple(
            weakref.ref(step.graph) if isinstance(step, GraphCall) else step.op
            for step in self.steps
            if isinstance(step, GraphCall) or (isinstance(step, OpCall) and not step.is_truth_test)
        )
