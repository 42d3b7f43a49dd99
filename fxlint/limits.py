"""How large a spec, an option or a file of settings may be. Past these, reading it could hang or crash."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from fxlint.errors import UsageError
from fxlint.spelling import excerpt

MAX_CHARACTERS = 10_000
MAX_NAME = 200
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_ENTRIES = 1_000
"""Of specs, constructor arguments, named sizes, rules or targets in one list."""
MAX_DIGITS = 308
"""A longer whole number has no float."""
MAX_SIZE = 2**63 - 1


class LimitError(UsageError):
    """What the user gave is past a limit, whether or not it is well formed."""


def check_value(value: Any, what: str) -> None:
    """Refuse a string, a number or a nest of containers that is too large to work on, or to print."""
    level, seen = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str) and len(item) > MAX_CHARACTERS:
                raise LimitError(f"{what} has over {MAX_CHARACTERS:,} characters: `{excerpt(item)}`")
            if isinstance(item, numbers.Rational) and abs(int(item.numerator)) >= 10**MAX_DIGITS:
                raise too_many_digits(what)
            if isinstance(item, Mapping | list | tuple | set | frozenset):
                if (seen := seen + len(item)) > MAX_VALUES:
                    raise LimitError(f"{what} holds over {MAX_VALUES:,} values")
                inner += [*item, *item.values()] if isinstance(item, Mapping) else item
        if not (level := inner):
            return
    raise too_deep(what)


def too_deep(what: str) -> LimitError:
    return LimitError(f"{what} is nested over {MAX_DEPTH} deep")


def too_many_digits(what: str) -> LimitError:
    return LimitError(f"{what} has a number of over {MAX_DIGITS} digits")


def check_name(name: str) -> None:
    if len(name) > MAX_NAME:
        raise LimitError(f"the name `{excerpt(name)}` has over {MAX_NAME} characters")


def limited(items: Iterable[Any], plural: str) -> list[Any]:
    """The items as a list. An endless iterator is refused too."""
    taken = list(islice(items, MAX_ENTRIES + 1))
    if len(taken) > MAX_ENTRIES:
        raise LimitError(f"there are over {MAX_ENTRIES:,} {plural}")
    return taken


def check_file(file: Path, megabytes: int) -> None:
    if file.stat().st_size > megabytes << 20:
        raise LimitError(f"it is larger than {megabytes} MB")
