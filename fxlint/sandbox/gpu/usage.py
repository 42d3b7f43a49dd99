"""Which stand-ins for a GPU this thread's program has needed."""

from __future__ import annotations

from contextlib import AbstractContextManager

from fxlint.torch_compat.patches import PerThread

_assumptions: PerThread[dict[str, None] | None] = PerThread(None)


def used() -> dict[str, None] | None:
    """The stand-ins used so far, as assumptions for the report. None if this thread takes none."""
    return _assumptions.value


def note(assumption: str) -> None:
    if (assumptions := used()) is not None:
        assumptions[assumption] = None


def noting() -> AbstractContextManager[None]:
    return _assumptions.set_to({})
