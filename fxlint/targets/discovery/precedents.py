"""How the project itself constructs a class: in its code, its tests and its docstrings."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fxlint.limits import LimitError, check_file
from fxlint.source.frames import is_installed
from fxlint.targets.address import package_root, project_directories
from fxlint.targets.discovery.files import FileFilter
from fxlint.targets.discovery.index import MAX_MEGABYTES, Index
from fxlint.targets.discovery.names import dotted, joined

_MOST = 8


@dataclass(frozen=True)
class Precedent:
    """One call. Each argument is written as `--init` takes it, or is None if the call computes it."""

    args: tuple[str | None, ...]
    kwargs: tuple[tuple[str, str | None], ...]
    is_real: bool
    """Whether the project runs with these values. Those of a test or a docstring are only examples."""


class Precedents:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._callers_under = cache(_callers_under)

    def of(self, file: Path, name: str) -> tuple[Precedent, ...]:
        """The calls of a class, with the real ones first."""
        top, found = _project_of(file), dict[Precedent, None]()
        callers = self._callers_under(top, top == file.parent and _is_loose(file))[name.encode()]
        for caller, site in ((each, site) for each in callers for site in self._index.outline(each).calls):
            if site.callee.rpartition(".")[2] != name:
                continue
            symbols = self._index.resolve(caller, site.callee)
            # A docstring seldom imports what it shows.
            if any(each.file == file for each in symbols) or (site.is_example and caller == file):
                args = tuple(self._portable(each, caller, file) for each in site.args)
                kwargs = tuple((key, self._portable(each, caller, file)) for key, each in site.kwargs)
                if any([*args, *(value for _, value in kwargs)]):
                    is_real = not site.is_example and FileFilter().includes(caller, top)
                    found[Precedent(args, kwargs, is_real)] = None
        return tuple(sorted(found, key=lambda each: not each.is_real)[:_MOST])

    def _portable(self, text: str | None, caller: Path, file: Path) -> str | None:
        """An argument with its names as the class's own file can look them up."""
        if text is None:
            return None
        tree = ast.parse(text, mode="eval")
        names = _Renaming(self._index, caller, file)
        text = ast.unparse(names.visit(tree))
        return None if names.has_failed else f"({text})" if dotted(tree.body) else text


class _Renaming(ast.NodeTransformer):
    def __init__(self, index: Index, caller: Path, file: Path) -> None:
        self._index, self._caller, self._file = index, caller, file
        self.has_failed = False

    def visit(self, node: ast.AST) -> ast.AST:
        if (name := dotted(node)) is None:
            return self.generic_visit(node)
        for symbol in self._index.resolve(self._caller, name):
            if symbol.file is None and symbol.name.startswith(("torch.", "functools.partial")):
                return ast.Name(symbol.name)
            outline = symbol.file and self._index.outline(symbol.file)
            if symbol.file and outline and symbol.name.partition(".")[0] in outline.classes:
                path = symbol.file.relative_to(package_root(symbol.file)).with_suffix("")
                module = ".".join(path.parts).removesuffix(".__init__")
                return ast.Name(symbol.name if symbol.file == self._file else joined(module, symbol.name))
        self.has_failed = True
        return node


def _callers_under(top: Path, is_flat: bool) -> dict[bytes, list[Path]]:
    """The files in which each name may be called. Parsing all of a project for one class would take long."""
    callers = defaultdict(list)
    for file in sorted(top.glob("*.py")) if is_flat else FileFilter(with_tests=True).files_under(top):
        with suppress(OSError, LimitError):  # Such a file is no precedent.
            check_file(file, MAX_MEGABYTES)
            for name in set(re.findall(rb"\b(_*[A-Z]\w*)\(", file.read_bytes())):
                callers[name].append(file)
    return callers


def _project_of(file: Path) -> Path:
    directories = project_directories(file)
    if len(directories) > 1 and not is_installed(file):
        return directories[-2]
    root = package_root(file)
    return root if root == file.parent else root / file.relative_to(root).parts[0]


def _is_loose(file: Path) -> bool:
    """A file in no project or package may lie in a home directory, which is too much to search."""
    return len(project_directories(file)) == 1 and package_root(file) == file.parent
