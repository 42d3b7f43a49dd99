"""The findings that a project has accepted for now, so that only new ones fail it."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fxlint.errors import UsageError
from fxlint.finding import SEVERITY_RANK, Finding
from fxlint.limits import MAX_DIGITS, check_file, too_deep, too_many_digits
from fxlint.report.fingerprint import fingerprint
from fxlint.report.result import Report
from fxlint.report.source import display_path, portable_path
from fxlint.source.syntax import own_location, read_text, source_lines
from fxlint.spelling import excerpt

VERSION = 1
_VERSION_KEY = "fxlint_baseline"
_MAX_MEGABYTES = 64


@dataclass(frozen=True, order=True)
class Accepted:
    """The findings of one target that share a fingerprint. `file`, `rule` and `code` are for the reader."""

    file: str
    rule: str
    code: str
    fingerprint: str
    severity: str
    count: int


@dataclass(frozen=True)
class Baseline:
    targets: Mapping[str, tuple[Accepted, ...]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return (self._allowance(is_note=False) + self._allowance(is_note=True)).total()

    def subtracted_from(self, report: Report, root: Path) -> Report:
        """Leave out what is accepted, under whichever target: a shared line is no news in a second model."""
        warnings, notes = self._allowance(is_note=False), self._allowance(is_note=True)
        known = warnings | notes
        keys = [fingerprint(finding, root) for finding in report.findings]
        new, accepted = {}, Counter[str]()
        # An accepted warning covers the note that it becomes, but not the other way round.
        for index in sorted(range(len(keys)), key=lambda index: report.findings[index].severity == "note"):
            finding, key = report.findings[index], keys[index]
            allowance = notes if finding.severity == "note" and notes[key] else warnings
            if allowance[key]:
                allowance[key] -= 1
                accepted[key] += report.strict or finding.severity != "note"
            elif known[key] and keys.count(key) > known[key]:
                note = (
                    f"the baseline holds {known[key]} of the {keys.count(key)} findings on statements "
                    "that read like this; any of them may be the new one"
                )
                new[index] = replace(finding, notes=(*finding.notes, note))
            else:
                new[index] = finding
        return replace(
            report,
            findings=tuple(new[index] for index in sorted(new)),
            baselined=accepted.total(),
            accepted=frozenset((key, copy) for key, count in accepted.items() for copy in range(count)),
        )

    def count_gone(self, target: str, report: Report, root: Path, rules: Collection[str]) -> int:
        """How many of a target's accepted findings of these rules it no longer has."""
        accepted: Counter[str] = Counter()
        for each in self.targets.get(target, ()):
            accepted[each.fingerprint] += each.count if each.rule in rules else 0
        return (accepted - Counter(fingerprint(finding, root) for finding in report.findings)).total()

    def with_target(self, target: str, report: Report, root: Path, rules: Collection[str]) -> Baseline:
        """Replace a target's entries for the `rules` that ran. Only a strict report adds notes."""
        notes = {each.fingerprint for each in self.targets.get(target, ()) if each.severity == "note"}
        groups: dict[tuple[str, str], list[Finding]] = {}
        for finding in report.findings:
            key = fingerprint(finding, root)
            if finding.rule in rules and (report.strict or finding.severity != "note" or key in notes):
                groups.setdefault((key, finding.severity), []).append(finding)
        entries = [_accepted(group, key, root) for (key, _), group in groups.items()]
        entries += [each for each in self.targets.get(target, ()) if each.rule not in rules]
        return Baseline({**self.targets, target: tuple(sorted(entries))})

    def to_json(self) -> str:
        targets = {
            name: list(map(asdict, entries)) for name, entries in sorted(self.targets.items()) if entries
        }
        return json.dumps({_VERSION_KEY: VERSION, "targets": targets}, indent=2, ensure_ascii=False)

    def _allowance(self, *, is_note: bool) -> Counter[str]:
        most: Counter[str] = Counter()
        for entries in self.targets.values():
            own: Counter[str] = Counter()
            for each in entries:
                own[each.fingerprint] += each.count if (each.severity == "note") == is_note else 0
            most |= own
        return most


def read_baseline(file: Path, *, may_be_new: bool = False) -> Baseline:
    name = excerpt(display_path(str(file)), 300)
    if may_be_new and not os.path.exists(file):
        return Baseline()
    try:
        check_file(file, _MAX_MEGABYTES)
        text = read_text(file)
        return Baseline() if may_be_new and not text.strip() else _parsed(text)
    except FileNotFoundError:
        advice = f"help: create it with `fxlint check --write-baseline {name}`"
        raise UsageError(f"there is no baseline `{name}`\n{advice}") from None
    except OSError as error:
        raise UsageError(f"cannot read the baseline `{name}`: {error.strerror}") from None
    except ValueError as error:
        advice = "help: mend the file, or delete it and write it again with --write-baseline"
        raise UsageError(f"cannot read the baseline `{name}`: {error}\n{advice}") from None


def _accepted(group: Sequence[Finding], key: str, root: Path) -> Accepted:
    first = group[0]
    place = own_location(first) or first.location
    code = " ".join(" ".join(source_lines(place).values()).split()) if place else ""
    file = portable_path(place.file, root) if place else ""
    return Accepted(file, first.rule, code, key, first.severity, len(group))


def _parsed(text: str) -> Baseline:
    if not text.strip():
        raise ValueError("it is empty")
    if conflict := re.search(r"^<{7} ", text, re.M):
        raise ValueError(f"it has a merge conflict at line {text.count(chr(10), 0, conflict.start()) + 1}")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats, parse_int=_whole_number)
    except RecursionError:
        raise too_deep("a value") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error.msg} at line {error.lineno}") from None
    if not isinstance(document, dict) or _VERSION_KEY not in document:
        raise ValueError("it was not written by --write-baseline")
    version, targets = document[_VERSION_KEY], document.get("targets")
    if type(version) is not int or version != VERSION:
        newer = "; upgrade fxlint" if type(version) is int and version > VERSION else ""
        found = "unknown" if isinstance(version, list | dict) else excerpt(repr(version))
        raise ValueError(f"its format is version {found}, and this fxlint reads version {VERSION}{newer}")
    if not isinstance(targets, dict) or not all(isinstance(each, list) for each in targets.values()):
        raise ValueError("`targets` must map each target to a list of findings")
    return Baseline(
        {name: tuple(_entry(each, excerpt(name)) for each in entries) for name, entries in targets.items()}
    )


def _whole_number(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise too_many_digits("it")
    return int(digits)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"`{excerpt(key)}` is given twice")
    return dict(pairs)


def _entry(values: Any, target: str) -> Accepted:
    kinds = dict.fromkeys(("file", "rule", "code", "fingerprint", "severity"), str) | {"count": int}
    for key, kind in kinds.items():
        if not isinstance(values, dict) or type(values.get(key)) is not kind:
            raise ValueError(f"a finding of `{target}` has no valid `{key}`")
    if values["severity"] not in SEVERITY_RANK:
        raise ValueError(f"a finding of `{target}` has no valid `severity`")
    if values["count"] < 1:
        raise ValueError(f"a finding of `{target}` has a `count` of {excerpt(values['count'])}")
    if not re.fullmatch("[0-9a-f]{32}", values["fingerprint"]):
        raise ValueError(f"a finding of `{target}` has no valid `fingerprint`")
    return Accepted(**{key: values[key] for key in kinds})
