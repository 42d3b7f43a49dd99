"""The result of capture: an FX graph, and what the analysis needs to know about its nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import sympy
import torch
from torch import fx

from fxlint.capture.core.program import Declaration
from fxlint.domain.dtypes import DType
from fxlint.domain.sizes import Shape
from fxlint.finding import Phase, Unchecked
from fxlint.sandbox.weightless.costs import Allowance
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.source.sites import Site

Type = tuple[DType, Shape]
SourceKind = Literal[
    "input",
    "parameter",
    "frozen",
    "buffer",
    "literal",
    "seed",
    "size",
    "draw",
    "unknown",
    "gradient",
    "state",
]
"""`frozen` is a parameter that is not trained; `seed` is the gradient that starts the backward pass;
`draw` is a random number that torch did not draw. `gradient` and `state` enter an update, and
their example holds only their least and greatest value."""


@dataclass(frozen=True)
class ZeroGradient:
    cause: str
    unfillable: frozenset[int]
    """The axes that the zeros cannot fill."""


@dataclass
class Source:
    """A value that enters the graph from outside."""

    kind: SourceKind
    name: str
    example: torch.Tensor | None = None
    declared: Declaration | None = None
    allocated_at: Site | None = None
    """Set if the tensor's memory was never initialised."""
    gradient_is_assumed: bool = False
    """Whether it carries gradient though the program does not say so."""
    is_built_in_python: bool = False
    """Whether the program made this input itself, from a NumPy array or a list."""
    zeros: tuple[ZeroGradient, ...] = ()
    """For a gradient, the ways in which its backward pass can make it 0."""


def state_kind(tensor: torch.Tensor) -> SourceKind:
    """The kind of source for a tensor that the model holds."""
    if tensor.requires_grad:
        return "parameter"
    return "frozen" if isinstance(tensor, torch.nn.Parameter) else "buffer"


@dataclass
class NodeInfo:
    name: str
    overload: str
    types: Sequence[Type | None]
    site: Site
    has_many_results: bool = False
    source: Source | None = None
    symbol: sympy.Symbol | None = None
    """The symbol by which shapes refer to this node's value."""
    phase: Phase = "forward"
    forward: fx.Node | None = None
    """For a node of the backward pass, the node whose derivative it helps to compute."""
    is_derivative: bool = False
    """Part of one of torch's own derivative formulas, as opposed to code that someone wrote."""
    decomposed_from: str | None = None
    called_as: str | None = None
    """The torch function that the program called, such as `half` or `linear`."""
    listed_as: str | None = None
    """For an op that was not followed, what the report lists as unchecked."""
    matmul_precision: str = "ieee"
    """Torch's setting for float32 matrix products when the op ran."""
    gradient_inputs: tuple[fx.Node, ...] = ()
    """The arguments that carried gradient when the op ran."""
    leaves_autograd: bool = False
    """Whether the node copies a value out through Python, as `.item()` does, and so has no slope."""
    varies: bool = True
    """False if it depends on nothing but literals."""
    is_made_up: bool = False
    """Whether its value on the example is not real, since it is or comes from a weightless tensor."""
    raised: bool = False
    abandoned: bool = False
    """Part of a decomposition that failed half way."""


def info_of(node: fx.Node) -> NodeInfo:
    info: NodeInfo = node.meta["fxlint"]
    return info


def source_name(node: fx.Node) -> str | None:
    return source.name if (source := info_of(node).source) else None


@dataclass(frozen=True)
class Branch:
    """A Python decision on a tensor's value."""

    node: fx.Node
    """The `fxlint::branch` node, whose arguments are the condition and the outcome."""
    outcome: bool
    site: Site
    is_check: bool
    """Whether the program raises on the other side."""


@dataclass(frozen=True)
class Escape:
    """A value that left for plain Python, where capture cannot follow it."""

    node: fx.Node
    detail: str
    site: Site


@dataclass(frozen=True)
class BackwardError:
    """What the example's backward pass raised."""

    kind: str
    message: str
    node: fx.Node
    """The op whose derivative was being computed."""
    site: Site
    may_be_ours: bool
    """Whether the error arose inside fxlint, and so need not happen in a plain run."""
    overwritten_by: Mapping[fx.Node, fx.Node]
    """The in-place op that replaced each value, where one did."""


@dataclass(frozen=True)
class SideResult:
    """A value that leaves the program other than as a returned tensor, or in its state."""

    kind: Literal["output", "gradient", "state"]
    name: str
    node: fx.Node


@dataclass(frozen=True, eq=False)
class Iteration:
    """One of a series of calls of a stateful program, identified by the state that it starts from."""

    history: tuple[tuple[Iteration, tuple[bool, ...]], ...] = ()
    """The earlier calls, each with the outcomes of its branches."""
    differences: frozenset[tuple[str, Hashable]] = frozenset()
    """By path, how the state differs from the first call's, apart from the values in its tensors."""

    def after(self, recording: Recording, differences: frozenset[tuple[str, Hashable]]) -> Iteration:
        outcomes = tuple(branch.outcome for branch in recording.branches)
        return Iteration((*self.history, (self, outcomes)), differences)


FIRST_STEP = Iteration()


@dataclass
class Recording:
    """One path through a program."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    outputs: list[fx.Node] = field(default_factory=list)
    differentiable_outputs: list[fx.Node] = field(default_factory=list)
    gradients: dict[fx.Node, fx.Node | None] = field(default_factory=dict)
    """The gradient of each source that requires one."""
    optional_gradients: dict[fx.Node, fx.Node | None] = field(default_factory=dict)
    """The gradients of the other float inputs, needed where the program is a layer of a larger model."""
    updates: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """The value that each buffer or parameter written by the program has afterwards."""
    assigned: dict[str, fx.Node] = field(default_factory=dict)
    """By path, the tensors and numbers that the program has put into its state."""
    side_results: list[SideResult] = field(default_factory=list)
    step: Iteration = FIRST_STEP
    next_step: Iteration | None = None
    branches: list[Branch] = field(default_factory=list)
    forced: int = 0
    """How many of the first branches had their outcome dictated."""
    escapes: list[Escape] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    """What stood in for a GPU, or for tensors that are too large."""
    is_cut_off: bool = False
    """Whether the recording ran past a budget, and so has no outputs and no backward pass."""
    error: BaseException | None = None
    """What the program raised, if it did not finish."""
    backward_error: BackwardError | None = None
    is_update: bool = False
    """Whether it leads from gradients to new weights, and holds no pass."""
    peaks: Mapping[Any, float] = field(default_factory=dict)
    """For a frozen model, how large the results at each of its expressions really are on the example."""
    has_typical_batch: bool = False
    """Whether its inputs are those of a real training run, so that a label which they lack is not assumed."""
    is_real: bool = False
    """Whether every op ran on real values."""
    has_non_finite_result: bool = False
    cost: Allowance | None = None

    @property
    def written(self) -> dict[str, fx.Node]:
        """By path, all that the program leaves in its state."""
        updated = {source.name: new for node, new in self.updates.items() if (source := info_of(node).source)}
        return updated | self.assigned


class GraphBuilder:
    """Appends nodes, giving each the context of the op that is being recorded."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.context: dict[str, Any] = {"site": Site()}
        """The `NodeInfo` fields that the nodes of the current op share."""
        self._count = 0

    def source(self, source: Source, type_: Type) -> fx.Node:
        node = self.graph.create_node("placeholder", self._name("source"))
        is_literal = source.kind == "literal"
        made_up = source.example is not None and is_made_up(source.example)
        site = source.allocated_at or (self.context["site"] if is_literal else Site())
        node.meta["fxlint"] = NodeInfo(
            "source", "", [type_], site, source=source, varies=made_up or not is_literal, is_made_up=made_up
        )
        return node

    def call(
        self,
        name: str,
        args: Sequence[Any],
        type_: Type | list[Type | None],
        kwargs: Mapping[str, Any] | None = None,
        *,
        target: Callable[..., Any] | None = None,
        overload: str = "default",
        **more: Any,
    ) -> fx.Node:
        """Add a call. A list of types stands for an op with several results."""
        node = self.graph.create_node(
            "call_function", target or _target_named(name), name=self._name(name.rpartition(":")[2])
        )
        node.args = tuple(args)  # `create_node` would walk them as a pytree, which is slow.
        if kwargs:
            node.kwargs = dict(kwargs)
        types = type_ if isinstance(type_, list) else [type_]
        is_made_up, varies = more.get("is_made_up") or self.context.get("is_made_up"), False
        for each in map(info_of, node.all_input_nodes):
            is_made_up, varies = is_made_up or each.is_made_up, varies or each.varies
        if is_made_up:
            more["is_made_up"] = more["varies"] = True
        more.setdefault("varies", varies)
        node.meta["fxlint"] = NodeInfo(
            name, overload, types, has_many_results=isinstance(type_, list), **(self.context | more)
        )
        return node

    def result(self, node: fx.Node, position: int) -> fx.Node:
        """One result of an op that has several."""
        type_ = info_of(node).types[position]
        assert type_ is not None
        return self.call("getitem", (node, position), type_, target=operator.getitem, gradient_inputs=(node,))

    def _name(self, stem: str) -> str:
        # FX searches for a free suffix otherwise, which is slow in large graphs.
        self._count += 1
        return f"{stem.strip('_')}_{self._count}"


def type_of(node: fx.Node) -> Type:
    type_ = info_of(node).types[0]
    assert type_ is not None
    return type_


@cache
def _target_named(name: str) -> Callable[..., Any]:
    """The ATen op of this name, or a marker for one of the steps that only fxlint's graphs have."""
    if "::" not in name and hasattr(torch.ops.aten, name):
        target: Callable[..., Any] = getattr(torch.ops.aten, name)
        return target

    def marker(*_: Any) -> None:
        raise NotImplementedError(f"{name} describes a step for the analysis, and cannot be run")

    marker.__name__ = marker.__qualname__ = name.rpartition(":")[2]
    return marker
