"""Source excerpts, coloured, with the spans of a finding marked."""

from __future__ import annotations

import keyword
import linecache
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from fxlint.finding import Location
from fxlint.report.html.markup import Html, tag
from fxlint.report.source import portable_path
from fxlint.source.syntax import is_dependency, source_lines

_CONTEXT = 2
_MAX_SPAN = 8
_MAX_CODE = 70
_TOKENS = {"COMMENT": "comment", "STRING": "string", "FSTRING_MIDDLE": "string", "NUMBER": "number"}


@dataclass(frozen=True)
class Mark:
    location: Location
    role: str
    """`call`, `cause`, `fault` or `effect`."""
    label: str = ""
    """The number of its node in the graph."""


def excerpts(marks: Sequence[Mark], root: Path) -> Iterator[Html]:
    """One excerpt for each file that can be read, the user's own first."""
    by_file: dict[str, list[Mark]] = defaultdict(list)
    for mark in marks:
        if source_lines(mark.location):
            by_file[mark.location.file].append(mark)
    for file in sorted(by_file, key=is_dependency):
        origin = tag("span.badge", "dependency") if is_dependency(file) else None
        lines = tag("div.lines", tag("div", _lines(file, by_file[file])), tabindex=0)
        yield tag("figure.source", tag("figcaption", portable_path(file, root), origin), lines)


def code_at(location: Location) -> str:
    """The source of a span, on one short line."""
    lines = source_lines(location)
    if location.end_column and location.end_line in lines:
        lines[location.end_line] = lines[location.end_line][: location.end_column - 1]
    text = " ".join("\n".join(lines.values())[(location.column or 1) - 1 :].split())
    return text if len(text) <= _MAX_CODE else f"{text[: _MAX_CODE - 1]}…"


def _lines(file: str, marks: Sequence[Mark]) -> Iterator[Html]:
    source = tuple(linecache.getlines(file))
    spans = [(mark, list(source_lines(mark.location))[:_MAX_SPAN]) for mark in marks]
    wanted = {n for _, span in spans for n in range(span[0] - _CONTEXT, span[-1] + _CONTEXT + 1)}
    wanted |= {n + 1 for n in wanted if n + 2 in wanted}  # A gap would take as much room as the line.
    wanted &= set(range(1, len(source) + 1))
    numbers = sorted(wanted)
    texts = {number: source[number - 1].rstrip() for number in numbers}
    margin = min((len(text) - len(text.lstrip()) for text in texts.values() if text), default=0)
    for position, (_, run) in enumerate(groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])):
        if position:
            yield tag("div.line.gap", tag("span.number", "⋯"))
        shown = [number for _, number in run]
        filled = [number for number in shown if texts[number]] or shown
        for number in range(filled[0], filled[-1] + 1):
            here = [mark for mark, span in spans if number in span]
            yield _line(number, texts[number], margin, here, _colours(source).get(number, []))


def _line(
    number: int, text: str, margin: int, marks: list[Mark], colours: Sequence[tuple[int, int, str]]
) -> Html:
    tokens, roles = [""] * len(text), [""] * len(text)
    for start, end, kind in colours:
        tokens[start:end] = [kind] * len(tokens[start:end])
    # The narrowest span is painted last, so that one inside another can still be seen.
    covered = [(_columns(mark.location, number, text), mark.role) for mark in marks]
    for (start, end), role in sorted(covered, key=lambda each: (each[0][0] - each[0][1], each[1] == "fault")):
        roles[start:end] = [role] * len(roles[start:end])

    pieces = []
    for role, columns in groupby(range(margin, len(text)), key=roles.__getitem__):
        runs = [(kind, "".join(text[n] for n in run)) for kind, run in groupby(columns, tokens.__getitem__)]
        words = [tag(f"span.py-{kind}", word) if kind else word for kind, word in runs]
        pieces.append(tag(f"mark.{role}", words) if role else words)
    starting = [mark for mark in marks if mark.label and mark.location.line == number]
    labels = [tag(f"span.step.{mark.role}", mark.label) for mark in starting]
    emphasis = "hit" if any(mark.role == "fault" for mark in marks) else ""
    return tag(f"div.line.{emphasis}", tag("span.number", str(number)), tag("code", pieces), labels)


def _columns(location: Location, number: int, text: str) -> tuple[int, int]:
    start = location.column - 1 if location.column and number == location.line else None
    end = location.end_column - 1 if location.end_column and number == location.end_line else len(text)
    return len(text) - len(text.lstrip()) if start is None else start, end


@lru_cache(maxsize=16)
def _colours(source: tuple[str, ...]) -> dict[int, list[tuple[int, int, str]]]:
    """The spans of the keywords, literals and comments on each line."""
    spans = defaultdict(list)
    lines = iter(source)
    with suppress(tokenize.TokenError, SyntaxError):  # The rest then stays uncoloured.
        for token in tokenize.generate_tokens(lambda: next(lines, "")):
            is_keyword = token.type == tokenize.NAME and keyword.iskeyword(token.string)
            if kind := "keyword" if is_keyword else _TOKENS.get(tokenize.tok_name[token.type]):
                (first, start), (last, end) = token.start, token.end
                for n in range(first, last + 1):
                    spans[n].append(
                        (start if n == first else 0, end if n == last else len(source[n - 1]), kind)
                    )
    return spans
