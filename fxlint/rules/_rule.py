"""What a rule is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fxlint.finding import Phase, Severity, Trigger

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm, Value
    from fxlint.analysis.result import Analysis
    from fxlint.capture.live.observed import Observed
    from fxlint.source.sites import Site

    Link = tuple["Value | Site", str]
    """A place in the program, and what happens there."""


class Condition(NamedTuple):
    """What it takes for a finding to happen."""

    trigger: Trigger
    text: str | None


ALWAYS = Condition("input", "for every input")


@dataclass(frozen=True)
class Diagnosis:
    """What a rule has to say. For an alarm, whatever is left out is taken from the alarm."""

    message: str
    help: str
    at: Value | Site | None = None
    severity: Severity | None = None
    phase: Phase | None = None
    causes: tuple[Link, ...] = ()
    effects: tuple[Link, ...] = ()
    notes: tuple[str, ...] = ()
    condition: Condition | None = None


@dataclass(frozen=True)
class Rule:
    name: str
    documentation: str | None
    """The docstring of the rule's file: one line, then Markdown."""
    diagnose: Callable[[Alarm, Analysis], Diagnosis | None] | None = None
    """Explains an alarm, or returns None if it is not this rule's."""
    search: Callable[[Analysis], Iterable[Diagnosis]] | None = None
    """Finds faults that lie in the shape of the graph, and not in one op's result."""
    precedence: int = 0
    """An alarm goes to one rule only. Rules that name a more specific cause are asked first."""
    condition: Condition | None = None
    """What it takes for a warning that `search` finds, unless its diagnosis says."""
    observe: Callable[[Observed], Iterable[Diagnosis]] | None = None
    """Explains what was measured while a program trained."""

    @property
    def summary(self) -> str:
        return inspect.cleandoc(self.documentation or "").partition("\n")[0]

    @property
    def explanation(self) -> str:
        return inspect.cleandoc(self.documentation or "").partition("\n")[2].strip()
