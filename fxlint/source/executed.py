"""Which files' code has run. The cache depends on those."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_collections: list[set[str]] = []


@contextmanager
def collecting_files() -> Iterator[set[str]]:
    """Gather the files whose functions run in the `noting_files` blocks inside this one."""
    _collections.append(files := set[str]())
    try:
        yield files
    finally:
        _collections.pop()


@contextmanager
def noting_files() -> Iterator[None]:
    """A block that runs the user's code. Watching slows Python down, so fxlint's own work stays outside."""
    if not _collections or sys.gettrace() is not None:
        yield
        return
    add = _collections[-1].add

    def on_call(frame: FrameType, *_: Any) -> None:
        add(frame.f_code.co_filename)

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)
