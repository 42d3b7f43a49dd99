"""The report on the steps that a live program was seen to take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fxlint.analysis.engine.paths import Exploration, explore_example
from fxlint.analysis.layer_ranges import layer_ranges
from fxlint.analysis.summary import output_bounds
from fxlint.capture.live.session import Session
from fxlint.capture.live.step import Recorded
from fxlint.config import Options
from fxlint.linter import report_on
from fxlint.report.result import Report
from fxlint.report.source import display_path
from fxlint.sandbox.lock import on_fresh_thread

LIVE_OPTIONS = ("select", "ignore", "strict", "severity", "dependencies", "scale", "assume_no_overflow")
"""The options that apply where the program runs by itself: under `watch` and the backend."""


def report_on_session(session: Session, options: Options, *, layers: bool = False) -> Report | None:
    """Its training steps, or else its forward passes, or else its ops. None if it computed nothing."""
    for steps in (session.training, session.inference, [session.plain]):
        worthwhile = [
            each for each in steps if each and (each.recording.outputs or each.recording.is_cut_off)
        ]
        if worthwhile:
            return on_fresh_thread(partial(_report, worthwhile, session, options, layers))
    return None


def _report(steps: Sequence[Recorded], session: Session, options: Options, layers: bool) -> Report:
    each_found = [explore_example(step.recording, options) for step in steps]
    found = Exploration(
        [each.paths[0] for each in each_found],
        [*(gap for each in each_found for gap in each.unchecked), *session.gaps],
        is_exhaustive=False,
        untried_at=next(filter(None, (each.untried_at for each in each_found)), None),
    )
    report = report_on(found, options)
    return replace(
        report,
        outputs=tuple(bounds for each in each_found for bounds in output_bounds(each)),
        proven_safe=sum(path.proven_safe for path in found.paths),
        assumptions=(*report.assumptions, _scope(steps, session.backward_passes)),
        layers=layer_ranges(found.paths[0]) if layers else (),
    )


def _scope(steps: Sequence[Recorded], passes_run: int) -> str:
    starts = [location for step in steps for location in step.backward_at]
    if not starts:
        return "no backward pass, as none " + ("was recorded" if passes_run else "ran")
    places = ", ".join(dict.fromkeys(f"{display_path(each.file)}:{each.line}" for each in starts if each))
    others = f"all {passes_run:,} backward passes" if passes_run > len(starts) else "later steps"
    return f"{others} are like what was analysed, which ends at {places}"
