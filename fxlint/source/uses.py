"""What the source does with a value that Python has read from a tensor: tests it, or takes its size."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from fxlint.finding import Location
from fxlint.source.syntax import assigned_name, expression_at, extent_of, function_around, nodes_on_line

_SIZE_READS = {"numel", "nelement", "size", "shape"}
_TESTS = (ast.If, ast.IfExp, ast.While, ast.Assert)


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
