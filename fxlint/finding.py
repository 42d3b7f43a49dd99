"""What a check produces: findings, what went unchecked, and the report that holds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
Phase = Literal["forward", "backward", "update"]
Trigger = Literal["example", "input", "size", "weights"]
Status = Literal["complete", "partial", "failed"]

SEVERITY_RANK: dict[Severity, int] = {"note": 0, "warning": 1, "error": 2}


def phase_name(phase: Phase) -> str:
    return phase if phase == "update" else f"{phase} pass"


@dataclass(frozen=True)
class Location:
    """A span of source. Lines and columns count from 1, in characters; the end is exclusive."""

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    function: str | None = None


@dataclass(frozen=True)
class Step:
    """One link in a finding's story: a cause before the fault, or an effect after it."""

    role: Literal["cause", "effect"]
    message: str
    location: Location | None


@dataclass(frozen=True)
class Edit:
    """New text for a span, which is counted as a `Location`'s is."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    text: str


@dataclass(frozen=True)
class Fix:
    """A repair that has been tried."""

    title: str
    choice: str | None
    """The value or dtype that it chooses. None if it computes the same function."""
    evidence: str
    edits: tuple[Edit, ...]
    digests: tuple[tuple[str, str], ...]
    """Each edited file, with the digest of the text that the edits are for."""

    @property
    def applicability(self) -> Literal["safe", "unsafe"]:
        return "safe" if self.choice is None else "unsafe"


@dataclass(frozen=True)
class Finding:
    """One hazard, at the innermost line outside torch and fxlint."""

    rule: str
    severity: Severity
    message: str
    help: str
    location: Location | None
    phase: Phase = "forward"
    stack: tuple[Location, ...] = ()
    """The callers of `location`, innermost first."""
    steps: tuple[Step, ...] = ()
    """Causes, then effects, in the order in which they happen."""
    notes: tuple[str, ...] = ()
    module: str | None = None
    """The path of the submodule that was running, such as `encoder.layers.0`."""
    dtype: str | None = None
    confirmed: bool = False
    """Whether it has been seen to happen, by `--confirm` or by a guard."""
    failure: str | None = None
    """The input that `--confirm` found, in a sentence, and what then goes wrong."""
    advisory: bool = False
    """It is shown but fails no check, as it is in a dependency and the settings ask for that."""
    trigger: Trigger | None = None
    """What it takes: the very batch that was given, another input, a larger size, or other weights."""
    condition: str | None = None
    """The same in words, such as "when a row of `mask` is all false"."""
    fix: Fix | None = None

    @property
    def file(self) -> str | None:
        return self.location.file if self.location else None

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    @property
    def column(self) -> int | None:
        return self.location.column if self.location else None


@dataclass(frozen=True)
class Unchecked:
    """A part of the program that the analysis did not cover."""

    kind: Literal["op", "branch", "scalar"]
    detail: str
    file: str | None = None
    line: int | None = None

    @staticmethod
    def at(location: Location | None, kind: Literal["op", "branch", "scalar"], detail: str) -> Unchecked:
        return Unchecked(kind, detail, location.file, location.line) if location else Unchecked(kind, detail)


@dataclass(frozen=True)
class Bounds:
    """Bounds on a tensor's finite values (None if unbounded), and what else it can hold."""

    min: float | None = None
    max: float | None = None
    nan: bool = False
    inf: bool = False


@dataclass(frozen=True)
class TensorRange:
    """What is known about the result of one source expression."""

    location: Location | None
    name: str
    """The source text of the expression, or the name of an input."""
    phase: Phase
    dtype: str
    shape: tuple[str, ...]
    proven: Bounds
    likely: Bounds
    specials: tuple[str, ...] = ()
    """The exact values that it takes for a reason, each with that reason."""


@dataclass(frozen=True)
class LayerRange:
    """What is known about the result of one submodule."""

    module: str
    location: Location | None
    dtype: str
    proven: Bounds
    likely: Bounds
    inner: bool = False
    """Whether this is the widest value that the submodule computes on the way, and not its result."""


class HazardWarning(UserWarning):
    """A finding, as the `torch.compile` backend reports it."""
