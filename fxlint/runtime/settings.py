"""The options of a guard."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from fxlint.config import writable_directory
from fxlint.errors import NumericalError, UsageError
from fxlint.spelling import suggest

_CHOICES = {"checks": ("flagged", "unproven"), "on_fault": ("raise", "warn")}


@dataclass(frozen=True)
class GuardOptions:
    checks: Literal["flagged", "unproven"] = "flagged"
    on_fault: Literal["raise", "warn"] | Callable[[NumericalError], object] = "raise"
    save_to: Path | None = None
    every: int = 1
    """How many steps pass between two reads of the checks."""


GUARD_OPTIONS = tuple(option.name for option in fields(GuardOptions))


def make_guard_options(given: Mapping[str, Any]) -> GuardOptions:
    values = {name: value for name, value in given.items() if value is not None}
    for name, choices in _CHOICES.items():
        value = values.get(name, choices[0])
        if value not in choices and not (name == "on_fault" and callable(value)):
            raise UsageError(f"`{name}` cannot be {value!r}{suggest(str(value), choices, 'there are')}")
    every = values.get("every", 1)
    if type(every) is not int or every < 1:
        raise UsageError(f"`every` must be a whole number of steps from 1 up, not {every!r}")
    if "save_to" in values:
        values["save_to"] = writable_directory(values["save_to"], "save batches")
    return GuardOptions(**values)
