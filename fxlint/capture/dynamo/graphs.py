"""What is kept of a graph that dynamo hands to the backend, which Inductor is free to rewrite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxlint.capture.dynamo.sites import NodeSites, users_name
from fxlint.finding import Location
from fxlint.source.sites import Site
from fxlint.torch_compat import dynamo
from fxlint.torch_compat.dispatch import map_leaves

CHECKPOINT = "tag_activation_checkpoint"

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Origin(NamedTuple):
    """A call in the program. It is the same in every graph that dynamo makes of that code."""

    site: Site
    name: str
    dtype: torch.dtype | None


@dataclass(frozen=True)
class Blank:
    """A tensor of which only the type is known."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_nested: bool


@dataclass(frozen=True)
class Note:
    """What a copied node remembers."""

    site: Site
    result: Any
    """The result in the example, with a `Blank` for each tensor."""
    attribute: Any = None
    """What a `get_attr` or `call_module` node refers to. A subgraph is an `fx.Graph`."""


def note_of(node: fx.Node) -> Note:
    note: Note = node.meta["note"]
    return note


class CompiledGraph:
    """Make it inside the backend, where torch's settings are those that the graph will be called with."""

    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self.graph = _copied(module)
        stacks = (note_of(node).site.stack for node in self.graph.nodes)
        self.function = next((stack[-1].function for stack in stacks if stack), None)
        """The outermost function of the user's that the graph has code from."""
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = {
            device: torch.get_autocast_dtype(device)
            for device in _AUTOCAST_DEVICES
            if torch.is_autocast_enabled(device)
        }
        placeholders = module.graph.find_nodes(op="placeholder")
        sources = [dynamo.source_name(node) for node in placeholders]
        self.names = [users_name(source) for source in sources]
        self.numbers = {i for i, node in enumerate(placeholders) if dynamo.is_wrapped_number(node)}
        """The arguments that are Python floats in a tensor."""
        self.state = {
            i
            for i, (source, example) in enumerate(zip(sources, example_inputs, strict=True))
            if isinstance(example, nn.Parameter)
            or (isinstance(example, torch.Tensor) and "._buffers[" in source)
        }
        """The arguments that are parameters and buffers."""
        self.passing = [
            i
            for i, example in enumerate(example_inputs)
            if isinstance(example, torch.Tensor) and i not in self.state and i not in self.numbers
        ]
        """The other tensor arguments, which may not outlive the call."""
        self.is_resumed = any(
            dynamo.RESUME_PREFIX in (node.meta.get("stack_trace") or "") for node in module.graph.nodes
        )
        self.ends_by_reading_a_number = dynamo.ends_by_reading_a_number(module)
        self.test: tuple[int, Location] | None = None
        """Which result goes to the `if` at which the graph ends, and where that is."""
        results = module.graph.output_node().args[0]
        if (test := dynamo.final_test(module)) and isinstance(results, tuple) and test[0] in results:
            self.test = results.index(test[0]), Location(*test[1:])
        self.ends_at_a_break = dynamo.ends_at_a_break(module)
        self.has_run = False
        self.is_whole_run = False
        """Whether a watched run has been this graph and nothing else."""


def _copied(module: fx.GraphModule, around: Origin | None = None) -> fx.Graph:
    """`around` is the higher-order op that has this graph for a body, unless checks can go inside it."""
    graph, finder = fx.Graph(), NodeSites(module.graph)
    sites: dict[fx.Node, Site] = {}
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            site, dtype = finder.site_of(node), getattr(dynamo.example_of(node), "dtype", None)
            sites[node] = replace(site, origin=around or Origin(site, name_of(node), dtype))
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        attribute = None
        if node.op in ("get_attr", "call_module"):
            attribute = attrgetter(str(node.target))(module)
        if node.op == "get_attr" and isinstance(attribute, fx.GraphModule):
            user = next(iter(node.users), None)
            outer: Any = around if user not in sites or name_of(user) == CHECKPOINT else sites[user].origin
            attribute = _copied(attribute, outer)
        result = map_leaves(_blank, dynamo.example_of(node))
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # The original's fake tensors and arguments would keep much of the compiler's state alive.
        copies[node].meta = {"note": Note(sites.get(node, Site()), result, attribute)}
    return graph


def name_of(node: fx.Node) -> str:
    """The function or method that a node calls, such as `truediv` or `softmax`."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def _blank(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        shape = () if example.is_nested else tuple(map(dynamo.example_size, example.shape))
        return Blank(shape, example.dtype, example.device, example.requires_grad, example.is_nested)
    number = dynamo.example_size(example)
    return number if isinstance(number, int | float) else None
