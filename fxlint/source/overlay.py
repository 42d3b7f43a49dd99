"""Running the user's code as if some files had been edited, with nothing written."""

from __future__ import annotations

import ast
import gc
import linecache
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from unittest.mock import patch

from fxlint.source.edits import lines_of, text_of
from fxlint.source.syntax import qualified_name

Texts = Mapping[str, str]
"""The edited text of some files, by their real paths."""

_texts: dict[str, str] = {}
_real_path = cache(os.path.realpath)


def source_of(file: str) -> str | bytes:
    """What to compile for a file."""
    return _texts.get(_real_path(file)) or Path(file).read_bytes()


def loaded_functions(file: str) -> list[FunctionType]:
    """A worker starts with its parent's objects frozen, and the collector does not list those."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    if was_frozen:
        gc.freeze()
    return [each for each in functions if _real_path(each.__code__.co_filename) == file]


@contextmanager
def overlaid(
    texts: Texts, functions_in: Callable[[str], list[FunctionType]] = loaded_functions
) -> Iterator[None]:
    """Imports and readers of source get these texts, and functions that are loaded get their new code.

    So a model that is built already runs the edit with the very same weights.
    """
    with ExitStack() as undo:
        for file, text in texts.items():
            functions = functions_in(file)
            for name in {file, *(each.__code__.co_filename for each in functions)}:
                _swap([each for each in functions if each.__code__.co_filename == name], name, text, undo)
        if texts and not _texts:
            undo.enter_context(_reading_overlay())
        undo.enter_context(patch.dict(_texts, texts))
        undo.callback(qualified_name.cache_clear)
        qualified_name.cache_clear()
        yield


@contextmanager
def _reading_overlay() -> Iterator[None]:
    get_code, get_lines = SourceFileLoader.get_code, linecache.getlines

    def code_of(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        return (
            _compiled(_texts[_real_path(path)], path)
            if _real_path(path) in _texts
            else get_code(loader, name)
        )

    def lines(file: str, module_globals: dict[str, object] | None = None) -> list[str]:
        text = _texts.get(_real_path(file))
        return get_lines(file, module_globals) if text is None else _lines(text)

    with patch.object(SourceFileLoader, "get_code", code_of), patch.object(linecache, "getlines", lines):
        yield


_lines = cache(lines_of)


def _compiled(text: str, file: str) -> CodeType:
    return compile(text, file, "exec", dont_inherit=True)


def _swap(functions: list[FunctionType], file: str, text: str, undo: ExitStack) -> None:
    if not functions:
        return
    old_text = text_of(file)
    old, new = (_by_name(_compiled(each, file)) for each in (old_text, text))
    successors = {
        (name, before.co_firstlineno): after
        for name in old
        for before, after in zip(old[name], new[name], strict=False)
    }
    for function in functions:
        code = function.__code__
        if (successor := successors.get((code.co_name, code.co_firstlineno))) is None:
            continue
        if successor.co_freevars != code.co_freevars:
            raise ValueError(f"the edit changes what `{code.co_name}` captures")
        undo.callback(setattr, function, "__code__", code)
        function.__code__ = successor
    for statement in _imports(text) - _imports(old_text):
        for namespace in {id(each.__globals__): each.__globals__ for each in functions}.values():
            exec(statement, namespace)


def _by_name(module: CodeType) -> dict[str, list[CodeType]]:
    found, waiting = defaultdict(list), [module]
    for code in waiting:
        found[code.co_name].append(code)
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


def _imports(text: str) -> set[str]:
    return {ast.unparse(each) for each in ast.parse(text).body if isinstance(each, ast.Import)}
