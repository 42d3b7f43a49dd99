"""From a directory, a package, a glob or a file to the files that it stands for."""

from __future__ import annotations

import glob
import importlib.util
import os
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from fxlint.errors import TargetError
from fxlint.targets.address import locate
from fxlint.targets.discovery.files import FileFilter


@dataclass(frozen=True)
class SourceFile:
    container: str
    """The path or the module's name, as a target would start."""
    path: Path
    is_named: bool = False


def files_of(target: str, wanted: FileFilter) -> list[SourceFile] | None:
    """None for a target that names one thing, or that does not exist: its own job says so."""
    written = os.path.expanduser(target)
    if os.path.isdir(written):
        return _under(written, wanted)
    if (
        glob.has_magic(written)
        and not os.path.exists(written)
        and not os.path.exists(written.rpartition(":")[0])
    ):
        return _matching(written, wanted)
    try:
        address = locate(target)
    except TargetError:
        return None
    if address.name or address.is_exported:
        return None
    if address.file:
        return [SourceFile(address.container, address.file, is_named=True)]
    return _in_module(address.container, wanted)


def _under(directory: str, wanted: FileFilter) -> list[SourceFile]:
    top = Path(os.path.abspath(directory))
    return [
        SourceFile(Path(directory, each.relative_to(top)).as_posix(), each)
        for each in wanted.files_under(top)
    ]


def _matching(pattern: str, wanted: FileFilter) -> list[SourceFile]:
    if not (names := sorted(glob.glob(pattern, recursive=True))):
        raise TargetError(f"no file matches `{pattern}`")
    parts = Path(pattern).parts
    top = Path(
        os.path.abspath(Path(*parts[: next(n for n, part in enumerate(parts) if glob.has_magic(part))]))
    )
    found = (
        file
        for name in names
        for file in (
            _under(name, wanted) if os.path.isdir(name) else [SourceFile(name, Path(os.path.abspath(name)))]
        )
    )
    return [file for file in found if wanted.includes(file.path, top)]


def _in_module(name: str, wanted: FileFilter) -> list[SourceFile] | None:
    """Nothing is imported to find it."""
    top, *rest = name.split(".")
    spec = PathFinder.find_spec(top, [os.getcwd()])
    if spec is None or spec.origin is None:
        is_loaded = top in sys.modules and sys.modules[top].__spec__ is None
        spec = (None if is_loaded else importlib.util.find_spec(top)) or spec
    spec = spec or PathFinder.find_spec(top, [os.path.abspath("src")])
    places = [*(spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")])] if spec else []
    for place in (Path(os.path.abspath(each), *rest) for each in places):
        if os.path.isdir(place):
            files = list(wanted.files_under(place))
            names = (".".join([name, *each.relative_to(place).with_suffix("").parts]) for each in files)
            pairs = zip(names, files, strict=True)
            return [
                SourceFile(_container(each.removesuffix(".__init__"), file), file) for each, file in pairs
            ]
        if os.path.isfile(file := place.parent / f"{place.name}.py"):
            return [SourceFile(name, file, is_named=True)]
    return None


def _container(module: str, file: Path) -> str:
    return (
        module if all(map(str.isidentifier, module.split("."))) and not module.endswith(".py") else str(file)
    )
