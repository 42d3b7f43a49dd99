"""The result of checking one target."""

from __future__ import annotations

from dataclasses import dataclass

from fxlint.finding import Bounds, Finding, Location, Status, TensorRange, Unchecked


@dataclass(frozen=True)
class Report:
    """What was found in one target, what was proven, and what went unchecked."""

    target: str = ""
    findings: tuple[Finding, ...] = ()
    """Errors, warnings and notes."""
    unchecked: tuple[Unchecked, ...] = ()
    outputs: tuple[Bounds, ...] = ()
    """The proven range of each output tensor."""
    assumptions: tuple[str, ...] = ()
    proven_safe: int = 0
    """How many risky operations were proven safe."""
    ranges: tuple[TensorRange, ...] = ()
    error: str | None = None
    """Why the target could not be checked."""
    error_location: Location | None = None

    @property
    def status(self) -> Status:
        if self.error is not None:
            return "failed"
        return "partial" if self.unchecked else "complete"
