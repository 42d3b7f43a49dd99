"""Imports a target's file or module, and finds the named object in it."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fxlint.errors import TargetError
from fxlint.sandbox.structure import names_used_by
from fxlint.source.syntax import definition_of, is_stub
from fxlint.spelling import nearest, quoted, suggest
from fxlint.targets.address import Address, package_root, project_directories, relative_reach
from fxlint.targets.failure import CannotImport, NothingToCheck, running_user_code
from fxlint.targets.isolation import MADE_UP_PREFIX, import_scope, reseed

_HELPERS = ("get_inputs", "get_init_inputs")
_USUAL_IMPORTS = ("torch", "nn", "F", "np", "math")

# The user's modules as earlier targets imported them, by the directory that they were imported from.
_earlier: dict[Path, dict[str, ModuleType]] = {}


@contextmanager
def search_path(address: Address) -> Iterator[None]:
    """Let the target import its siblings, its package and the working directory's modules."""
    root, *others = search_directories(address)
    imported: dict[str, ModuleType] = {}
    try:
        with import_scope(root, others, imported):
            yield
    finally:
        _earlier[root] = imported | _earlier.get(root, {})


def import_target(address: Address) -> ModuleType:
    """Import afresh, so that no target sees what an earlier one did to a module's globals."""
    root = _root(address)
    reseed()
    try:
        return _import(address)
    except TargetError:
        # Code that registers an op or a config class by name cannot run twice. Use its first import.
        if not _earlier.get(root):
            raise
    sys.modules.update(_earlier[root])
    reseed()
    return _import(address)


def find_object(module: ModuleType, address: Address) -> Any:
    if not address.name:
        names = _likely_targets(module)
        choices = f"; it defines {quoted(names)}" if names else ""
        example = f"{address.container}:{_main_target(module, names)}"
        raise TargetError(f"say what to check in `{address.container}`, as in `{example}`{choices}")
    found: Any = module
    owner = address.container
    for part in address.name.split("."):
        with running_user_code(f"looking up `{address.name}`"):
            exists = hasattr(found, part)
        if not exists:
            public = [name for name in dir(found) if not name.startswith("_") and name not in _USUAL_IMPORTS]
            likely = _likely_targets(module) if found is module else []
            hint = suggest(part, likely) or suggest(part, public) or suggest(part, likely, "it defines")
            raise TargetError(f"`{owner}` has no `{part}`{hint}")
        found, owner = getattr(found, part), part
    return found


def find_definition(module: ModuleType, name: str) -> Any:
    """A class or function that the file's source was seen to define."""
    found = vars(module).get(name)
    if inspect.isclass(found):
        is_target = issubclass(found, torch.nn.Module) and _is_runnable(found)
    else:
        is_target = callable(found)
    if not is_target:
        raise NothingToCheck(f"`{name}` is no module that can be called")
    return found


def _is_runnable(cls: type[torch.nn.Module]) -> bool:
    return (
        cls.forward is not torch.nn.Module.forward
        or cls.__call__ is not torch.nn.Module.__call__
        or hasattr(cls, "training_step")
    ) and not (
        inspect.isabstract(cls)
        or (cls.forward is not torch.nn.Module.forward and is_stub(definition_of(cls.forward)))
    )


def _import(address: Address) -> ModuleType:
    try:
        with running_user_code(f"importing `{address.container}`"):
            return _import_file(address.file) if address.file else importlib.import_module(address.container)
    except TargetError as error:
        cause = error.__cause__
        absent = cause.name if isinstance(cause, ModuleNotFoundError) else None
        if address.file is None and absent and f"{address.container}.".startswith(f"{absent}."):
            raise TargetError(f"there is no module `{absent}`{_nearest_module(absent)}") from None
        raise CannotImport(str(error), error.location) from cause


def _import_file(file: Path) -> ModuleType:
    root = package_root(file)
    parts = file.relative_to(root).with_suffix("").parts
    reach = relative_reach(file)
    is_in_package = len(parts) > 1 and _resolves_to(parts[0], root / parts[0] / "__init__.py")
    if is_in_package and "." not in file.stem and reach < len(parts):
        # Under its full name, so that relative imports work.
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    if reach:
        return _import_in_made_up_package(file, file.parents[min(reach, len(file.parents)) - 1])

    # Under its own name if that is free, so that a sibling which imports it back gets the same module.
    is_free = file.stem.isidentifier() and file.stem not in sys.stdlib_module_names
    if is_free and _resolves_to(file.stem, file):
        return importlib.import_module(file.stem)
    return _import_as(_made_up_name(file), file)


def _import_in_made_up_package(file: Path, top: Path) -> ModuleType:
    """For relative imports in a directory that has no `__init__.py`, or no name that Python can import."""
    name = _made_up_name(top)
    for directory in (top, *(each for each in reversed(file.parents) if top in each.parents)):
        name += "" if directory == top else f".{directory.name.replace('.', '_')}"
        if (directory / "__init__.py").is_file():
            _import_as(name, directory / "__init__.py")
        elif name not in sys.modules:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(directory)]
            sys.modules[name] = importlib.util.module_from_spec(spec)
    return _import_as(f"{name}.{file.stem.replace('.', '_')}".removesuffix(".__init__"), file)


def _made_up_name(path: Path) -> str:
    return f"{MADE_UP_PREFIX}{zlib.crc32(os.fsencode(path)):x}"


def _import_as(name: str, file: Path) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        SourceFileLoader(name, str(file)).exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _resolves_to(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # A loaded module without a spec, such as __main__.
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file.resolve()


def search_directories(address: Address) -> list[Path]:
    """The first comes before the installed packages, and the others after them."""
    own = project_directories(address.file) if address.file else ()
    return [_root(address), *own, Path.cwd(), Path.cwd() / "src"]


def _root(address: Address) -> Path:
    return package_root(address.file) if address.file else Path.cwd()


def _nearest_module(absent: str) -> str:
    parent, dot, last = absent.rpartition(".")
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    name = nearest(last, [module.name for module in pkgutil.iter_modules(path)])
    return f"; did you mean `{parent}{dot}{name}`?" if name else ""


def main_target(module: ModuleType) -> str:
    """What a file's `get_inputs()` is most likely meant for."""
    names = _likely_targets(module)
    return "Model" if "Model" in names else _main_target(module, names)


def _main_target(module: ModuleType, names: list[str]) -> str:
    """A file defines its parts before the whole, so this is the last model that no other one builds."""
    values = {name: vars(module)[name] for name in names}
    classes = {name: value for name, value in values.items() if inspect.isclass(value)}
    # Some files put the whole first, which shows in the names that its constructor uses.
    parts = {
        part
        for name, cls in classes.items()
        for part in names_used_by(getattr(cls.__init__, "__code__", None))
        if part != name
    }
    wholes = [name for name in classes if name not in parts]
    models = [name for name, value in values.items() if not inspect.isfunction(value)]
    return (wholes or models or names or ["Model"])[-1]


def _likely_targets(module: ModuleType) -> list[str]:
    """The module's own models, then its own functions."""
    models, functions = [], []
    for name, value in vars(module).items():
        if name.startswith("_") or name in _HELPERS:
            continue
        is_own = (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__
        if isinstance(value, torch.nn.Module):
            models.append(name)
        elif is_own and inspect.isfunction(value):
            functions.append(name)
        elif is_own and issubclass(value, torch.nn.Module):
            models.append(name)
    return models + functions
