"""Cutting a live recording down to what its results need, which leaves out logging and loading."""

from __future__ import annotations

from collections.abc import Iterable

import sympy
from torch import fx

from fxlint.capture.core.graph import Recording, info_of


def needed_by(graph: fx.Graph, results: Iterable[fx.Node]) -> set[fx.Node]:
    defining = {info_of(node).symbol: node for node in graph.nodes if info_of(node).symbol is not None}
    needed, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) in needed:
            continue
        needed.add(node)
        info = info_of(node)
        pending += [*node.all_input_nodes, *info.gradient_inputs, *filter(None, [info.forward])]
        if defining:
            sizes = (
                size for type_ in info.types if type_ for size in type_[1] if isinstance(size, sympy.Expr)
            )
            pending += [defining[symbol] for size in sizes for symbol in size.free_symbols]
    return needed


def prune(recording: Recording) -> None:
    """Keep what leads to the outputs, the updates and the branches, and the gradients of what is left."""
    graph = recording.graph
    tests = [*(each.node for each in recording.branches), *(each.node for each in recording.escapes)]
    needed = needed_by(graph, [*recording.outputs, *recording.updates, *recording.updates.values(), *tests])
    recording.gradients = {node: each for node, each in recording.gradients.items() if node in needed}
    gradients = [node for node in recording.gradients.values() if node]
    conditions = [
        node
        for node in graph.nodes
        if info_of(node).name == "fxlint::assume" and node.all_input_nodes[0] in needed
    ]
    needed |= needed_by(graph, [*gradients, *conditions])
    for node in reversed(list(graph.nodes)):
        if node not in needed:
            graph.erase_node(node)
    graph.output((recording.outputs, gradients, list(recording.updates.values())))
