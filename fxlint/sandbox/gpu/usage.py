"""Which stand-ins for a GPU this thread's program has needed."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


def used() -> dict[str, None] | None:
    """Each one as an assumption of the report. None if this thread takes no stand-ins."""
    assumptions: dict[str, None] | None = getattr(_thread, "assumptions", None)
    return assumptions


def note(assumption: str) -> None:
    if (assumptions := used()) is not None:
        assumptions[assumption] = None


@contextmanager
def noting() -> Iterator[None]:
    _thread.assumptions = {}
    try:
        yield
    finally:
        _thread.assumptions = None
