"""Checks a program that rests on guesses: both ways for its optional inputs, and again with other values."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from fxlint import linter
from fxlint.capture.core.program import Program
from fxlint.config import COMMENT_RULES, Options
from fxlint.errors import TargetError
from fxlint.finding import Finding
from fxlint.policy import merged
from fxlint.report.result import Report
from fxlint.suppressions import CommentUse
from fxlint.targets.paths import root_of
from fxlint.witness.verdicts import OnConfirmed

_OF_THE_CALL = ("args", "kwargs", "declared", "example_sizes", "inferred", "is_made_up")


def lint_with_guesses(
    program: Program, options: Options, *, layers: bool = False, on_confirmed: OnConfirmed | None = None
) -> Report:
    report = _both_ways(program, options, layers, on_confirmed)
    for other, changes in _other_guesses(program, report):
        try:
            again = _both_ways(other, options)
        except TargetError:
            continue
        kept = {_place(each) for each in again.findings if each.severity != "note"}
        findings = (each if _place(each) in kept else _doubted(each, changes) for each in report.findings)
        report = replace(report, findings=tuple(findings))
        if not _has_warnings(report):
            break
    return report


def _other_guesses(program: Program, report: Report) -> Iterator[tuple[Program, str]]:
    if program.with_other_guesses and _has_warnings(report):
        yield from program.with_other_guesses()


def _has_warnings(report: Report) -> bool:
    return any(each.severity != "note" and each.rule not in COMMENT_RULES for each in report.findings)


def _place(finding: Finding) -> Hashable:
    return finding.rule, finding.file, finding.line


def _doubted(finding: Finding, changes: str) -> Finding:
    if finding.severity == "note" or finding.rule in COMMENT_RULES:
        return finding
    note = f"it rests on guessed constructor arguments, and goes away with {changes}"
    return replace(finding, severity="note", notes=(*finding.notes, note))


def with_optional_inputs(program: Program) -> Program | None:
    fuller = program.with_optional_inputs() if program.with_optional_inputs else None
    return fuller and replace(program, **{name: getattr(fuller, name) for name in _OF_THE_CALL})


def _both_ways(
    program: Program, options: Options, layers: bool = False, on_confirmed: OnConfirmed | None = None
) -> Report:
    report = linter.lint(program, options, layers=layers, on_confirmed=on_confirmed)
    if (fuller := with_optional_inputs(program)) is None:
        return report
    try:
        more = linter.lint(fuller, options, on_confirmed=on_confirmed)
    except TargetError:
        return report  # Its assumptions still say that these arguments were not passed.
    plain = {root_of(spec.partition("=")[0]) for spec in program.inferred}
    added = [spec for spec in fuller.inferred if root_of(spec.partition("=")[0]) not in plain]
    note = "this is with the optional " + ", ".join(f"`{spec}`" for spec in added)
    known = {_place(each) for each in report.findings if each.severity != "note"}
    new = [replace(each, notes=(*each.notes, note)) for each in more.findings if _place(each) not in known]
    ours, theirs = report.comment_use, more.comment_use
    return replace(
        report,
        findings=tuple(merged([*report.findings, *new])),
        unchecked=tuple(dict.fromkeys([*report.unchecked, *more.unchecked])),
        assumptions=tuple(
            dict.fromkeys([*more.assumptions, *(e for e in report.assumptions if "not passed" not in e)])
        ),
        suppressed=max(report.suppressed, more.suppressed),
        baselined=len(report.accepted | more.accepted),
        accepted=report.accepted | more.accepted,
        comment_use=CommentUse(ours.files | theirs.files, ours.used | theirs.used, ours.tried | theirs.tried),
        reached=report.reached | more.reached,
    )
