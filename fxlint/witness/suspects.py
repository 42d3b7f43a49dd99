"""A finding as the search sees it: the ops to look at, and what must happen there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from fxlint.analysis import match
from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.result import Analysis
from fxlint.domain.hazards import Hazard
from fxlint.finding import Finding
from fxlint.rules._findings import Flagged
from fxlint.rules._places import is_absorbed, places_of

Line = tuple[str, int] | None
"""The innermost line outside torch, if there is one."""


class Sign(Enum):
    """How a fault shows at its op."""

    NON_FINITE = auto()
    RAISES = auto()
    WRAPS = auto()
    """An integer result is far from what a wider type gives."""
    ROUNDS = auto()
    """A whole number is not what a wider type gives."""
    STALE_MEMORY = auto()
    NO_GRADIENT = auto()


_SIGNS = {
    Hazard.WRAP: Sign.WRAPS,
    Hazard.BAD_CAST: Sign.WRAPS,
    Hazard.INEXACT: Sign.ROUNDS,
    Hazard.STALL: Sign.ROUNDS,
    Hazard.UNINITIALIZED: Sign.STALE_MEMORY,
}


class Place(NamedTuple):
    line: Line
    op: str | None
    """None where the recording's op is not one that really runs, as for a decomposed one."""

    def holds(self, other: Place) -> bool:
        return self.line == other.line and self.op in (None, other.op)


@dataclass(frozen=True, eq=False)
class Suspect:
    finding: Finding
    analysis: Analysis
    alarm: Alarm | None
    sign: Sign
    values: tuple[Value, ...]
    may_be_absorbed: bool = False
    starved: tuple[str, ...] = ()
    """The parameters that it keeps from getting any gradient."""

    @cached_property
    def places(self) -> list[Place]:
        return [place_of(value) for value in self.values]

    def is_at(self, place: Place) -> bool:
        return any(each.holds(place) for each in self.places)

    @cached_property
    def sources(self) -> list[Value]:
        """The inputs and weights that its ops depend on, the nearest first."""
        return sources_of(self.values[:1] if self.alarm else self.values)


def suspect_of(flagged: Flagged, analysis: Analysis) -> Suspect | None:
    """The suspect for a finding, or None if no run could show it."""
    finding, diagnosis, alarm = flagged
    values = tuple(places_of(flagged))
    if alarm is not None:
        is_overflow = Hazard.OVERFLOW in (alarm.hazard, alarm.in_formula) and alarm.value.dtype.is_narrow
        if alarm.hazard is Hazard.NON_FINITE_SOURCE:
            return None  # No op is at fault.
        if finding.severity == "note" and alarm.needs:
            return None  # The caller would have broken its promise.
        if finding.severity == "note" and is_overflow and alarm.value.info.is_derivative:
            return None  # Its size is that of the gradient that arrives, which a loss scaler sets.
        sign = _SIGNS.get(alarm.hazard, Sign.NON_FINITE)
        if alarm.flag.raises and sign is not Sign.STALE_MEMORY:
            sign = Sign.RAISES
        return Suspect(
            finding, analysis, alarm, sign, values, sign is Sign.NON_FINITE and is_absorbed(flagged)
        )
    if values:
        return Suspect(finding, analysis, None, Sign.NON_FINITE, values)
    if finding.rule != "blocked-gradient":
        return None
    flow = analysis.gradient_flow
    cuts = [node for node in flow.cuts if flow.info(node).site is diagnosis.at]
    starved = tuple(name for node in cuts for name in flow.starved_by(node))
    return Suspect(finding, analysis, None, Sign.NO_GRADIENT, (), starved=starved) if starved else None


def place_of(value: Value) -> Place:
    info, location = value.info, value.location
    is_own_op = info.phase == "forward" and not info.decomposed_from and not info.name.startswith("fxlint::")
    return Place((location.file, location.line) if location else None, info.name if is_own_op else None)


def sources_of(values: Iterable[Value]) -> list[Value]:
    return [each for each in upstream(values) if each.info.source is not None]


def upstream(values: Iterable[Value]) -> list[Value]:
    """These and all that they are computed from, the nearest first."""
    return match.producers(values, lambda _: True, math.inf)
