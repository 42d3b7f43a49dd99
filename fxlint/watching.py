"""`fxlint.watch`, for a training loop."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Any

from fxlint.capture.live.session import Session, current_session
from fxlint.config import Options
from fxlint.errors import UsageError
from fxlint.finding import Unchecked
from fxlint.live_report import LIVE_OPTIONS, report_on_session
from fxlint.ops.table import has_model
from fxlint.releases import log_notice
from fxlint.report.result import Report
from fxlint.report.source import display_path
from fxlint.rules import all_rules
from fxlint.settings import live_options
from fxlint.source.sites import raised_at
from fxlint.spelling import suggest


def watch(**options: Any) -> AbstractContextManager[Report]:
    """Find the numerical hazards in the training step that runs in a `with` block, backward included.

    The block runs as it would unwatched. Its `Report` can be read once the block has ended::

        with fxlint.watch() as report:
            loss_fn(model(x), y).backward()
        report.raise_for_findings()

    Args:
        **options: `select`, `ignore`, `strict`, `severity`, `dependencies`, `scale` and
            `assume_no_overflow`. They override `[tool.fxlint]` in the nearest `pyproject.toml`.

    Raises:
        FxlintError: If an option is malformed.
    """
    log_notice()
    for name in options:
        if name not in LIVE_OPTIONS:
            raise UsageError(f"`fxlint.watch` has no option `{name}`{suggest(name, LIVE_OPTIONS, 'it has')}")
    return _Watch(live_options(options, all_rules()))


class _Pending(Report):
    """A report whose block is still running. It turns into a plain `Report`."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattribute__(name)
        raise UsageError("the report of `fxlint.watch()` is not there yet; read it after the `with` block")

    def __repr__(self) -> str:
        return "<the report of a `fxlint.watch()` block that has not ended>"

    def _become(self, report: Report) -> None:
        vars(self).update(vars(report))
        object.__setattr__(self, "__class__", Report)


class _Watch(AbstractContextManager[Report]):
    def __init__(self, options: Options) -> None:
        self._options = options
        self._running: ExitStack | None = None

    def __enter__(self) -> Report:
        if self._running is not None:
            raise UsageError("this `fxlint.watch()` is in use; call it again for each block")
        frame = sys._getframe(1)
        self._target = f"{display_path(frame.f_code.co_filename)}:{frame.f_lineno}"
        self._report, self._running = _Pending(), ExitStack()
        # An outer block, or `fxlint run`, sees the step in that case.
        self._session = None if current_session() else Session(has_model, frame.f_back)
        if self._session is not None:
            self._running.enter_context(self._session.watching())
            self._session.record_plain_ops()
        return self._report

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._running is not None
        running, session, self._running, self._session = self._running, self._session, None, None
        report = Report(error="fxlint failed while it analysed this block")
        try:
            running.close()
            report = self._conclusion(session, error)
        finally:
            self._report._become(replace(report, target=self._target, strict=self._options.strict))

    def _conclusion(self, session: Session | None, error: BaseException | None) -> Report:
        if session is None:
            return Report(error="this block ran inside another `fxlint.watch()`, whose report covers it")
        if error is None:
            session.close_step()
            nothing = "no tensor was computed in this block, on this thread, so nothing was checked"
            return report_on_session(session, self._options) or Report(error=nothing)
        location, name = raised_at(error.__traceback__), type(error).__name__
        gap = Unchecked.at(location, "branch", f"everything after this line, which raised {name}")
        session.close_step(gap)
        session.gaps[gap] = None
        # Whoever presses Ctrl-C does not want to wait for an analysis.
        report = report_on_session(session, self._options) if isinstance(error, Exception) else None
        return report or Report(error=f"the block was ended by {name}", error_location=location)
