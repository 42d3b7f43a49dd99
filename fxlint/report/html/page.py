"""The page: the summary, then each target's findings, unchecked parts and chart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from fxlint._version import __version__
from fxlint.config import COMMENT_RULES
from fxlint.finding import SEVERITY_RANK, Finding, Location, Unchecked, phase_name
from fxlint.report.causes import by_root_cause
from fxlint.report.coverage import coverage_of, is_large, is_sweep
from fxlint.report.fixes import diff_of, headline
from fxlint.report.html.chart import draw_chart
from fxlint.report.html.code import Mark, excerpts
from fxlint.report.html.graph import draw_graph, nodes_of
from fxlint.report.html.markup import Content, Html, joined, prose, tag
from fxlint.report.result import Report
from fxlint.report.source import portable_position
from fxlint.report.text import count_baselined, tally
from fxlint.rules._comments import every_rule
from fxlint.source.edits import lines_of
from fxlint.source.syntax import own_location
from fxlint.spelling import counted

# A second line of defence, and the promise that the page asks for nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MAX_CALLERS = 4
_DIFF_LINES = {"+": "added", "-": "removed"}


def format_html(reports: Sequence[Report], root: Path) -> str:
    reports = by_root_cause(reports)
    verdict, mood = _verdict(reports)
    # A section for each clean target would bury the others.
    detailed = [
        each for each in reports if not is_large(reports) or each.findings or each.status != "complete"
    ]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"fxlint: {verdict}"),
        tag("style", Html(files("fxlint.report.html").joinpath("style.css").read_text(encoding="utf-8"))),
    )
    header = tag(
        "header",
        tag("div.brand", "fxlint", tag("span", __version__)),
        tag(f"h1.{mood}", verdict),
        tag("div.tiles", _tiles(reports)),
        tag("p.tally", coverage_of(reports).sentence) if is_sweep(reports) else None,
        _contents(detailed) if len(detailed) > 1 else None,
    )
    sections = (_target(report, f"target-{n}", root) for n, report in enumerate(detailed, 1))
    page = f"<!DOCTYPE html>\n{tag('html', head, tag('body', header, tag('main', sections)), lang='en')}"
    # In ASCII, it survives a shell that redirects output in another encoding.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _verdict(reports: Sequence[Report]) -> tuple[str, str]:
    counts = Counter(finding.severity for report in reports for finding in report.shown)
    failed = sum(report.error is not None for report in reports)
    gaps = sum(len(report.unchecked) for report in reports)
    parts = [(f"{counted(failed, 'target')} not checked", "error")] if failed else []
    parts += [(counted(counts[kind], kind), kind) for kind in ("error", "warning", "note") if counts[kind]]
    if gaps:
        parts.append((f"{counted(gaps, 'place')} unchecked", "partial"))
    if not parts:
        return ("No warnings", "clean") if reports else ("Nothing was checked", "partial")
    return ", ".join(text for text, _ in parts), parts[0][1]


def _tiles(reports: Sequence[Report]) -> Iterator[Html]:
    counts = Counter(finding.severity for report in reports for finding in report.findings)
    tiles = [
        (sum(report.error is not None for report in reports), "target", " not checked", "error"),
        (counts["error"], "error", "", "error"),
        (counts["warning"], "warning", "", "warning"),
        (counts["note"], "note", "", "note"),
        (sum(len(report.unchecked) for report in reports), "place", " unchecked", "partial"),
        (sum(report.proven_safe for report in reports), "risky operation", " proven safe", "clean"),
    ]
    hidden = [
        (sum(report.suppressed for report in reports), "finding", " suppressed", ""),
        (count_baselined(reports), "finding", " in the baseline", ""),
    ]
    for count, noun, rest, mood in tiles + hidden:
        if count or (mood not in ("error", "") and any(report.error is None for report in reports)):
            figure, _, label = counted(count, noun).partition(" ")
            yield tag(f"div.tile.{mood if count else ''}", tag("b", figure), " ", label, rest)


def _contents(reports: Sequence[Report]) -> Html:
    def item(position: int, report: Report) -> Html:
        verdict, mood = _verdict([report])
        words = "not checked" if report.error is not None else verdict.lower()
        return tag("a", tag("code", report.target), tag(f"span.{mood}", words), href=f"#target-{position}")

    return tag("nav", (item(*each) for each in enumerate(reports, 1)))


def _target(report: Report, element: str, root: Path) -> Html:
    title = tag("h2", report.target) if report.target else None
    if report.error is not None:
        return tag("section", title, _failure(report.error, report.error_location, root), id=element)

    ranked = sorted(report.findings, key=lambda finding: -SEVERITY_RANK[finding.severity])
    findings = {f"{element}-{n}": finding for n, finding in enumerate(ranked, 1)}
    shown = {name: finding for name, finding in findings.items() if finding in report.shown}
    counts = tally([replace(report, strict=True)]).plain  # The notes are on the page without --strict too.
    parts: list[Content] = [title, tag("p.tally", counts), _premises(report)]
    if len(shown) > 2:
        parts.append(_index(shown, f"{element}-layers" if report.layers else None, root))
    parts += [_finding(finding, name, root) for name, finding in shown.items()]
    if rest := [_finding(finding, name, root) for name, finding in findings.items() if name not in shown]:
        parts.append(tag("details.more", tag("summary", counted(len(rest), "note")), rest))
    if report.unchecked:
        parts.append(_unchecked(report.unchecked, root))
    if report.layers:
        chart = draw_chart(report.layers, shown, root)
        parts.append(tag("article.layers", tag("h3", "Range by layer"), chart, id=f"{element}-layers"))
    return tag("section", parts, id=element)


def _index(findings: Mapping[str, Finding], chart: str | None, root: Path) -> Html:
    def item(element: str, finding: Finding) -> Html:
        own = own_location(finding) or finding.location
        where = tag("div.where", portable_position(own, root)) if own else None
        rule = tag(f"span.{finding.severity}", finding.rule)
        return tag("a", rule, tag("div", prose(finding.message)), where, href=f"#{element}")

    last = tag("a", tag("span", "chart"), tag("div", "Range by layer"), href=f"#{chart}") if chart else None
    return tag("nav.index", (item(*each) for each in findings.items()), last)


def _premises(report: Report) -> Html:
    inferred = {"Inferred arguments": report.inferred_init, "Inferred inputs": report.inferred}
    guesses = [(label, prose("; ".join(f"`{each}`" for each in texts))) for label, texts in inferred.items()]
    return _facts([("Assumed", prose("; ".join(report.assumptions))), *guesses])


def _repair(finding: Finding) -> Html | None:
    if fix := finding.fix:
        lines = (tag(f"span.{_DIFF_LINES.get(each[0], 'kept')}", each) for each in lines_of(diff_of(fix)))
        text = prose(f"{headline(fix)}; {fix.evidence}")
        return tag(
            "div.help", tag("b", f"{fix.applicability.title()} fix"), " ", text, tag("pre.diff", list(lines))
        )
    advice, _, code = finding.help.partition("\n")
    return (
        tag("div.help", tag("b", "Help"), " ", prose(advice), tag("pre.diff", code) if code else None)
        if advice
        else None
    )


def _facts(facts: Sequence[tuple[str, Html]]) -> Html:
    items = [(tag("dt", title), tag("dd", text)) for title, text in facts if text]
    return tag("dl", items) if items else Html()


def _failure(message: str, location: Location | None, root: Path) -> Html:
    headline, _, rest = message.partition("\n")
    return tag(
        "article.error",
        tag("div.labels", tag("span.badge.solid", "not checked")),
        tag("h3", prose(headline)),
        tag("p.where", portable_position(location, root)) if location else None,
        excerpts([Mark(location, "fault")] if location else [], root),
        tag("pre", rest) if rest else None,
    )


def _finding(finding: Finding, element: str, root: Path) -> Html:
    nodes = nodes_of(finding)
    has_chain = len(nodes) > 1
    marks = [
        Mark(node.location, node.role, str(n) if has_chain else "")
        for n, node in enumerate(nodes, 1)
        if node.location
    ]
    labels = tag(
        "div.labels",
        tag("span.badge.solid", finding.severity),
        tag("a.rule", finding.rule, href=f"#{element}"),
        (tag("span.badge", each) for each in _context(finding)),
    )
    own = own_location(finding) or finding.location
    facts = [
        ("Happens", prose(finding.failure or finding.condition or "")),
        ("In module", prose(f"`{finding.module}`" if finding.module else "")),
        ("Called from", _callers(finding.stack, root)),
        *(("Note", prose(note)) for note in finding.notes),
    ]
    return tag(
        f"article.finding.{finding.severity}",
        labels,
        tag("h3", prose(finding.message)),
        tag("p.where", _place(own, root) if own else "no source line"),
        draw_graph(nodes, root) if has_chain else None,
        excerpts(marks, root),
        _repair(finding),
        _facts(facts),
        _about(finding.rule),
        id=element,
    )


def _context(finding: Finding) -> Iterator[str]:
    if finding.dtype:
        yield finding.dtype
    if finding.rule not in COMMENT_RULES:
        yield phase_name(finding.phase)
    if finding.confirmed:
        yield "confirmed by a run"
    if finding.advisory:
        yield "does not fail the check"


def _callers(stack: Sequence[Location], root: Path) -> Html:
    lines = [tag("div.where", _place(caller, root)) for caller in stack]
    if len(lines) > _MAX_CALLERS:
        lines[1:-1] = [tag("details.callers", tag("summary", f"{len(lines) - 2} more"), lines[1:-1])]
    return joined(lines)


def _place(location: Location, root: Path) -> str:
    function = "" if location.function in (None, "<module>") else f" in {location.function}"
    return portable_position(location, root) + function


def _about(name: str) -> Html | None:
    """The rule's own text, whose Markdown is headings, paragraphs and fenced code."""
    if (rule := every_rule().get(name)) is None:
        return None
    parts = []
    for position, piece in enumerate(rule.explanation.split("```")):
        if position % 2:
            parts.append(tag("pre", piece.partition("\n")[2].rstrip()))
            continue
        for paragraph in filter(None, map(str.strip, piece.split("\n\n"))):
            if paragraph.startswith("#"):
                heading, _, paragraph = paragraph.partition("\n")
                parts.append(tag("h4", heading.lstrip("# ")))
            if paragraph:
                parts.append(tag("p", prose(" ".join(paragraph.split()))))
    return tag("details.about", tag("summary", f"About {name}"), parts)


def _unchecked(gaps: Sequence[Unchecked], root: Path) -> Html:
    def item(gap: Unchecked) -> Html:
        location = Location(gap.file, gap.line or 1) if gap.file else None
        where = tag("span.where", portable_position(location, root)) if location else None
        return tag("li", tag("span.badge", gap.kind), tag("span", prose(gap.detail)), where)

    return tag(
        "article.partial",
        tag("div.labels", tag("span.badge.solid", "unchecked")),
        tag("h3", "These parts were not analysed, and may hide a hazard"),
        tag("ul.gaps", map(item, gaps)),
    )
