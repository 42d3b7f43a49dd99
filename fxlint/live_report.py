"""The report on the steps and the updates that a live program was seen to take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fxlint.analysis.engine.paths import Exploration, explore_example
from fxlint.analysis.ir import Value
from fxlint.analysis.layer_ranges import layer_ranges
from fxlint.analysis.result import Analysis
from fxlint.analysis.summary import output_bounds
from fxlint.analysis.updates import prepare
from fxlint.analysis.zero_gradients import zero_gradients
from fxlint.capture.live.observed import Observed
from fxlint.capture.live.session import Session
from fxlint.capture.live.step import Recorded
from fxlint.capture.live.update import RecordedUpdate
from fxlint.config import Options
from fxlint.finding import Finding, Unchecked
from fxlint.linter import findings_in, report_of
from fxlint.repairs.choosing import with_advice
from fxlint.report.result import Report
from fxlint.report.source import display_path
from fxlint.rules._faults import with_fault
from fxlint.rules._findings import flagged_in, observed_findings
from fxlint.sandbox.lock import on_fresh_thread
from fxlint.spelling import counted, quoted

LIVE_OPTIONS = ("select", "ignore", "strict", "severity", "dependencies", "scale", "assume_no_overflow")
"""The options that apply where the program runs by itself: under `watch` and the backend."""
_ITERATIONS_THAT_SHOW_THE_DATA, _FAR_FROM_OVERFLOW = 20, 0.05
Confirm = Callable[[Recorded, list[Finding]], list[Finding]]
"""Revises the findings of one step."""


def report_on_session(
    session: Session,
    options: Options,
    *,
    layers: bool = False,
    confirm: Confirm | None = None,
    on_analysed: Callable[[list[Analysis]], None] = lambda _: None,
) -> Report | None:
    """Its training, or else its forward passes, or else its ops. None if it computed nothing."""
    for steps in ([*session.training, *session.validation], session.inference, [session.plain]):
        worthwhile = [
            each for each in steps if each and (each.recording.outputs or each.recording.is_cut_off)
        ]
        if worthwhile:
            return on_fresh_thread(
                partial(_report, worthwhile, session, options, layers, confirm, on_analysed)
            )
    return None


def _report(
    steps: Sequence[Recorded],
    session: Session,
    options: Options,
    layers: bool,
    confirm: Confirm | None,
    on_analysed: Callable[[list[Analysis]], None],
) -> Report:
    observed = session.monitor.observed
    knows_the_data = session.monitor.iterations >= _ITERATIONS_THAT_SHOW_THE_DATA
    for step in steps:
        step.recording.has_typical_batch = knows_the_data
    each_found = [explore_example(step.recording, options) for step in steps]
    paths = [each.paths[0] for each in each_found]
    findings = []
    for step, found in zip(steps, each_found, strict=True):
        own = [_on_last_batch(each, step.last_batch) for each in findings_in(found)]
        own = [_in_view_of(observed, each) for each in own] if knows_the_data else own
        findings += confirm(step, own) if confirm else own
    gaps = [gap for each in each_found for gap in each.unchecked]
    updates = []
    zeros = zero_gradients(paths) if session.updates.recorded else {}
    for update in session.updates.recorded:
        names = prepare(update, zeros)
        updates += (found := explore_example(update.recording, options)).paths
        findings += _in_update(update, found.paths[0], names)
        gaps += found.unchecked
    on_analysed([*paths, *updates])
    findings = with_fault(observed_findings(observed, findings), observed.fault)
    report = report_of(
        findings, Exploration(paths, [*gaps, *_gaps_of(session)], False), options, also=updates
    )
    return replace(
        report,
        outputs=tuple(bounds for each in each_found for bounds in output_bounds(each)),
        proven_safe=sum(path.proven_safe for path in paths),
        assumptions=(*report.assumptions, _scope(steps, session)),
        layers=layer_ranges(paths[0]) if layers else (),
    )


def _gaps_of(session: Session) -> list[Unchecked]:
    return [*session.gaps, *session.kinds.gaps(), *session.updates.gaps]


def _in_view_of(observed: Observed, finding: Finding) -> Finding:
    """An overflow that only `--scale` speaks for is a note, if the real arguments stay far from it."""
    share = observed.exponents.get(finding.location, 1)
    if (finding.rule, finding.severity) != ("exp-overflow", "warning") or share > _FAR_FROM_OVERFLOW:
        return finding
    note = f"in the iterations that ran, it got {share:.0%} of the way there"
    return replace(finding, severity="note", notes=(*finding.notes, note))


def _on_last_batch(finding: Finding, rows: int | None) -> Finding:
    """A finding that the other batches have too comes before this one, and is the one that is kept."""
    if rows is None or finding.severity == "note":
        return finding
    when = f"with a batch of {counted(rows, 'row')}, as the last one of an epoch is"
    return replace(finding, trigger="size", condition=when)


def _in_update(update: RecordedUpdate, analysis: Analysis, names: dict[Any, list[str]]) -> Iterator[Finding]:
    for flagged in flagged_in(analysis):
        finding, at = with_advice(flagged, analysis), flagged.diagnosis.at
        if not isinstance(at, Value):
            continue
        # That torch's own optimizers are not proven safe for every gradient is no news to their users.
        if finding.severity != "note" or at.info.site.frames in update.by_hand:
            weights = [f"this concerns {quoted(each, limit=4)}" for each in [names.get(at.node)] if each]
            yield replace(finding, phase="update", notes=(*finding.notes, *weights))


def _scope(steps: Sequence[Recorded], session: Session) -> str:
    monitor, starts = session.monitor, [location for step in steps for location in step.backward_at]
    if not starts:
        return "no backward pass, as none " + ("was recorded" if monitor.passes else "ran")
    places = ", ".join(dict.fromkeys(f"{display_path(each.file)}:{each.line}" for each in starts if each))
    ran = "1 backward pass" if monitor.passes == 1 else f"{monitor.passes:,} backward passes"
    updates = counted(monitor.iterations, "update") if monitor.iterations else "no update"
    return f"later iterations are like those that ran: {ran} ({places}) and {updates}"
