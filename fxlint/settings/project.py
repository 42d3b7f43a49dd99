"""A project's validated settings, and which of its targets a name or an object is."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fxlint.config import Options, with_sizes

DEFAULT_TIMEOUT = 600.0
TIMEOUT_IF_FOUND = 60.0
"""A guess can make a loop endless, and nobody asked for this target by name."""


@dataclass(frozen=True)
class Entry:
    """One of `[[tool.fxlint.targets]]`."""

    container: str
    """The file or module, as it is written there."""
    name: str
    """The dotted name within it. Empty if the entry stands for all that is in it."""
    file: Path | None
    """The absolute path, unless `container` names a module."""
    options: Options
    """Its own, over the project's."""
    inputs: tuple[str, ...] = ()
    init: Mapping[str, Any] = field(default_factory=dict)
    """Constructor arguments, by names such as `config.width`."""
    timeout: float = DEFAULT_TIMEOUT
    variant: str = ""
    """What tells it from the other entries for the same target, such as `autocast=float16`."""

    def is_in(self, container: str, file: Path | None) -> bool:
        """Whether it is in this file or module, however each of the two is written."""
        if self.file and file:
            return os.path.realpath(self.file) == os.path.realpath(file)
        if self.file:
            return _is_file_of(container, self.file)
        return _is_file_of(self.container, file) if file else self.container == container

    def holds(self, file: Path) -> bool:
        """Whether it is a directory, a package or a glob that has this file in it."""
        if self.name:
            return False
        if self.file is None:
            return any(_is_file_of(self.container, each / "__init__.py") for each in file.parents)
        pattern = self.file.as_posix()
        return any(_fits(each.as_posix(), pattern) for each in (file, *file.parents))

    def names(self, model: object) -> bool:
        """Whether it names this function, this module, or this module's class."""
        definition = model if inspect.isroutine(model) or inspect.isclass(model) else type(model)
        if self.name in ("", definition.__qualname__):
            code = getattr(definition, "__code__", None) or _code_of_class(definition)
            module = sys.modules.get(definition.__module__)
            file = getattr(module, "__file__", None) or getattr(code, "co_filename", None)
            if self.is_in(definition.__module__, Path(file) if file else None):
                return True
            if file and self.holds(Path(file)):
                return True
        return bool(self.name) and any(found is model or found is definition for found in self._loaded())

    def _loaded(self) -> Iterable[object]:
        """What the name holds, wherever its file has been imported: an instance, or a re-exported class."""
        stem = self.file.stem if self.file else self.container.rpartition(".")[2]
        for name, module in list(sys.modules.items()):
            if stem in ("__init__", name.rpartition(".")[2]) or name == "__main__":
                file = getattr(module, "__dict__", {}).get("__file__")
                if isinstance(file, str) and self.is_in(name, Path(file)):
                    found: object = module
                    for part in self.name.split("."):
                        found = getattr(found, part, None)
                    yield found


@dataclass(frozen=True)
class Project:
    root: Path
    """The directory of the settings. Without any, that of the repository, or else the working directory."""
    options: Options
    file: Path | None = None
    entries: tuple[Entry, ...] = ()
    timeout: float = DEFAULT_TIMEOUT
    """Seconds for each target. 0 sets no limit."""
    jobs: int | None = None
    exclude: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    init: Mapping[str, Any] = field(default_factory=dict)
    """These two apply to each target that takes their names."""

    def entry_of(self, model: object) -> Entry | None:
        """The first entry that names a module or function, or else the first for its whole file."""
        model = _unwrapped(model)
        ordered = sorted(
            self.entries, key=lambda entry: (not entry.name, not entry.container.endswith(".py"))
        )
        return next((entry for entry in ordered if entry.names(model)), None)


def spec_name(spec: str) -> str:
    return spec.partition("=")[0].strip()


def merged_inputs(configured: Iterable[str], given: Collection[str]) -> list[str]:
    """A given spec replaces the configured one of the same name."""
    names = set(map(spec_name, given))
    return [*(spec for spec in configured if spec_name(spec) not in names), *given]


def with_used_dims(options: Options, specs: Iterable[str], keep: Collection[str] = ()) -> Options:
    """Drop the sizes that no spec uses: the project's limits are for the targets that have those sizes."""
    used = {*keep, *(word for spec in specs for word in re.findall(r"\w+", spec.partition("=")[2]))}
    return with_sizes(options, used)


def _fits(path: str, pattern: str) -> bool:
    """As `glob` has it, `*` stays within a directory."""
    parts = [
        ".*" if each == "**/" else "[^/]*" if each == "*" else "[^/]" if each == "?" else re.escape(each)
        for each in re.split(r"(\*\*/|\*|\?)", pattern)
    ]
    return re.fullmatch("".join(parts), path) is not None


def _is_file_of(module: str, file: Path) -> bool:
    parts = (file.parent if file.stem == "__init__" else file.with_suffix("")).parts
    return parts[-module.count(".") - 1 :] == tuple(module.split("."))


def _code_of_class(definition: object) -> object:
    return getattr(getattr(definition, "__dict__", {}).get("forward"), "__code__", None)


def _unwrapped(model: Any) -> Any:
    """What `torch.compile`, a decorator or `.forward` stands for."""
    if inspect.ismethod(model) and model.__name__ in ("forward", "__call__"):
        model = model.__self__
    model = getattr(model, "_orig_mod", model)
    return inspect.unwrap(model) if inspect.isfunction(model) else model
