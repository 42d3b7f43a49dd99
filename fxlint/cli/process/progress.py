"""One line on a terminal that shows how far the run is. It has no thread, so the parent can still fork."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from fxlint.cli.streams import encodable, is_debugging
from fxlint.report.source import printable

_BAR = 20
_ERASE = "\r\x1b[K"


class Progress:
    def __init__(self) -> None:
        self._is_on = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not is_debugging()
        self._start = time.monotonic()
        self._line = ""

    def show(self, done: int, total: int, running: Sequence[str]) -> None:
        if not self._is_on:
            return
        filled = _BAR * done // total
        bar = f"[{'#' * filled}{'.' * (_BAR - filled)}] {done}/{total}" if total > 1 else "checking"
        line = printable(f"{bar} {time.monotonic() - self._start:.0f}s {', '.join(running)}")
        # A line that wraps cannot be erased.
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        self._draw(set_cell_size(line, width) if cell_len(line) > width else line)

    def clear(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if line != self._line:
            self._line = line
            print(_ERASE + encodable(line, sys.stderr.encoding), end="", file=sys.stderr, flush=True)
