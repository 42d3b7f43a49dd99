"""Which findings the user wants: selected rules, ignored files, comments, severities and dependencies."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fxlint.config import COMMENT_RULES, Options
from fxlint.finding import Finding, Location
from fxlint.report.result import Report
from fxlint.rules import all_rules
from fxlint.rules._comments import invalid_comment, unused_comment
from fxlint.rules._findings import distinct
from fxlint.source.patterns import matches
from fxlint.source.syntax import is_dependency, own_location
from fxlint.suppressions import CommentUse, Suppression, suppressions_in


class Policy:
    """Filters the findings of one target, and remembers what it hid."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._comments_in = cache(suppressions_in)
        self._ignored_in = cache(self._rules_ignored_in)
        self._used: set[Suppression] = set()
        self.suppressed = 0
        """How many errors and warnings a comment or the dependency setting hid."""

    def apply(self, findings: Iterable[Finding]) -> list[Finding]:
        kept: list[Finding] = []
        hidden: list[Finding] = []
        # Each is judged with its own callers, before those on one line are merged into one.
        for finding in findings:
            if not self._options.selects(finding.rule):
                continue
            comments = set(self._comments_on(finding))
            self._used |= comments
            if self._is_in_ignored_file(finding):
                continue
            is_hidden = comments or (self._options.dependencies == "ignore" and _is_in_dependency(finding))
            (hidden if is_hidden else kept).append(self._graded(finding))
        self.suppressed += sum(finding.severity != "note" for finding in merged(hidden))
        return merged(kept)

    def invalid_comments(self, files: Iterable[str]) -> Iterator[Finding]:
        for file in self._commented(files):
            yield from filter(None, map(invalid_comment, self._comments_in(file)))

    def comment_use(self, files: Iterable[str], analysed_lines: Callable[[str], set[int]]) -> CommentUse:
        """What `apply` has shown about the comments in the files that the target ran through."""
        commented, tried = self._commented(files), set()
        for file in commented:
            lines = analysed_lines(file)
            tried |= {
                comment
                for comment in self._comments_in(file)
                if comment.rule in all_rules()
                and self._options.selects(comment.rule)
                and (comment.is_idle or not lines.isdisjoint(comment.lines))
            }
        return CommentUse(frozenset(commented), frozenset(self._used), frozenset(tried))

    def _commented(self, files: Iterable[str]) -> list[str]:
        return sorted(file for file in files if not is_dependency(file) and self._comments_in(file))

    def _comments_on(self, finding: Finding) -> Iterator[Suppression]:
        for frame in _frames(finding):
            for comment in self._comments_in(frame.file):
                covers = frame.line in comment.lines or frame.line == comment.location.line
                if covers and comment.rule == finding.rule:
                    yield comment

    def _is_in_ignored_file(self, finding: Finding) -> bool:
        places = filter(None, (finding.location, own_location(finding)))
        return any(finding.rule in self._ignored_in(place.file) for place in places)

    def _rules_ignored_in(self, file: str) -> set[str]:
        patterns, root = self._options.per_file_ignores, self._options.root or Path.cwd()
        return {rule for pattern, rules in patterns.items() if matches(pattern, file, root) for rule in rules}

    def _graded(self, finding: Finding) -> Finding:
        # A note has no known cause, so no setting makes a warning of it.
        if finding.severity != "note" and finding.rule in self._options.severity:
            finding = replace(finding, severity=self._options.severity[finding.rule])
        if self._options.dependencies == "warn" and _is_in_dependency(finding):
            finding = replace(finding, advisory=True)
        return finding


def unused_comments(reports: Sequence[Report], options: Sequence[Options]) -> list[list[Finding]]:
    """The comments that no target of a run needs, each under the first target that analysed its line."""
    found: list[list[Finding]] = [[] for _ in reports]
    if any(report.status == "failed" for report in reports):
        return found  # It might have needed any of them.
    settled = {_identity(comment) for report in reports for comment in report.comment_use.used}
    cut_short = {
        os.path.realpath(file)
        for report in reports
        if report.unchecked
        for file in (*report.comment_use.files, *(gap.file for gap in report.unchecked if gap.file))
    }
    for report, its_options, findings in zip(reports, options, found, strict=True):
        unused = [
            comment
            for comment in sorted(report.comment_use.tried, key=_identity)
            if _identity(comment) not in settled and os.path.realpath(comment.location.file) not in cut_short
        ]
        settled.update(map(_identity, unused))
        for comment in unused:  # One at a time, or two rules of one comment would merge.
            findings += Policy(its_options).apply([unused_comment(comment)])
    return found


def _identity(comment: Suppression) -> tuple[str, int, int]:
    return os.path.realpath(comment.location.file), comment.location.line, comment.location.column or 0


def _frames(finding: Finding) -> Iterator[Location]:
    return filter(None, (finding.location, *finding.stack))


def _is_in_dependency(finding: Finding) -> bool:
    return finding.file is not None and is_dependency(finding.file)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One for each rule and line. A library's line counts once for each of the user's lines that call it."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        caller = own_location(finding) if _is_in_dependency(finding) else None
        # A slip in a comment says nothing about the notes on its line.
        groups[finding.rule in COMMENT_RULES, caller and (caller.file, caller.line)].append(finding)
    return in_source_order(finding for group in groups.values() for finding in distinct(group))


def in_source_order(findings: Iterable[Finding]) -> list[Finding]:
    """What happens on the example itself comes first, and what needs other weights comes last."""

    def position(finding: Finding) -> tuple[int, str, int, int, str]:
        place = own_location(finding) or finding.location or Location("", 0)
        urgency = (finding.trigger == "weights") - (finding.trigger == "example")
        return urgency, place.file, place.line, place.column or 0, finding.rule

    return sorted(findings, key=position)
