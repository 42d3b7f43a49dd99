"""The installed libraries that a file's first target imported, so that its others need not wait for them."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fxlint.source.frames import is_installed


@dataclass(frozen=True)
class Libraries:
    modules: tuple[str, ...]
    variables: Mapping[str, str]
    """The environment in which they were imported: a script may choose a library's backend there."""
    then: Callable[[], None] | None = None
    """What else all the tasks need done first."""

    def load(self) -> None:
        from fxlint.sandbox.environment import environment

        before = dict(os.environ)
        os.environ.update(self.variables)
        with environment(weightless=False):
            for name in self.modules:
                if name not in sys.modules:
                    importlib.import_module(name)
        os.environ.clear()
        os.environ.update(before)
        if self.then:
            self.then()


def imported_since(earlier: frozenset[str]) -> Libraries:
    names = [
        name
        for name, module in list(sys.modules.items())
        if name not in earlier and _is_library(name, module)
    ]
    return Libraries(tuple(names), dict(os.environ))


def _is_library(name: str, module: object) -> bool:
    # Not getattr, which would set off a lazy module.
    spec = (
        object.__getattribute__(module, "__dict__").get("__spec__") if isinstance(module, type(sys)) else None
    )
    if spec is None or spec.name != name or not spec.has_location:
        return False
    if any(name.rsplit(".", depth)[0] not in sys.modules for depth in range(name.count(".") + 1)):
        return False  # It is left over from a package that failed to import.
    return name.startswith("fxlint.") or is_installed(spec.origin)
