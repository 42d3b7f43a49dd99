"""The outlines of a project's files, joined by their imports."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fxlint.limits import LimitError, check_file
from fxlint.targets.address import package_root, project_directories
from fxlint.targets.discovery.names import expansions, joined
from fxlint.targets.discovery.outline import Outline, outline_of

MAX_MEGABYTES = 4
Remember = Callable[[Path, str, Callable[[], Outline]], Outline]
"""Gives the outline of a file with this digest, making it only if it is not stored."""


@dataclass(frozen=True)
class Symbol:
    """Where a name is defined."""

    file: Path | None
    """None if that is outside the project. The name is then the full one, such as `torch.nn.Module`."""
    name: str
    """Empty for the module itself."""
    via: tuple[Path, ...] = ()
    """The files whose imports lead there."""


class Index:
    def __init__(self, remember: Remember = lambda _file, _digest, make: make()) -> None:
        self._remember = remember
        self.digest = cache(_digest)
        self.outline = cache(self._outline)
        self.resolve = cache(self._resolve)
        self._roots = cache(_roots)
        self._module_at = cache(_module_at)
        self._needs = cache(self._directly_needed)
        self._starred: set[tuple[Path, str]] = set()
        """Where one lookup has followed `import *` already. There may be very many ways to each file."""

    def needed_by(self, files: Iterable[Path]) -> set[Path]:
        """These files, those that define the names that they use, and so on.

        A package's `__init__.py` counts, but not everything else that it imports to export again.
        """
        reached, passed, pending = set[Path](), set[Path](), list(files)
        while pending:
            if (file := pending.pop()) not in reached:
                reached.add(file)
                definitions, on_the_way = self._needs(file) if file.suffix == ".py" else ((), ())
                pending += definitions
                passed.update(on_the_way)
        return reached | passed

    def altered_by(self, file: Path) -> set[Path]:
        """The files whose objects this one changes as it is imported, as by filling a registry."""
        names = self.outline(file).alters
        return {each.file for name in names for each in self.resolve(file, name) if each.file}

    def _outline(self, file: Path) -> Outline:
        try:
            check_file(file, MAX_MEGABYTES)
            return self._remember(file, self.digest(file), lambda: outline_of(file.read_bytes()))
        except (OSError, LimitError) as error:
            return Outline(error=getattr(error, "strerror", None) or str(error))

    def _resolve(self, file: Path, name: str) -> tuple[Symbol, ...]:
        """What a dotted name may mean in a file."""
        self._starred.clear()
        return tuple(self._meanings(file, name, ()))

    def _meanings(self, file: Path, name: str, seen: tuple[tuple[Path, str], ...]) -> Iterator[Symbol]:
        outline, root = self.outline(file), name.partition(".")[0]
        if (file, root) in seen:
            return
        seen = (*seen, (file, root))
        if root in outline.bound:
            yield Symbol(file, name, tuple(each for each, _ in seen))
        for meaning in expansions(name, outline.imports):
            yield from self._imported(file, meaning, seen)
        if not self._names(file, root) and (file, name) not in self._starred:
            self._starred.add((file, name))
            for module in outline.imports.get("*", ()):
                found = self._imported(file, joined(module, name), seen)
                yield from (each for each in found if each.file is None or self._is_defined(each))

    def _names(self, file: Path, root: str) -> bool:
        return root in self.outline(file).bound or root in self.outline(file).imports

    def _is_defined(self, symbol: Symbol) -> bool:
        return not symbol.name or bool(
            symbol.file and symbol.name.partition(".")[0] in self.outline(symbol.file).bound
        )

    def _imported(self, file: Path, full: str, seen: tuple[tuple[Path, str], ...]) -> Iterator[Symbol]:
        level = len(full) - len(full.lstrip("."))
        parts = list(filter(None, full.split(".")))
        if level:
            place = file.parents[min(level, len(file.parents)) - 1]
        else:
            roots = () if parts[0] in sys.builtin_module_names else self._roots(file.parent)
            first = next((root / parts[0] for root in roots if self._module_at(root / parts[0])), None)
            if first is None:
                yield Symbol(None, full, tuple(each for each, _ in seen))
                return
            place, parts = first, parts[1:]
        while True:
            module = self._module_at(place)
            is_submodule = bool(parts) and self._module_at(place / parts[0]) is not None
            if module and module.is_file():
                # A package may export a function under the name of the submodule that defines it.
                may_export = parts and (not is_submodule or self._names(module, parts[0]))
                if may_export and (found := list(self._meanings(module, ".".join(parts), seen))):
                    yield from found
                    if not is_submodule:
                        return
                elif not is_submodule:
                    yield Symbol(module, ".".join(parts), tuple(each for each, _ in seen))
                seen = (*seen, (module, ""))
            if not is_submodule:
                return
            place, parts = place / parts[0], parts[1:]

    def _directly_needed(self, file: Path) -> tuple[set[Path], set[Path]]:
        outline = self.outline(file)
        symbols = [each for name in outline.uses for each in self.resolve(file, name)]
        definitions = {each.file for each in symbols if each.file}
        # A module that is used as a value, as in `getattr(layers, name)`, gives all that it exports.
        for whole in {each.file for each in symbols if each.file and not each.name}:
            exported = (each for name in self.outline(whole).imports for each in self.resolve(whole, name))
            definitions.update(each.file for each in exported if each.file)
        packages = (each / "__init__.py" for each in file.parents if package_root(file) in each.parents)
        return definitions, {*packages, *(file for each in symbols for file in each.via)}


def _digest(file: Path) -> str:
    """Empty for a file that cannot be read."""
    digest = hashlib.sha256()
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except OSError:
        return ""
    return digest.hexdigest()


def _roots(directory: Path) -> list[Path]:
    """Where a file in this directory finds the project's modules, in the order that a check uses."""
    file = directory / "_"
    return list(
        dict.fromkeys([package_root(file), *project_directories(file), Path.cwd(), Path.cwd() / "src"])
    )


def _module_at(place: Path) -> Path | None:
    """The file of the module or package with this path, or the directory of a namespace package."""
    for file in (place / "__init__.py", place.parent / f"{place.name}.py"):
        if os.path.isfile(file):
            return file
    return place if os.path.isdir(place) else None
