"""Reading the user's source, to name things as they wrote them."""

from __future__ import annotations

import ast
import codecs
import inspect
import linecache
import os
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from fxlint.finding import Finding, Location

Extent = tuple[int, ...]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LONGEST_NAME = 40
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


def is_dependency(file: str) -> bool:
    """Whether a file belongs to an installed package, which the user does not edit."""
    return not _INSTALL_DIRECTORIES.isdisjoint(file.split(os.sep))


def own_location(finding: Finding) -> Location | None:
    """The innermost line of a finding that is the user's own: the fault, or the call that leads to it."""
    frames = filter(None, (finding.location, *finding.stack))
    return next((each for each in frames if not is_dependency(each.file)), None)


def read_text(file: Path) -> str:
    """A file as any editor saves it: with or without a byte order mark, and with any line ending."""
    data = file.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def source_lines(location: Location) -> dict[int, str]:
    """The lines that a location spans, by number. Empty if the source cannot be read."""
    # linecache also knows notebook cells and generated code, and honours encodings.
    linecache.checkcache(location.file)
    lines = linecache.getlines(location.file)
    last = min(max(location.end_line or 0, location.line), len(lines))
    if location.line < 1:
        return {}
    return {number: lines[number - 1].rstrip() for number in range(location.line, last + 1)}


def tree_of(file: str) -> ast.Module:
    """A file's syntax tree, which is empty if the file cannot be read or parsed."""
    return _parsed("".join(linecache.getlines(file)))


def definition_of(function: Any) -> ast.stmt | None:
    """The statement that defines a function, with its decorators, if its source can be found."""
    try:
        return next(iter(_parsed(textwrap.dedent(inspect.getsource(function))).body), None)
    except (OSError, TypeError):
        return None


def is_stub(function: ast.AST | None) -> bool:
    """Whether a function only raises or passes, as one does that is left to subclasses."""
    return isinstance(function, ast.FunctionDef) and all(
        isinstance(each, ast.Raise | ast.Pass)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in function.body
    )


def expression_at(location: Location | None) -> ast.AST | None:
    """The expression or statement that spans exactly this location."""
    if location is None or location.column is None:
        return None
    matches = [node for node in nodes_on_line(location.file, location.line) if _ends_with(node, location)]
    # A method call on a later line of a chain is reported from the method's name on.
    starts = [node for node in matches if _start(node, location.file) <= (location.line, location.column)]
    return starts[-1] if starts else None


def short_text(node: ast.AST | None) -> str | None:
    """The source of an expression, if it is short enough to quote in a sentence."""
    if not isinstance(node, ast.expr):
        return None
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST_NAME else None


def assigned_name(location: Location | None) -> str | None:
    """The variable that receives the expression at this location."""
    if location is None or (expression := expression_at(location)) is None:
        return None
    for node in nodes_on_line(location.file, location.line):
        if isinstance(node, ast.Assign) and node.value is expression:
            return short_text(node.targets[0])
    return None


def spells_out_tensor(location: Location | None) -> bool:
    """Whether the call at this location makes a tensor of written numbers and shapes alone."""
    call = expression_at(location)
    if not (isinstance(call, ast.Call) and call.args):
        return False
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    return name.lower().endswith("tensor") and _is_spelled_out(call.args[0])


def _is_spelled_out(node: ast.AST) -> bool:
    match node:
        case ast.List(parts) | ast.Tuple(parts):
            return all(map(_is_spelled_out, parts))
        case ast.BinOp(left, _, right):
            return _is_spelled_out(left) and _is_spelled_out(right)
        case ast.UnaryOp(_, operand):
            return _is_spelled_out(operand)
        case ast.Subscript(ast.Attribute(_, "shape")) | ast.Attribute(_, "shape"):
            return True
        case ast.Call(ast.Attribute(_, "size" | "numel")) | ast.Constant():
            return True
    return False


def raises_unless(location: Location, outcome: bool) -> bool:
    """Whether the test at this location is a plain check: with the other outcome, the code raises."""
    around = nodes_on_line(location.file, location.line)
    if any(isinstance(node, ast.Try) and node.handlers for node in around):
        return False
    for node in reversed(around):
        if isinstance(node, ast.Assert | ast.If) and _is_test_of(node, location):
            test, expected = node.test, outcome
            while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test, expected = test.operand, not expected
            parts = test.values if isinstance(test, ast.BoolOp) else [test]
            if any(
                isinstance(inner, ast.BoolOp | ast.Not | ast.IfExp)
                for part in parts
                for inner in ast.walk(part)
            ):
                return False
            if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) != expected:
                return False
            if isinstance(node, ast.Assert):
                return expected
            other_side = node.orelse if expected else node.body
            inside = (inner for statement in other_side for inner in ast.walk(statement))
            leaves_early = any(isinstance(inner, ast.Return | ast.Break | ast.Continue) for inner in inside)
            return bool(other_side) and isinstance(other_side[-1], ast.Raise) and not leaves_early
    return False


def _is_test_of(statement: ast.Assert | ast.If, location: Location) -> bool:
    """Python places a truth test at its statement or at the tested expression, depending on the release."""
    test = statement.test
    if not statement.lineno <= location.line <= (test.end_lineno or test.lineno):
        return False
    # A comparison inside a call, as in `assert max(a > b, c)`, does not decide the statement.
    spanned = expression_at(location)
    calls = (node for node in ast.walk(test) if isinstance(node, ast.Call))
    return not any(spanned is inner for call in calls for inner in ast.walk(call) if inner is not call)


def _start(node: ast.AST, file: str) -> tuple[int, int]:
    line = getattr(node, "lineno", 0)
    return line, character_column(file, line, getattr(node, "col_offset", 0))


def _ends_with(node: ast.AST, location: Location) -> bool:
    line, offset = getattr(node, "end_lineno", None), getattr(node, "end_col_offset", 0)
    return line is not None and (line, character_column(location.file, line, offset)) == (
        location.end_line,
        location.end_column,
    )


def character_column(file: str, line: int, byte_offset: int) -> int:
    """Python counts columns in UTF-8 bytes from 0; people count characters from 1."""
    text = linecache.getline(file, line)
    if text.isascii():
        return byte_offset + 1
    return len(text.encode()[:byte_offset].decode(errors="ignore")) + 1


def nodes_on_line(file: str, line: int) -> list[ast.expr | ast.stmt]:
    """The statements and expressions that cover a line, each before those inside it."""
    return _covering(tree_of(file), line)


@lru_cache(maxsize=4096)
def qualified_name(file: str, line: int) -> str | None:
    scopes = [node for node in nodes_on_line(file, line) if isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    names = [
        getattr(scope, "name", "<lambda>") + ("" if isinstance(scope, ast.ClassDef) else ".<locals>")
        for scope in scopes
    ]
    return ".".join(names).removesuffix(".<locals>") or None


def function_around(location: Location) -> ast.AST | None:
    functions = [node for node in nodes_on_line(location.file, location.line) if isinstance(node, _FUNCTIONS)]
    return functions[-1] if functions else None


def extent_of(node: ast.AST) -> Extent:
    return tuple(getattr(node, name, -1) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


@lru_cache(maxsize=1024)
def _covering(tree: ast.Module, line: int) -> list[ast.expr | ast.stmt]:
    def inside(parent: ast.AST) -> Iterator[ast.expr | ast.stmt]:
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.expr | ast.stmt):
                yield from inside(node)
            elif node.lineno <= line <= (node.end_lineno or node.lineno):
                yield node
                yield from inside(node)

    return list(inside(tree))


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return ast.Module([], [])
