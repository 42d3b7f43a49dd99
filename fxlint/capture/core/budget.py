"""When to stop recording. Budgets count ops, never seconds, so a check gives the same result every time."""

from __future__ import annotations

from typing import Any

from fxlint.finding import Unchecked
from fxlint.source.sites import Site

MAX_NODES = 200_000
MAX_REPEATS = 16
LOOP_OPS = 5_000
"""A loop is cut off once it has tested a tensor more than `MAX_REPEATS` times and run this many ops."""


class OutOfBudget(BaseException):
    """Not an `Exception`, so that the program cannot catch it."""

    def __init__(self, gap: Unchecked | None = None) -> None:
        self.gap = gap or Unchecked("branch", f"everything after the first {MAX_NODES:,} operations")


class Loops:
    """Notices a line that tests a tensor's value again and again, within one module."""

    def __init__(self) -> None:
        self.is_limited = False
        self._ops = 0
        self._tests: dict[Any, tuple[int, int]] = {}
        """By site: how often it was met, and after how many ops it first was."""
        self._overrun: Unchecked | None = None

    def on_test(self, site: Site) -> None:
        key = site.frames, site.module
        rounds, start = self._tests.get(key, (0, self._ops))
        self._tests[key] = rounds + 1, start
        if self.is_limited and rounds >= MAX_REPEATS and self._ops - start > LOOP_OPS:
            detail = f"the rest of this loop, which is past the budget of {LOOP_OPS:,} operations"
            self._overrun = self._overrun or Unchecked.at(site.location, "branch", detail)

    def on_op(self) -> None:
        self._ops += 1
        if self._overrun is not None:
            raise OutOfBudget(self._overrun)
