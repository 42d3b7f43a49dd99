"""The module classes and the functions of tensors that a file defines."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from fxlint.targets.discovery.index import Index, Symbol

_HELPERS = ("get_inputs", "get_init_inputs")
_TORCH_MODULE = re.compile(r"torch\.(.*\bnn\.(?!.*Parameter$).*|jit\.ScriptModule|fx\.GraphModule)")


@dataclass(frozen=True)
class Definition:
    file: Path
    name: str
    line: int
    is_class: bool
    is_certain: bool = True
    """False for a class with a library's base, of which only the import tells whether it is a module."""
    is_helper: bool = False
    """A private function that its file calls. Only the callers know what it is given."""


def definitions_in(file: Path, index: Index, *, is_named: bool = False) -> list[Definition]:
    """In the order of the source. A file that `is_named` by the user is worth an import on a mere chance."""
    outline, found = index.outline(file), {}
    for name, cls in outline.classes.items():
        bases, has_forward = _ancestry(Symbol(file, name), index, frozenset())
        is_module = any(map(_TORCH_MODULE.fullmatch, bases))
        libraries = {base.partition(".")[0] for base in bases} - sys.stdlib_module_names - {"torch"}
        if is_module or (libraries and (has_forward or outline.uses_torch or is_named)):
            found[cls.line] = Definition(file, name, cls.line, True, is_module or has_forward)
    for name, function in outline.functions.items():
        if name not in _HELPERS and _takes_tensors(Symbol(file, name), index, frozenset()):
            is_helper = name.startswith("_") and name in outline.uses
            found[function.line] = Definition(file, name, function.line, False, is_helper=is_helper)
    return [found[line] for line in sorted(found)]


def _ancestry(cls: Symbol, index: Index, seen: frozenset[Symbol]) -> tuple[set[str], bool]:
    """The bases outside the project, and whether a class on the way to them has a `forward`."""
    if cls.file is None:
        return {cls.name}, False
    outline = index.outline(cls.file).classes.get(cls.name)
    if outline is None or cls in seen:
        return {"?"} if outline is None else set(), False  # An alias or a generated class may be anything.
    bases, has_forward = set[str](), outline.has_forward
    for base in outline.bases:
        for symbol in [Symbol(None, base)] if base == "?" else index.resolve(cls.file, base):
            more, inherits_forward = _ancestry(symbol, index, seen | {cls})
            bases, has_forward = bases | more, has_forward or inherits_forward
    return bases, has_forward


def _takes_tensors(function: Symbol, index: Index, seen: frozenset[Symbol]) -> bool:
    outline = index.outline(function.file).functions.get(function.name) if function.file else None
    if function.file is None or outline is None or function in seen or len(seen) > 4:
        return False
    callees = (each for name in outline.passes_to for each in index.resolve(function.file, name))
    return outline.takes_tensors or any(_takes_tensors(each, index, seen | {function}) for each in callees)
