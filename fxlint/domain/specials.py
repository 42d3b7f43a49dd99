"""Exact values that a tensor takes for a reason."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fxlint.domain.arrays import Array, anywhere, negate, varies
from fxlint.domain.ranges import Range

MAX_SPECIALS = 6


@dataclass(frozen=True)
class Cause:
    """One thing that can happen, such as "this mask is all false"."""

    subject: Hashable
    outcome: Hashable
    """Two causes with one subject and different outcomes cannot hold together."""
    text: str = field(compare=False)
    origin: int = field(compare=False)
    """The position in the graph of the operation that gives the value."""
    rivals: tuple[frozenset[Cause], ...] = field(default=(), compare=False)
    """The sets of causes that bring about the opposite: a blank input makes `x == 0` true."""
    is_underflow: bool = field(default=False, compare=False)
    onset: float | None = field(default=None, compare=False)
    """For an op that saturates, the argument from which it does."""
    condition: str | None = field(default=None, compare=False)
    """What follows "when", unless the origin and its value say it all."""


@dataclass(frozen=True, eq=False)
class Special:
    """What a tensor holds when all of some causes apply.

    The range has a single value at one position at least. Op models evaluate it as they do any
    other range, so special values need no rules of their own.
    """

    range: Range
    causes: frozenset[Cause]
    unfillable: frozenset[int] = frozenset()
    """The axes, counted from the right, that it cannot fill: a softmax's zeros never fill a row."""
    extent: int = 1
    """How many elements must take their special value at once for one element of this to."""
    shared: frozenset[int] = frozenset()
    """Unfillable axes of which it can fill any but not all, as the two axes of a reshaped histogram."""

    @cached_property
    def value(self) -> Any:
        """The most remarkable of the values that it pins down."""
        r = self.range
        for value in (-np.inf, np.inf, np.nan, 0.0, 1.0):
            if anywhere(r.is_only(value)):
                return value
        if anywhere(~r.has_finite):
            return np.nan
        pinned = pinned_positions(r)
        return np.broadcast_to(r.lo, pinned.shape)[pinned][0] if varies(pinned) else r.min


def pinned_positions(r: Range) -> Array:
    """Where a range holds one finite value, or none."""
    return ((r.lo == r.hi) & negate(r.has_nonfinite)) | negate(r.has_finite)


def are_compatible(causes: frozenset[Cause]) -> bool:
    is_contradicted = any(rival <= causes for cause in causes for rival in cause.rivals)
    return not is_contradicted and len({cause.subject for cause in causes}) == len(causes)


def most_useful(specials: Iterable[Special]) -> tuple[Special, ...]:
    """The few worth carrying on: values at which ops are singular first, and simple causes first."""

    def rank(special: Special) -> tuple[Any, ...]:
        value = special.value
        kind = 0 if value == 0 or not np.isfinite(float(value)) else 1 if abs(value) == 1 else 2
        return kind, len(special.unfillable), len(special.causes)

    def look(special: Special) -> tuple[str, bool]:
        """A mask that is false in one row is not like one that is false everywhere."""
        return str(special.value), special.range.dtype.kind == "bool" and special.range.value is None

    kept: list[Special] = []
    for special in sorted(specials, key=rank):
        same_value = [other for other in kept if look(other) == look(special)]
        if len(same_value) < 3 and all(other.causes != special.causes for other in kept):
            kept.append(special)
    return tuple(kept[:MAX_SPECIALS])
