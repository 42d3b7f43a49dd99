"""The names of inputs, which may reach into an argument: `batch['image']`, `levels[0]`, `graph.x`."""

from __future__ import annotations

import re
from dataclasses import dataclass

_ROOT = re.compile(r"[^\W\d]\w*")
_STEP = re.compile(
    r"""\.(?P<field>[^\W\d]\w*)|\[\s*(?:(?P<index>\d+)|(?P<quote>['"]?)(?P<key>[\w ./:-]+?)(?P=quote))\s*\]"""
)


@dataclass(frozen=True)
class Accessor:
    key: str | int
    is_attribute: bool = False

    def __str__(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


def split_path(name: str) -> tuple[str, list[Accessor]] | None:
    """The parameter and the steps into it. None if the text is no such name."""
    root = _ROOT.match(name)
    if root is None:
        return None
    steps, position = [], root.end()
    while step := _STEP.match(name, position):
        key = step["field"] or step["key"] or int(step["index"])
        steps.append(Accessor(key, is_attribute=bool(step["field"])))
        position = step.end()
    return (root[0], steps) if position == len(name) else None


def canonical(name: str) -> str | None:
    """One spelling for `batch[image]` and `batch["image"]`."""
    path = split_path(name)
    return path and "".join([path[0], *map(str, path[1])])


def root_of(name: str) -> str:
    """The parameter that receives an input."""
    return re.split(r"[.\[]", name)[0]


def is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith((f"{outer}.", f"{outer}["))


def containers_of(name: str) -> list[str]:
    """The names of what an input lies in: `a` and `a.b` for `a.b.c`."""
    root, steps = split_path(name) or (name, [])
    return ["".join([root, *map(str, steps[:depth])]) for depth in range(len(steps))]
