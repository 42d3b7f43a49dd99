"""Small helpers for the wording of messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def suggest(name: str, known: Iterable[str], label: str | None = None) -> str:
    """The tail of a message about an unknown name: the nearest known one, or else a list under `label`."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    if nearest:
        return f"; did you mean `{by_lowercase[nearest[0]]}`?"
    return f"; {label} {quoted(by_lowercase.values())}" if label and by_lowercase else ""


def quoted(names: Iterable[str], limit: int = 8) -> str:
    """Such as "`a`, `b` and `c`"."""
    parts = [f"`{name}`" for name in names]
    if len(parts) > limit:
        parts[limit - 1 :] = [f"{len(parts) - limit + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def counted(number: int, noun: str) -> str:
    """Such as "1 warning" or "2 warnings"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
