"""Which stand-ins for a GPU this thread's program has needed."""

from __future__ import annotations

from contextlib import AbstractContextManager

from fxlint.torch_compat.patches import PerThread

_assumptions: PerThread[dict[str, None] | None] = PerThread(None)


def used() -> dict[str, None] | None:
    """Each one as an assumption of the report. None if this thread takes no stand-ins."""
    return _assumptions.value


def note(assumption: str) -> None:
    if (assumptions := used()) is not None:
        assumptions[assumption] = None


def noting() -> AbstractContextManager[None]:
    return _assumptions.set_to({})
