"""Edits to a file's text: applying them, and finding those between two texts."""

from __future__ import annotations

import difflib
import hashlib
import io
import itertools
import linecache
from collections.abc import Iterable, Iterator

from fxlint.finding import Edit


def text_of(file: str) -> str:
    """A file as Python reads it, with `\\n` at each line's end."""
    return "".join(linecache.getlines(file))


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def lines_of(text: str) -> list[str]:
    """Unlike `splitlines`, this does not break at a form feed."""
    return io.StringIO(text, newline="").readlines()


def spliced(text: str, edits: Iterable[Edit]) -> str:
    """Edits at one place keep their order. New lines end as the line does that they are put in."""
    lines = [*lines_of(text), ""]
    starts, parts, done = [0, *itertools.accumulate(map(len, lines))], [], 0
    for edit in sorted(edits, key=lambda each: (each.line, each.column)):
        start = starts[edit.line - 1] + edit.column - 1
        if start < done:
            raise ValueError("two edits overlap")
        ends = (each[len(each.rstrip("\r\n")) :] for each in (lines[edit.line - 1], lines[0]))
        parts += [text[done:start], edit.text.replace("\n", next(filter(None, ends), "\n"))]
        done = starts[edit.end_line - 1] + edit.end_column - 1
    return "".join([*parts, text[done:]])


def edits_between(file: str, old: str, new: str) -> Iterator[Edit]:
    """One for each run of lines that changed, or for each line where the run keeps its length."""
    before, after = lines_of(old), lines_of(new)
    for kind, first, last, start, end in _opcodes(before, after):
        if kind == "replace" and last - first == end - start:
            for offset in range(last - first):
                yield _trimmed(file, first + offset + 1, before[first + offset], after[start + offset])
        elif kind != "equal":
            yield _trimmed(file, first + 1, "".join(before[first:last]), "".join(after[start:end]))


def earlier_lines(old: str, new: str) -> dict[int, int]:
    """For each line of the new text, the old one that it was. An added line goes with the one after it."""
    found = {}
    for _, first, last, start, end in _opcodes(lines_of(old), lines_of(new)):
        for line in range(start, end):
            found[line + 1] = max(first, last - (end - line)) + 1
    return found


def unified_diff(name: str, old: str, new: str) -> str:
    return "".join(difflib.unified_diff(lines_of(old), lines_of(new), name, name))


def _opcodes(before: list[str], after: list[str]) -> list[tuple[str, int, int, int, int]]:
    return list(difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes())


def _shared(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, first, second)))


def _trimmed(file: str, line: int, old: str, new: str) -> Edit:
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])

    def position(offset: int) -> tuple[int, int]:
        return line + old.count("\n", 0, offset), offset - old.rfind("\n", 0, offset)

    return Edit(file, *position(head), *position(len(old) - tail), new[head : len(new) - tail])
