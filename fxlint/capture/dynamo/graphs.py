"""What is kept of a graph that dynamo hands to the backend, which Inductor is free to rewrite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

from fxlint.capture.dynamo.sites import NodeSites, users_name
from fxlint.capture.sites import Site
from fxlint.finding import Location
from fxlint.torch_compat import dynamo
from fxlint.torch_compat.dispatch import map_leaves

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Blank:
    """A tensor of which only the type is known."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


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
        self.has_run = False


def _copied(module: fx.GraphModule) -> fx.Graph:
    graph, sites = fx.Graph(), NodeSites()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        attribute = None
        if node.op in ("get_attr", "call_module"):
            attribute = attrgetter(str(node.target))(module)
        if node.op == "get_attr" and isinstance(attribute, fx.GraphModule):
            attribute = _copied(attribute)
        site = sites.site_of(node) if node.op.startswith("call") else Site()
        result = map_leaves(_blank, dynamo.example_of(node))
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # The original's fake tensors and arguments would keep much of the compiler's state alive.
        copies[node].meta = {"note": Note(site, result, attribute)}
    return graph


def _blank(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        shape = tuple(map(dynamo.example_size, example.shape))
        return Blank(shape, example.dtype, example.device, example.requires_grad)
    number = dynamo.example_size(example)
    return number if isinstance(number, int | float) else None
