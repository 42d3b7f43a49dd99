"""What the source says about Python code that dynamo evaluates itself, leaving nothing in the graph."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache

from fxlint.finding import Location
from fxlint.source.syntax import assigned_name, expression_at

Extent = tuple[int, ...]

_SIZE_READS = {"numel", "nelement", "size", "shape"}
_TESTS = (ast.If, ast.IfExp, ast.While, ast.Assert)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def nodes_on_line(file: str, line: int) -> list[ast.expr | ast.stmt]:
    """The statements and expressions that cover a line, each before those inside it."""
    return _covering("".join(linecache.getlines(file)), line)


@lru_cache(maxsize=4096)
def qualified_name(file: str, line: int) -> str | None:
    scopes = [node for node in nodes_on_line(file, line) if isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    names = [
        getattr(scope, "name", "<lambda>") + ("" if isinstance(scope, ast.ClassDef) else ".<locals>")
        for scope in scopes
    ]
    return ".".join(names).removesuffix(".<locals>") or None


def spells_number(location: Location | None, number: float) -> bool:
    """Whether the code at a location has this number as a literal."""
    nodes = nodes_on_line(location.file, location.line) if location else []
    if (expression := expression_at(location)) is not None:
        nodes = [node for node in ast.walk(expression) if isinstance(node, ast.expr)]
    return any(isinstance(node, ast.Constant) and node.value in (number, -number) for node in nodes)


def is_tested(stack: tuple[Location, ...]) -> bool:
    """Whether the number that the innermost frame reads goes into a test, there or in a caller."""
    for location in stack:
        expression, name = expression_at(location), assigned_name(location)
        span = expression and extent_of(expression)
        for test in _tests_from(location):
            if any(
                extent_of(node) == span or (isinstance(node, ast.Name) and node.id == name)
                for node in ast.walk(test)
            ):
                return True
    return False


def is_size_tested(stack: tuple[Location, ...]) -> bool:
    """Whether any of these frames goes on to test a tensor's size."""
    for location in stack:
        sizes = {
            target.id
            for node in _code_from(location)
            if isinstance(node, ast.Assign) and _reads_size(node.value)
            for target in ast.walk(node.targets[0])
            if isinstance(target, ast.Name)
        }
        for test in _tests_from(location):
            if _reads_size(test) or any(getattr(node, "id", None) in sizes for node in ast.walk(test)):
                return True
    return False


def is_size_read(stack: tuple[Location, ...]) -> bool:
    """Whether any of these frames goes on to look at a tensor's size."""
    return any(_is_size_read(node) for location in stack for node in _code_from(location))


def _reads_size(expression: ast.AST) -> bool:
    return any(map(_is_size_read, ast.walk(expression)))


def _is_size_read(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id == "len"
    return isinstance(node, ast.Attribute) and node.attr in _SIZE_READS


def function_around(location: Location) -> ast.AST | None:
    functions = [node for node in nodes_on_line(location.file, location.line) if isinstance(node, _FUNCTIONS)]
    return functions[-1] if functions else None


def script_of(location: Location) -> ast.Module:
    return _parsed("".join(linecache.getlines(location.file)))


def decided_by(name: str, scope: ast.AST) -> Iterator[ast.AST]:
    """Each `if`, `while` or `assert` whose test has this variable."""
    for node in ast.walk(scope):
        if isinstance(node, _TESTS) and any(
            getattr(each, "id", None) == name for each in ast.walk(node.test)
        ):
            yield node


def tests_in(function: ast.AST) -> Iterator[ast.expr]:
    return (node.test for node in ast.walk(function) if isinstance(node, _TESTS))


def _tests_from(location: Location) -> Iterator[ast.expr]:
    return (node.test for node in _code_from(location) if isinstance(node, _TESTS))


def _code_from(location: Location) -> Iterator[ast.AST]:
    """The rest of the function that a location is in, from its line on."""
    function = function_around(location)
    for node in ast.walk(function) if function else ():
        if getattr(node, "lineno", 0) >= location.line:
            yield node


def extent_of(node: ast.AST) -> Extent:
    return tuple(getattr(node, name, -1) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


@lru_cache(maxsize=4096)
def _covering(text: str, line: int) -> list[ast.expr | ast.stmt]:
    def inside(parent: ast.AST) -> Iterator[ast.expr | ast.stmt]:
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.expr | ast.stmt):
                yield from inside(node)
            elif node.lineno <= line <= (node.end_lineno or node.lineno):
                yield node
                yield from inside(node)

    return list(inside(_parsed(text)))


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return ast.Module([], [])
