"""Source lines with labelled underlines, in the manner of rustc."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from rich.cells import cell_len
from rich.text import Text

from fxlint.finding import Location
from fxlint.report.source import place, printable
from fxlint.source.syntax import source_lines

FRAME = "bold blue"


@dataclass(frozen=True)
class Label:
    """An underlined span, and what to say about it."""

    location: Location
    message: str = ""
    mark: str = "^"
    style: str = ""
    max_lines: int = 3
    """How many of the span's first lines to show."""


class Snippet:
    """Draws the lines of one diagnostic against a gutter that fits all their numbers."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._labels = [
            (label, dict(islice(lines.items(), label.max_lines)))
            for label in labels
            if (lines := source_lines(label.location))
        ]
        self._width = max([2, *(len(str(max(lines))) for _, lines in self._labels)])

    def shows(self, location: Location | None) -> bool:
        """Whether there is source to draw for a label's location."""
        return any(label.location == location for label, _ in self._labels)

    def pointer(self, text: str, arrow: str = "-->") -> Text:
        return Text.assemble(" " * self._width, (arrow, FRAME), " ", text)

    def footnote(self, title: str, message: str) -> list[Text]:
        return hanging(Text.assemble(" " * self._width, (" = ", FRAME), (f"{title}: ", "bold")), message)

    def body(self, file: str | None) -> Iterator[Text]:
        """The labels in the order given, which is the order of events. `file` was named just above."""
        if self._labels and self._labels[0][0].location.file == file:
            yield self._gutter()
        for _, group in groupby(
            self._labels, key=lambda item: (item[0].location.file, item[0].location.line)
        ):
            together = list(group)
            first = together[0][0]
            if first.location.file != file:
                file = first.location.file
                yield self._gutter()
                yield self.pointer(place(first.location), ":::")
                yield self._gutter()
            yield from self._span(together)

    def _span(self, labels: list[tuple[Label, dict[int, str]]]) -> Iterator[Text]:
        """Labels that start on the same line, with each of their lines printed once."""
        for number, line in max((lines for _, lines in labels), key=len).items():
            yield self._gutter(number) + Text(f" {printable(line)}".rstrip())
            drawn = set()
            for label, lines in labels:
                if number not in lines:
                    continue
                start, end = _cells(label.location, number, line)
                message = label.message if number == max(lines) else ""
                if not message and (not line or (start, end, label.mark) in drawn):
                    continue
                drawn.add((start, end, label.mark))
                yield from self._underline(label, start, end, message)

    def _underline(self, label: Label, start: int, end: int, message: str) -> Iterator[Text]:
        marks = label.mark * max(end - start, 1)
        for part in message.splitlines() or [""]:
            words = f"{marks} {printable(part)}".rstrip()
            yield Text.assemble(self._gutter(), " " * (start + 1), (words, label.style))
            marks = " " * len(marks)

    def _gutter(self, number: int | None = None) -> Text:
        return Text.assemble((f"{number or '':>{self._width}} |", FRAME))


def hanging(head: Text, message: str, style: str = "") -> list[Text]:
    """A message after `head`, with its later lines set under its first."""
    first, *rest = message.splitlines() or [""]
    indent = " " * head.cell_len
    return [
        Text.assemble(head, (printable(first), style)),
        *(Text(f"{indent}{printable(line)}".rstrip()) for line in rest),
    ]


def _cells(location: Location, number: int, line: str) -> tuple[int, int]:
    """The terminal cells that a span covers on one of its lines."""
    start, end = len(line) - len(line.lstrip()), len(line)
    if location.column is not None:
        if number == location.line:
            start = max(location.column - 1, 0)
        if number == (location.end_line or location.line):
            end = start + 1 if location.end_column is None else location.end_column - 1
    return cell_len(printable(line[:start])), cell_len(printable(line[:end]))
