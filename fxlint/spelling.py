"""Small helpers for the wording of messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that a misspelt one most resembles, if any is close."""
    # Leading dashes would make any two flags look alike.
    by_key = {candidate.lower().lstrip("-"): candidate for candidate in known}
    key = name.lower().lstrip("-")
    matches = difflib.get_close_matches(key, by_key, n=5)
    # A name is more often cut short than mistyped: `bfloat` is `bfloat16`, though nearer to `float`.
    matches.sort(key=lambda match: not match.startswith(key))
    return by_key[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str], label: str | None = None) -> str:
    """The tail of a message about an unknown name: the nearest known one, or else a list under `label`."""
    names = list(known)
    if match := nearest(name, names):
        return f"; did you mean `{match}`?"
    return f"; {label} {quoted(names)}" if label and names else ""


def quoted(names: Iterable[str], limit: int = 8) -> str:
    """Such as "`a`, `b` and `c`"."""
    parts = [f"`{name}`" for name in names]
    if len(parts) > limit:
        parts[limit - 1 :] = [f"{len(parts) - limit + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def listed(names: Sequence[str], limit: int = 3) -> str:
    """Such as "a, b, c and 4 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def described(value: object) -> str:
    """A value of the wrong kind. `'100'` alone would look like a fine number."""
    return f"the string {excerpt(repr(value))}" if isinstance(value, str) else excerpt(repr(value))


def excerpt(value: object, limit: int = 100) -> str:
    """What the user gave, with the middle left out if it is too long to repeat."""
    text = str(value)
    return text if len(text) <= limit else f"{text[: limit - 25]} ... {text[-20:]}"


def counted(number: int, noun: str) -> str:
    """Such as "1 warning" or "2 warnings"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def number(value: float) -> str:
    """Such as "65,504", "0.25" or "3.4e+38". Integers come in full: their last digit can matter."""
    if isinstance(value, int) or (abs(value) < 1e7 and float(value).is_integer()):
        return f"{int(value):,}" if abs(value) < 1e20 else f"{float(value):.3g}"
    short = f"{value:.3g}"
    return "NaN" if short == "nan" else f"{value:.9g}" if abs(float(short)) == 1 else short
