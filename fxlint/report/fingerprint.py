"""A finding's identity, which outlasts moved lines, reformatting, rewording and another checkout path.

Baselines and code scanning store these values, so a change to what is hashed needs a new version in both.
"""

from __future__ import annotations

import ast
import copy
import hashlib
import json
import linecache
import os
import sys
from pathlib import Path

from fxlint.finding import Finding, Location
from fxlint.report.source import is_generated, package_path, project_path
from fxlint.source.syntax import is_dependency, own_location, tree_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = {"body", "orelse", "finalbody", "handlers", "cases"}
_SPELLING = {"ctx", "kind", "type_comment"}


def fingerprint(finding: Finding, root: Path) -> str:
    """Hashes the rule, file, enclosing function and statement; in a dependency, the user's call as well.

    Findings of one rule on equal statements of one function share a fingerprint, so count them.
    """
    places = dict.fromkeys(filter(None, (finding.location, own_location(finding))))
    identity = [finding.rule, *([_path(each.file, root), *_statement(each)] for each in places)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def _path(file: str, root: Path) -> str:
    if is_generated(file):
        return "<generated>"  # Its name may hold a serial number.
    if is_dependency(file):
        return package_path(file)
    # Neither the absolute nor the relative path of a file outside the project survives a move.
    return project_path(file, root) or f".../{os.path.basename(file)}"


def _statement(location: Location) -> tuple[str, str]:
    """The enclosing function and the statement. Both come from the source, as frames vary with Python."""
    linecache.checkcache(location.file)
    scopes: list[str] = []
    statement = None
    node: ast.AST | None = tree_of(location.file)
    while node is not None and (node := _child_at(node, location)) is not None:
        if isinstance(node, _SCOPES):
            scopes.append(node.name)
        if isinstance(node, ast.stmt):
            statement = node
    if statement is None:
        return location.function or "", "".join(linecache.getline(location.file, location.line).split())
    return ".".join(scopes), _normalised(statement)


def _child_at(node: ast.AST, location: Location) -> ast.AST | None:
    """The statement, or the clause of one, that holds the location."""
    children = [
        child
        for child in ast.iter_child_nodes(node)
        if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case) and _holds(child, location)
    ]
    return children[-1] if children else None


def _holds(node: ast.stmt | ast.ExceptHandler | ast.match_case, location: Location) -> bool:
    first, last = (node.pattern, node.body[-1]) if isinstance(node, ast.match_case) else (node, node)
    if not first.lineno <= location.line <= (last.end_lineno or last.lineno):
        return False
    # The baselines written under Python 3.10 know no columns.
    if location.line > first.lineno or location.column is None or sys.version_info < (3, 11):
        return True
    # One line may hold several statements, as in `if flag: y = x.log()`.
    before = linecache.getline(location.file, location.line)[: location.column - 1]
    return first.col_offset <= len(before.encode(errors="replace"))


def _normalised(statement: ast.stmt) -> str:
    """The statement without layout, comments or nested blocks.

    `ast.dump` and `ast.unparse` would do, but their output changes between releases of Python.
    """
    words = []
    for node in ast.walk(_header(statement)):
        if isinstance(node, ast.expr_context):
            continue
        words.append(type(node).__name__)
        for name, value in ast.iter_fields(node):
            if name in _SPELLING or value is None or value == []:
                continue
            if isinstance(value, list):
                words.append(f"{name}*{len(value)}")
            else:
                words.append(name if isinstance(value, ast.AST) else f"{name}={value!a}")
    return " ".join(words)


def _header(statement: ast.stmt) -> ast.stmt:
    header = copy.copy(statement)
    for name in _BLOCKS.intersection(statement._fields):
        setattr(header, name, [])
    return header
