"""Keeps one target's imports and global settings from reaching the next."""

from __future__ import annotations

import importlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from fxlint.sandbox.isolation import restoring_generators
from fxlint.source.frames import is_installed

MADE_UP_PREFIX = "_fxlint_target_"
"""Starts the name of a module that cannot be imported under its own."""

_SEED = 0

# The top-level names of the installed libraries that targets have imported so far.
_libraries: set[str] = set()


def reseed() -> None:
    torch.manual_seed(_SEED)
    np.random.seed(_SEED)
    random.seed(_SEED)


@contextmanager
def preserved_settings(program_name: str) -> Iterator[None]:
    """Undo what scripts commonly change in the process, and hide fxlint's own arguments from them."""
    argv, directory = sys.argv, os.getcwd()
    dtype, device, grad = torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()
    sys.argv = [program_name]
    try:
        with restoring_generators():
            yield
    finally:
        sys.argv = argv
        os.chdir(directory)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(grad)
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)


@contextmanager
def import_scope(first: Path, others: Sequence[Path], forgotten: dict[str, ModuleType]) -> Iterator[None]:
    """Search `first` before the installed packages and `others` after them, for the length of the block.

    The user's own modules are then moved from `sys.modules` to `forgotten`, so that the next target can
    have another `utils.py`. Installed libraries stay: they are slow to import, and many break if reloaded.
    """
    hidden = _take(
        {name for name in _libraries if _provides(first, name)} if not is_installed(first) else set()
    )
    path, no_bytecode, loaded = list(sys.path), sys.dont_write_bytecode, _top_level_names()
    searched = [str(directory) for directory in (first, *others)]
    sys.path[:] = [searched[0], *path, *searched[1:]]
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added = [entry for entry in sys.path if entry not in path]
        roots = {Path(os.path.abspath(entry)) for entry in (*searched, *added) if not is_installed(entry)}
        new = _top_level_names() - loaded
        local = {
            name
            for name in new
            if name.startswith(MADE_UP_PREFIX) or _comes_from(sys.modules.get(name), roots)
        }
        forgotten.update(_take(local))
        _libraries.update(new - local - sys.stdlib_module_names)
        sys.modules.update(hidden)
        sys.path[:] = [*path, *(entry for entry in added if is_installed(entry))]
        sys.dont_write_bytecode = no_bytecode


def _top_level_names() -> set[str]:
    return {name for name in list(sys.modules) if "." not in name}


def _take(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


def _provides(directory: Path, name: str) -> bool:
    return (directory / f"{name}.py").is_file() or (directory / name / "__init__.py").is_file()


def _comes_from(module: ModuleType | None, roots: set[Path]) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return False
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return any(Path(os.path.abspath(place)).parent in roots for place in places)
