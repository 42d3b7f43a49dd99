"""Telling a live step's training from its logging and loading, and pruning those from the recording.

A position is the number of nodes that had been recorded when something happened.
"""

from __future__ import annotations

import ast
import sys
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import sympy
from torch import fx

from fxlint.capture.core.graph import Branch, Recording, info_of
from fxlint.finding import Unchecked
from fxlint.source.syntax import assigned_name, function_around, is_dependency, nodes_on_line, tree_of
from fxlint.source.uses import decided_by, spells_number

_NEVER = sys.maxsize
_MAKING_A_VALUE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.IfExp, ast.NamedExpr)


@dataclass
class Pass:
    """A backward pass, and all since the one before it."""

    start: int
    roots: list[fx.Node]
    backward_start: int
    end: int = _NEVER


class Timeline:
    def __init__(self, recording: Recording) -> None:
        self.passes: list[Pass] = []
        self._recording = recording
        self._calls: list[tuple[int, int]] = []
        """The positions between which each outermost module ran."""
        self._learned: set[fx.Node] = set()
        self._judged = 0
        self._escapes_at: list[int] = []
        self._gaps_at: list[int] = []

    @property
    def position(self) -> int:
        return len(self._recording.graph.nodes)

    def start_call(self) -> None:
        self._calls.append((self.position, _NEVER))

    def end_call(self) -> None:
        self._calls[-1] = self._calls[-1][0], self.position

    def start_backward(self, roots: list[fx.Node]) -> None:
        self.passes.append(Pass(self.passes[-1].end if self.passes else 0, roots, self.position))

    def catch_up(self) -> None:
        """Date the escapes and gaps that are new."""
        self._escapes_at += [self.position] * (len(self._recording.escapes) - len(self._escapes_at))
        self._gaps_at += [self.position] * (len(self._recording.unchecked) - len(self._gaps_at))

    def call_around(self, position: int) -> tuple[int, int] | None:
        index = bisect_right(self._calls, (position, _NEVER)) - 1
        return self._calls[index] if index >= 0 and position < self._calls[index][1] else None

    def is_learned(self, wanted: fx.Node) -> bool:
        """Whether a value comes from a module, or from an op on something that is trained."""
        fresh = list(islice(reversed(self._recording.graph.nodes), self.position - self._judged))
        for position, node in enumerate(reversed(fresh), self._judged):
            info = info_of(node)
            if info.source is not None:
                is_learned = info.source.kind == "parameter"
            else:
                follows = not self._learned.isdisjoint(node.all_input_nodes)
                is_learned = follows or bool(info.gradient_inputs or self.call_around(position))
            if is_learned:
                self._learned.add(node)
        self._judged = self.position
        return wanted in self._learned

    @property
    def later_calls(self) -> list[tuple[int, int]]:
        """The module calls that no backward pass has followed."""
        return [each for each in self._calls if each[0] >= (self.passes[-1].end if self.passes else 0)]

    def drop_logging(self) -> None:
        """What Python reads before the model runs, or once the loss is there, puts no condition on it."""
        self.catch_up()
        recording = self._recording
        positions = {node: position for position, node in enumerate(recording.graph.nodes)}
        forward = [self._forward_span(each, positions) for each in self.passes]
        spans = [*forward, *((each.backward_start + 1, each.end) for each in self.passes), *self.later_calls]
        after_losses = [
            (span[1], each.backward_start) for span, each in zip(forward, self.passes, strict=True)
        ]
        before_models = [(each.start, span[0]) for span, each in zip(forward, self.passes, strict=True)]
        losses = {_unscaled(root, any_constant=True) for each in self.passes for root in each.roots}

        escapes = zip(recording.escapes, self._escapes_at, strict=True)
        recording.escapes = [
            each for each, at in escapes if _within(at, spans) and _copied(each.node) not in losses
        ]
        gaps = zip(recording.unchecked, self._gaps_at, strict=True)
        recording.unchecked = [each for each, at in gaps if _within(at, spans)]
        branches, recording.branches = recording.branches, []
        for branch in branches:
            if _within(at := positions[branch.node], spans):
                recording.branches.append(branch)
            elif (_within(at, after_losses) and _may_change_the_loss(branch, losses)) or (
                # A test of something trained may choose what is computed from it, as `torch.cond` does.
                _within(at, before_models) and not branch.is_check and self.is_learned(branch.node)
            ):
                detail = f"the side where this is {not branch.outcome}, which did not run"
                recording.unchecked.append(Unchecked.at(branch.site.location, "branch", detail))

    def _forward_span(self, each: Pass, positions: dict[fx.Node, int]) -> tuple[int, int]:
        used = (
            positions[node]
            for node in needed_by(self._recording.graph, each.roots)
            if not info_of(node).source
        )
        first = min((position for position in used if position >= each.start), default=each.start)
        last = max(positions[_unscaled(root)] for root in each.roots)
        return (self.call_around(first) or (first, first))[0], (self.call_around(last) or (last, last))[1]


def _within(position: int, spans: list[tuple[int, int]]) -> bool:
    return any(first <= position <= last for first, last in spans)


def _copied(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if info_of(node).leaves_autograd else node


def _unscaled(loss: fx.Node, *, any_constant: bool = False) -> fx.Node:
    """The loss before it is divided for gradient accumulation: by a literal, or by a trainer."""
    while info_of(loss).name in ("mul", "div") and len(loss.args) == 2:
        scaled, factor = loss.args
        if not (isinstance(scaled, fx.Node) and isinstance(factor, int | float)):
            break
        location = info_of(loss).site.location
        if not (
            any_constant or spells_number(location, factor) or (location and is_dependency(location.file))
        ):
            break
        loss = scaled
    return loss


def _may_change_the_loss(branch: Branch, losses: set[fx.Node]) -> bool:
    """True for a branch such as `if mask.any(): loss = loss + more`, not `if loss.isnan(): continue`."""
    location = branch.site.location
    if branch.is_check or location is None or is_dependency(location.file):
        return False
    name, tested = assigned_name(location), branch.node.all_input_nodes[0].all_input_nodes
    if name and name.isidentifier() and tested and _copied(tested[0]) in losses:
        # After `value = loss.item()`, what matters is where `value` is tested.
        decided = decided_by(name, function_around(location) or tree_of(location.file))
        return any(isinstance(node, _MAKING_A_VALUE) for each in decided for node in ast.walk(each))
    statements = [node for node in nodes_on_line(location.file, location.line) if isinstance(node, ast.stmt)]
    tests = [
        node for node in statements if isinstance(node, ast.If | ast.While) and node.lineno == location.line
    ]
    if not statements:
        return True
    return any(isinstance(node, _MAKING_A_VALUE) for node in ast.walk((tests or statements)[-1]))


def needed_by(graph: fx.Graph, results: Iterable[fx.Node]) -> set[fx.Node]:
    ops = (node for node in graph.nodes if node.op != "output")
    defining = {info_of(node).symbol: node for node in ops if info_of(node).symbol is not None}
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
