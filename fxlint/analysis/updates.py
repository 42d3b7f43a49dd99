"""Prepares a recorded update: gradients get their causes, and of many alike weights one is analysed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import fx

from fxlint.capture.core.graph import ZeroGradient, info_of, type_of
from fxlint.capture.live.timeline import needed_by, prune

if TYPE_CHECKING:
    from fxlint.capture.live.update import RecordedUpdate
    from fxlint.capture.live.weights import Weight


def prepare(update: RecordedUpdate, zeros: Mapping[fx.Node, list[ZeroGradient]]) -> dict[fx.Node, list[str]]:
    """Returns, for each node that is left, the names of the weights for which it stands."""
    recording = update.recording
    for node, weight in update.owners.items():
        if (source := info_of(node).source) and source.kind == "gradient":
            known = [each for step_node in weight.sources for each in zeros.get(step_node, ())]
            by_extent = {each.unfillable: each for each in reversed(known)}
            source.zeros = tuple(sorted(by_extent.values(), key=lambda each: len(each.unfillable))[:2])
    classes, owners = _value_classes(recording.graph), _owners(update)
    names: dict[int, dict[str, None]] = defaultdict(dict)
    for node, weight in owners.items():
        names[classes[node]][weight.name or "a weight"] = None
    # The largest of each class stands for it, as a norm or a sum over it is the likeliest to overflow.
    results = sorted([*recording.outputs, *recording.updates.values()], key=_size)
    chosen = set({classes[node]: node for node in results}.values())
    while more := _state_behind(recording.graph, chosen, recording.updates) - chosen:
        chosen |= more
    recording.outputs = [node for node in recording.outputs if node in chosen]
    recording.updates = {old: new for old, new in recording.updates.items() if new in chosen}
    needed = needed_by(recording.graph, chosen)
    sources = {node for node in needed if node in update.owners}
    recording.branches = [
        each for each in recording.branches if _concerns(each.node, sources, owners, update)
    ]
    recording.escapes = [each for each in recording.escapes if _concerns(each.node, sources, owners, update)]
    prune(recording)
    return {node: list(names[classes[node]]) for node in recording.graph.nodes if node in classes}


def _value_classes(graph: fx.Graph) -> dict[fx.Node, int]:
    """One number for the nodes that compute the same from sources of the same kind, whatever the shapes."""
    classes: dict[fx.Node, int] = {}
    numbers: dict[Any, int] = {}

    def spelled(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(each for each in map(spelled, argument) if type(each) is not int)
        return (
            (classes[argument],)
            if isinstance(argument, fx.Node)
            else argument
            if type(argument) is int
            else repr(argument)
        )

    for node in graph.nodes:
        info, source = info_of(node), info_of(node).source
        key: Any = (info.name, info.site.frames, spelled(node.args), spelled(list(node.kwargs.values())))
        if source is not None:
            is_blank = source.example is not None and not source.example.any()
            is_flat = len(type_of(node)[1]) < 2
            key = (source.kind, is_blank, is_flat, tuple(each.unfillable for each in source.zeros))
        classes[node] = numbers.setdefault(
            (key, tuple(each and each[0] for each in info.types)), len(numbers)
        )
    return classes


def _owners(update: RecordedUpdate) -> dict[fx.Node, Weight]:
    """The weight whose update each node is a part of, where that is only one."""
    owners = dict(update.owners)
    for node in update.recording.graph.nodes:
        inputs = [each for each in node.all_input_nodes if each in owners]
        alike = [each for each in inputs if info_of(each).types == info_of(node).types] or inputs
        if len({owners[each] for each in alike}) == 1:
            owners[node] = owners[alike[0]]
    return owners


def _state_behind(graph: fx.Graph, results: set[fx.Node], updates: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    return {updates[node] for node in needed_by(graph, results) if node in updates}


def _concerns(
    test: fx.Node, sources: set[fx.Node], owners: dict[fx.Node, Weight], update: RecordedUpdate
) -> bool:
    """Whether a test is about one of the weights that are left, or about all of them."""
    return test not in owners or any(update.owners[each] is owners[test] for each in sources)


def _size(node: fx.Node) -> int:
    return math.prod(each for each in type_of(node)[1] if isinstance(each, int))
