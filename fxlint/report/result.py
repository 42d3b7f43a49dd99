"""The result of checking one target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxlint.report.data import ReportData


@dataclass(frozen=True)
class Report(ReportData):
    """What was found in one target, what was proven, and what went unchecked."""

    def raise_for_findings(self) -> None:
        """Raise an `AssertionError` that holds the text report, unless the check passed."""
        __tracebackhide__ = True  # pytest then shows the caller's line instead of this one
        if not self.passed:
            raise FindingsError(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython calls this, so that a notebook shows the text report."""
        printer.text(str(self))

    def __str__(self) -> str:
        from fxlint.report.text import render_reports  # `check` should not wait for rich.

        return render_reports([self]).plain


class FindingsError(AssertionError):
    """A check did not pass. The message is the text report."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"fxlint reports:\n\n{self.report}"
