"""The errors that fxlint raises for bad input."""

from __future__ import annotations

from fxlint.finding import Location


class FxlintError(Exception):
    """Something the user can mend. The message is complete without a traceback."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.location = location


class UsageError(FxlintError, ValueError):
    """An option or an input description is malformed."""


class TargetError(FxlintError):
    """A target could not be loaded, built or run."""
