"""The options of a guard."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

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
        values["save_to"] = _directory(values["save_to"])
    return GuardOptions(**values)


def _directory(given: object) -> Path:
    """Checked now, since the fault may come days into a run."""
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"`save_to` must be the path of a directory, not {given!r}")
    path = Path(given).expanduser().absolute()
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not existing.is_dir():
        raise UsageError(f"cannot save batches to `{given}`: `{existing}` is not a directory")
    if not os.access(existing, os.W_OK):
        raise UsageError(f"cannot save batches to `{given}`: permission denied")
    return path
