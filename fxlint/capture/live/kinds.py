"""Telling one kind of backward pass from another, at little cost and whether or not it was recorded.

A regulariser that joins the loss on every eighth step shows in no module call and no new line. It shows in
the autograd graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxlint.finding import Location, Unchecked
from fxlint.torch_compat.dispatch import plain_torch, sequence_number_of

_MOST_LENGTHS = 3
"""How many graphs with the same ops are recorded at one line. More are taken for a loop of varying length."""
_MOST_TRIES = 64


@dataclass(frozen=True)
class Kind:
    place: Hashable
    ops: frozenset[tuple[str, int]]
    """How many nodes of each type the graph has."""


@dataclass(frozen=True)
class Graph:
    kind: Kind
    first_number: int | None
    """The sequence number of its oldest node."""
    leaves: list[torch.Tensor]


def graph_behind(roots: Sequence[torch.Tensor], place: Hashable) -> Graph:
    with plain_torch():
        nodes: list[Any] = list(dict.fromkeys(filter(None, (each.grad_fn for each in roots))))
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    numbers = (sequence_number_of(node) for node in nodes if not hasattr(node, "variable"))
    ops = frozenset(Counter(type(node).__name__ for node in nodes).items())
    return Graph(Kind(place, ops), min((each for each in numbers if each is not None), default=None), leaves)


class Kinds:
    def __init__(self) -> None:
        self.first: Kind | None = None
        self._recorded: set[Kind] = set()
        self._missed: dict[Kind, Location | None] = {}
        self._tries = 0

    def note(self, kind: Kind, at: Location | None, *, is_recorded: bool) -> bool:
        """Whether this pass has added to what is recorded."""
        self.first = self.first or kind
        if self._is_covered(kind):
            return False
        if is_recorded:
            self._recorded.add(kind)
        else:
            self._missed.setdefault(kind, at)
        return is_recorded

    def wants_recording(self) -> bool:
        """A kind that was missed is caught by recording each iteration until it comes again."""
        is_wanted = self._tries < _MOST_TRIES and not all(map(self._is_covered, self._missed))
        self._tries += is_wanted
        return is_wanted

    def gaps(self) -> Iterator[Unchecked]:
        for kind, at in self._missed.items():
            if not self._is_covered(kind):
                is_known = any(each.place == kind.place for each in self._recorded)
                detail = "this backward pass, whose forward pass was not recorded"
                other = "another kind of step that ends here, which did not come again to be recorded"
                yield Unchecked.at(at, "branch", other if is_known else detail)

    def _is_covered(self, kind: Kind) -> bool:
        if kind in self._recorded:
            return True
        alike = [each for each in self._recorded if each.place == kind.place]
        known = {name for each in alike for name, _ in each.ops}
        return len(alike) >= _MOST_LENGTHS and all(name in known for name, _ in kind.ops)
