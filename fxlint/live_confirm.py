"""`fxlint run --confirm`: the search for a failing input, on a replay of each recorded step."""

from __future__ import annotations

from dataclasses import replace

from fxlint.capture.live.replay import CannotReplay, replay_of
from fxlint.capture.live.step import Recorded
from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.finding import Finding
from fxlint.linter import lint, selected


def confirmed_on_replay(step: Recorded, findings: list[Finding], options: Options) -> list[Finding]:
    if not selected(findings, options):
        return findings
    weights = {
        node: tensor for node, reference in step.weights.items() if (tensor := reference()) is not None
    }
    try:
        report = lint(
            replay_of(step.recording, weights), replace(options, baseline=None, dtype=None, autocast=None)
        )
    except (CannotReplay, TargetError) as error:
        reason = error if isinstance(error, CannotReplay) else "the step cannot be replayed"
        return [
            replace(each, notes=(*each.notes, f"no failing input was sought, since {reason}"))
            for each in findings
        ]
    confirmed = {(each.rule, each.file, each.line): each for each in report.findings if each.confirmed}
    return [_with_evidence(each, confirmed.get((each.rule, each.file, each.line))) for each in findings]


def _with_evidence(finding: Finding, replayed: Finding | None) -> Finding:
    if replayed is None:
        return finding
    return replace(
        finding,
        severity="error",
        confirmed=True,
        failure=replayed.failure,
        trigger=replayed.trigger,
        condition=replayed.condition,
    )
