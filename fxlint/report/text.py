"""The text report. It is built from `Text` objects, so nothing in it is ever read as markup."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from rich.text import Text

from fxlint.config import COMMENT_RULES
from fxlint.finding import Finding, Location, Step, Unchecked, phase_name
from fxlint.report.causes import by_root_cause, root_causes
from fxlint.report.coverage import coverage_of, is_large, is_sweep
from fxlint.report.data import ReportData
from fxlint.report.fixes import changed_lines, headline
from fxlint.report.snippet import FRAME, Label, Snippet, hanging
from fxlint.report.source import display_path, place, position, printable
from fxlint.source.syntax import own_location
from fxlint.spelling import counted, listed

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_UNCHECKED = "bold magenta"
_MAX_CALLERS = 3


def format_finding(finding: Finding) -> str:
    """One finding, with its source, as plain text."""
    return render_finding(finding).plain


def render_reports(reports: Sequence[ReportData], *, with_errors: bool = True) -> Text:
    """The findings and unchecked parts of every target, then the summary.

    Without `with_errors`, a failed target appears in the summary alone: its error was shown elsewhere.
    """
    if is_sweep(reports):
        return _render_sweep(reports, with_errors)
    blocks = []
    first_shown: dict[Hashable, ReportData] = {}
    for report in reports:
        details = []
        for finding in report.shown:
            first = first_shown.setdefault((_identity(finding), finding.message), report)
            details.append(render_finding(finding) if first is report else _repeat(finding, first.target))
        if report.unchecked:
            details.append(render_unchecked(report.unchecked))
        if report.error is not None and with_errors:
            details.append(render_error(report.error, report.error_location))
        if details and len(reports) > 1:
            blocks.append(Text.assemble((f"== {printable(report.target)}", "bold")))
        blocks += details
    return Text("\n\n").join([*blocks, render_summary(reports)])


def _render_sweep(reports: Sequence[ReportData], with_errors: bool) -> Text:
    """Each root cause once, in the order of the source, with the command that repeats it."""
    blocks = []
    for cause in root_causes(reports):
        first, *others = cause.reports
        if cause.finding in first.shown:
            footnotes = [("checked as", f"{first.target} {_flags(first)}".strip())]
            footnotes += [("called by", first.called_by)] * bool(first.called_by)
            footnotes += [("also through", listed([each.target for each in others]))] * bool(others)
            blocks.append(render_finding(cause.finding, footnotes))
    gaps = (gap for each in reports if each.strict or not is_large(reports) for gap in each.unchecked)
    blocks += filter(None, [render_unchecked(dict.fromkeys(gaps))])
    for report in reports if with_errors else ():
        if report.error is not None:
            blocks.append(render_error(f"{report.target}: {report.error}", report.error_location))
    return Text("\n\n").join([*blocks, render_summary(reports)])


def render_finding(finding: Finding, footnotes: Iterable[tuple[str, str]] = ()) -> Text:
    style = STYLES[finding.severity]
    causes = [step for step in finding.steps if step.role == "cause"]
    effects = [step for step in finding.steps if step.role == "effect"]
    fault = [Label(finding.location, style=style)] if finding.location else []
    own = own_location(finding)
    call = [Label(own, "your code calls it here", "-", FRAME)] if own and own != finding.location else []
    snippet = Snippet([*_labels(causes), *fault, *_labels(effects), *call])

    where = place(finding.location) if finding.location else "no source line"
    if finding.rule not in COMMENT_RULES:
        where += f" ({', '.join(filter(None, [finding.dtype, phase_name(finding.phase)]))})"
    head = Text.assemble((f"{finding.severity}[{finding.rule}]", style), (": ", "bold"))
    lines = [*hanging(head, finding.message, "bold"), snippet.pointer(where)]
    lines += snippet.body(finding.file)

    for step in finding.steps:
        if not snippet.shows(step.location):
            at = f" ({position(step.location)})" if step.location else ""
            lines += snippet.footnote(step.role, step.message + at)
    if finding.stack:
        lines += snippet.footnote("called from", _callers(finding.stack))
    if finding.module:
        lines += snippet.footnote("in module", finding.module)
    for label, text in footnotes:
        lines += snippet.footnote(label, text)
    if finding.failure:
        lines += snippet.footnote("confirmed", finding.failure)
    elif finding.condition:
        lines += snippet.footnote("happens", finding.condition)
    for note in finding.notes:
        lines += snippet.footnote("note", note)
    if finding.advisory:
        lines += snippet.footnote("note", "this is in a dependency, so it does not fail the check")
    if fix := finding.fix:
        flags = "--fix" if fix.applicability == "safe" else "--fix --unsafe-fixes"
        lines += snippet.footnote("fix", "\n".join([f"{headline(fix)}, with `{flags}`", *changed_lines(fix)]))
        lines += snippet.footnote("verified", fix.evidence.removeprefix("verified: "))
    elif finding.help:
        lines += snippet.footnote("help", finding.help)
    if call:
        advice = f"if your call cannot lead there, mark it with `# fxlint: ignore[{finding.rule}] reason`"
        lines += snippet.footnote("help", advice)
    return _stacked(lines)


def render_error(message: str, location: Location | None = None) -> Text:
    """Why a target or the call could not be handled. Lines after the first are set below the source."""
    style = STYLES["error"]
    headline, *rest = message.splitlines() or [""]
    lines = hanging(Text.assemble(("error", style), (": ", "bold")), headline, "bold")
    if location is not None:
        snippet = Snippet([Label(location, style=style)])
        lines += [snippet.pointer(place(location)), *snippet.body(location.file)]
    return _stacked([*lines, *(Text(f"  {printable(line)}".rstrip()) for line in rest)])


def render_unchecked(gaps: Iterable[Unchecked]) -> Text:
    lines = []
    for gap in gaps:
        kind = "" if gap.detail.startswith("all of ") else f"[{gap.kind}]"  # A whole target is of no kind.
        lines += hanging(Text.assemble((f"unchecked{kind}", _UNCHECKED), ": "), gap.detail)
        if gap.file is not None:
            where = display_path(gap.file) + (f":{gap.line}" if gap.line else "")
            lines.append(Text.assemble("  ", ("-->", FRAME), " ", printable(where)))
    return _stacked(lines)


def render_assumptions(assumptions: Iterable[str], indent: str = "") -> list[Text]:
    head = Text.assemble((f"{indent}assumed: ", "dim"))
    text = "; ".join(assumptions)
    return hanging(head, text, "dim") if text else []


def _identity(finding: Finding) -> Hashable:
    """What two targets' findings share if they are the same one."""
    return finding.rule, finding.severity, finding.location or finding.message, own_location(finding)


def _repeat(finding: Finding, first_target: str) -> Text:
    head = Text.assemble((f"{finding.severity}[{finding.rule}]", STYLES[finding.severity]))
    where = f" at {position(finding.location)}" if finding.location else ""
    return head + Text(f"{where}, as shown for {printable(first_target)}")


def _inferred(report: ReportData) -> list[Text]:
    return hanging(Text.assemble(("  inferred: ", "dim")), flags) if (flags := _flags(report)) else []


def _flags(report: ReportData) -> str:
    """The flags that would repeat the run."""
    init = (f"--init {each if shlex.quote(each) == each else _quoted(each)}" for each in report.inferred_init)
    return " ".join([*init, *(f"--input {_quoted(spec)}" for spec in report.inferred)])


def _quoted(word: str) -> str:
    # Double quotes also work in Windows' shells.
    return shlex.quote(word) if set(word) & set('"$`!\\') else f'"{word}"'


def _labels(steps: list[Step]) -> list[Label]:
    return [Label(step.location, step.message, "-", FRAME, max_lines=1) for step in steps if step.location]


def _callers(stack: Sequence[Location]) -> str:
    places = [place(location) for location in stack]
    if len(places) > _MAX_CALLERS + 1:
        # The outermost caller is the user's own even when the rest are a library's.
        places[_MAX_CALLERS - 1 : -1] = [f"... {len(places) - _MAX_CALLERS} more"]
    return "\n".join(places)


def render_summary(reports: Sequence[ReportData]) -> Text:
    checked = [report for report in reports if report.error is None]
    assumed = [report.assumptions for report in checked if not report.skipped]
    shared = [item for item in (assumed or [()])[0] if all(item in each for each in assumed)]
    lines = render_assumptions(shared)
    for report in (each for each in reports if each.error is not None or not is_large(reports)):
        name = f"{printable(report.target)}: " if report.target else ""
        verdict = tally([report]) if report.error is None else Text("not checked", STYLES["error"])
        if report.skipped:
            verdict = Text(f"skipped, as {printable(report.skipped)}", _UNCHECKED)
        lines.append(Text.assemble((name, "bold"), verdict))
        lines += _inferred(report)
        lines += render_assumptions((item for item in report.assumptions if item not in shared), "  ")
    if is_sweep(reports):
        lines += [*[Text()] * bool(lines), *_coverage(reports), tally(by_root_cause(checked))]
    elif len(reports) > 1 and checked:
        failed = len(reports) - len(checked)
        total = Text.assemble((f"{counted(len(reports), 'target')}: ", "bold"))
        if failed:
            total.append(f"{failed} not checked", STYLES["error"]).append("; in the rest, ")
        lines += [Text(), total + tally(checked)]
    return _stacked(lines)


def _coverage(reports: Sequence[ReportData]) -> list[Text]:
    coverage = coverage_of(reports)
    lines = [Text(coverage.sentence, "bold")]
    if not is_large(reports):
        return lines  # Each target has had its line.
    for reason, targets in coverage.by_reason.items():
        lines.append(
            Text.assemble(
                (f"{len(targets):>6,}  {printable(reason)}", _UNCHECKED), f": {printable(listed(targets))}"
            )
        )
    if any(each.unchecked and not each.strict for each in reports):
        lines.append(
            Text("help: --strict lists all that was skipped or left unchecked, each with its reason")
        )
    return lines


def count_baselined(reports: Sequence[ReportData]) -> int:
    """A finding that several targets reach counts once."""
    distinct = frozenset().union(*(report.accepted for report in reports))
    return len(distinct) + sum(report.baselined - len(report.accepted) for report in reports)


def tally(reports: Sequence[ReportData]) -> Text:
    """Such as "1 warning, 2 notes (--strict shows them), 5 risky operations proven safe"."""
    # A finding that several targets reach counts once.
    distinct: dict[Hashable, Finding] = {}
    for report in reports:
        times: Counter[Hashable] = Counter()
        for finding in report.findings:
            times[key := _identity(finding)] += 1
            distinct[key, times[key]] = finding
    counts = Counter(finding.severity for finding in distinct.values())
    baselined = count_baselined(reports)
    gaps = sum(len(report.unchecked) for report in reports)
    safe = sum(report.proven_safe for report in reports)

    parts = [Text(counted(counts[kind], kind), STYLES[kind]) for kind in ("error", "warning") if counts[kind]]
    if not parts:
        none = "no new warnings" if baselined else "no warnings"
        parts.append(Text(f"{none} in what was checked") if gaps else Text(none, "bold green"))
    elif advisory := sum(each.advisory and each.severity != "note" for each in distinct.values()):
        parts[-1] += Text(f" ({advisory} in dependencies, not failing)", "not bold default")
    if gaps:
        parts.insert(0, Text(f"partial ({counted(gaps, 'place')} unchecked)", _UNCHECKED))
    if notes := counts["note"]:
        hint = "" if all(report.strict for report in reports) else " (shown with --strict)"
        parts.append(Text(counted(notes, "note") + hint))
    if suppressed := sum(report.suppressed for report in reports):
        parts.append(Text(f"{suppressed:,} suppressed"))
    if baselined:
        parts.append(Text(f"{baselined:,} in the baseline"))
    if safe:
        parts.append(Text(f"{counted(safe, 'risky operation')} proven safe"))
    return Text(", ").join(parts)


def _stacked(lines: Iterable[Text]) -> Text:
    return Text("\n").join(lines)
