"""Imports the project's files for a sweep: without their training code, and past what they may not do."""

from __future__ import annotations

import ast
import builtins
import marshal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

import torch

from fxlint.sandbox.effects import Refused
from fxlint.source.edits import digest_of
from fxlint.source.frames import is_users_file
from fxlint.source.overlay import source_of
from fxlint.targets.discovery.scripts import is_script, without_work
from fxlint.torch_compat.patches import replaced

_REFUSED = "__fxlint_refused__"
_LEFT_BARE = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@contextmanager
def importing_safely(scratch: Path) -> Iterator[None]:
    """The compiled code is kept in `scratch` for the run's other workers."""
    get_code = SourceFileLoader.get_code

    def code_of(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        return _compiled(path, scratch) if is_users_file(path) else get_code(loader, name)

    setattr(builtins, _REFUSED, Refused)
    with replaced((SourceFileLoader, "get_code", code_of)):
        yield


@contextmanager
def refusing_to_train() -> Iterator[None]:
    """For a top level whose training the source does not show. That statement then ends at once."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Refused("trains")

    with replaced((torch.autograd, "backward", refuse)):
        yield


def _compiled(path: str, scratch: Path) -> CodeType:
    source = source_of(path)
    stored = scratch / digest_of(repr((path, source)))
    with suppress(OSError, EOFError, ValueError):  # Another worker may be halfway through writing it.
        known: CodeType = marshal.loads(stored.read_bytes())
        return known
    tree = ast.parse(source, path)
    if is_script(tree):
        tree = without_work(tree)
    tree.body = list(map(_optional, tree.body))
    code = compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    with suppress(FileExistsError), stored.open("xb") as file:
        file.write(marshal.dumps(code))
    return code


def _optional(node: ast.stmt) -> ast.stmt:
    """A statement that is refused is passed over: a file can do without its log directory."""
    if isinstance(node, _LEFT_BARE) or isinstance(getattr(node, "value", None), ast.Constant):
        return node
    handler = ast.ExceptHandler(ast.Name(_REFUSED, ast.Load()), None, [ast.Pass()])
    return ast.copy_location(ast.Try([node], [handler], [], []), node)
