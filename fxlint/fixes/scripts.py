"""Repairs for a training script, each tried by running the script again."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from fxlint.finding import Finding, Fix
from fxlint.report.fixes import edited_texts
from fxlint.report.result import Report
from fxlint.source.edits import earlier_lines, text_of
from fxlint.source.overlay import Texts, overlaid

Key = tuple[str, str | None, int | None]

_MOST_TRIES, _LOSSES_COMPARED = 3, 10
_TOLERANCE, _TOLERANCE_IN_ANOTHER_DTYPE = 1e-3, 2e-2


@dataclass(frozen=True)
class ScriptReport(Report):
    losses: tuple[float, ...] = ()
    """One for each backward pass."""
    untried: Mapping[Key, tuple[Fix, ...]] = field(default_factory=dict)


def with_fixes(report: Report, texts: Texts, run: Callable[[Texts], Report]) -> Report:
    """`report` is that of a run with these texts."""
    if not isinstance(report, ScriptReport):
        return report

    def with_fix(finding: Finding) -> Finding:
        reasons = []
        for fix in report.untried.get((finding.rule, finding.file, finding.line), ())[:_MOST_TRIES]:
            with overlaid(texts):
                edited = edited_texts(fix)
                lines = {file: earlier_lines(text_of(file), text) for file, text in edited.items()}
            is_passed, words = _verdict(finding, fix, report, run({**texts, **edited}), lines)
            if is_passed:
                return replace(finding, fix=replace(fix, evidence=f"verified: {words}"))
            reasons.append(f'no repair is offered: "{fix.title}" was tried, and {words}')
        return replace(finding, notes=(*finding.notes, *reasons[:1]))

    findings = (each if each.severity == "note" else with_fix(each) for each in report.findings)
    return replace(report, findings=tuple(findings))


def _verdict(
    finding: Finding, fix: Fix, before: ScriptReport, after: Report, lines: Mapping[str, Mapping[int, int]]
) -> tuple[bool, str]:
    if not isinstance(after, ScriptReport) or len(after.losses) < min(len(before.losses), _LOSSES_COMPARED):
        return False, "the script then ends early"
    gets_further = finding.trigger == "example" and len(after.losses) > len(before.losses)
    known = {(each.rule, each.file, each.line) for each in before.findings if each.severity != "note"}
    for each in (each for each in after.findings if each.severity != "note"):
        line = lines.get(os.path.realpath(each.file or ""), {}).get(each.line or 0, each.line)
        if (each.file, line) == (finding.file, finding.line):
            return False, "the line still has a warning"
        # What only the later iterations show is no fault of the repair that lets them run.
        if (each.rule, each.file, line) not in known and not gets_further:
            return False, f"it brings a new warning, {each.rule}"
    pairs = [pair for pair in zip(before.losses, after.losses, strict=False) if math.isfinite(pair[0])]
    pairs = pairs[:_LOSSES_COMPARED]
    size = max((abs(was) for was, _ in pairs), default=0) or 1
    difference = max((abs(now - was) / size for was, now in pairs), default=0)
    is_widened = (fix.choice or "").startswith("it was")
    if not difference <= (_TOLERANCE_IN_ANOTHER_DTYPE if is_widened else _TOLERANCE):
        return False, "it changes the losses"
    first = "the run gets past the fault" if gets_further else "the warning is gone"
    second = f"differ by at most {difference:.0e}".replace("e-0", "e-") if difference else "are the same"
    return True, first + f"; the first {len(pairs)} losses {second}" * bool(pairs)
