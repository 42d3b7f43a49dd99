"""The errors that fxlint raises."""

from __future__ import annotations

from pathlib import Path

from fxlint.finding import Finding, Location


class FxlintError(Exception):
    """Something the user can mend. The message is complete without a traceback."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.location = location


class UsageError(FxlintError, ValueError):
    """An option or an input description is malformed."""


class TargetError(FxlintError):
    """A target could not be loaded, built or run."""


class NumericalError(ArithmeticError):
    """A guard has caught a fault, or a copy between devices differs from its source."""

    def __init__(
        self,
        message: str,
        finding: Finding,
        step: int | None = None,
        rank: int = 0,
        saved: Path | None = None,
    ) -> None:
        super().__init__(message, finding)  # With these, it can be pickled.
        self.finding = finding
        """The first place that went wrong: its rule, line, module and pass, and why it can."""
        self.step = step
        """Which call of the guarded model it was, counting from 1."""
        self.rank = rank
        self.saved = saved
        """The file that holds the failing batch, if the guard was told to save it."""

    def __str__(self) -> str:
        return str(self.args[0])
