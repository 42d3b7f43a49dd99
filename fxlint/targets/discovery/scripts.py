"""Cuts a script down to its definitions, so that importing it trains nothing."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from fxlint.targets.discovery.names import blocks_of, dotted, is_main_guard, top_level

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_METHODS_THAT_WORK = re.compile(r"backward|step|zero_grad|fit|learn|launch|spawn|sleep|exit|save")
_FUNCTIONS_THAT_WORK = re.compile(r"main|input|exit|quit|sleep|run|fit|evaluate|train(?!_test|_transf)\w*")


def is_script(tree: ast.Module) -> bool:
    """Whether its top level trains, waits or saves, by itself or through the file's functions."""
    working = _working_functions(tree)
    return any(_works(node, working) for node in top_level(tree.body))


def without_work(tree: ast.Module) -> ast.Module:
    """The imports, the definitions, the constants, and those other statements that the classes need."""
    working = _working_functions(tree)
    statements = [node for node in top_level(tree.body) if not _works(node, working)]
    kept = {node for node in statements if isinstance(node, _DEFINITIONS) or _is_constant(node)}
    # What a function that trains reads, such as the data, is of no use here.
    needed = {"sys", "os"} | {name for node in kept for name in _needed_by(node, working)}
    while more := [node for node in statements if node not in kept and _sets(node) & needed]:
        kept.update(more)
        needed.update(*map(_read, more))
    tree.body = _only(tree.body, kept)
    return tree


def _only(body: list[ast.stmt], kept: set[ast.stmt]) -> list[ast.stmt]:
    result: list[ast.stmt] = []
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With) and kept.intersection(top_level([node])):
            for block in filter(None, blocks_of(node)):
                block[:] = _only(block, kept) or [ast.copy_location(ast.Pass(), block[0])]
            result.append(node)
        elif node in kept:
            result.append(node)
    return result


def _working_functions(tree: ast.Module) -> set[str]:
    functions = [node for node in top_level(tree.body) if isinstance(node, ast.FunctionDef)]
    working: set[str] = set()
    while more := {each.name for each in functions if _calls_work(each.body, working)} - working:
        working |= more
    return working


def _works(node: ast.stmt, working: set[str]) -> bool:
    if isinstance(node, _DEFINITIONS) or (isinstance(node, ast.If) and is_main_guard(node)):
        return False
    return isinstance(node, ast.While) or _calls_work([node], working)


def _calls_work(statements: Iterable[ast.stmt], working: set[str]) -> bool:
    for call in (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute):
            is_trainer = call.func.attr == "train" and "trainer" in (dotted(call.func.value) or "").lower()
            if is_trainer or _METHODS_THAT_WORK.fullmatch(call.func.attr):
                return True
        elif (name := dotted(call.func) or "") in working or _FUNCTIONS_THAT_WORK.fullmatch(name):
            return True
    return False


def _is_constant(node: ast.stmt) -> bool:
    """Another file may import it. It reads no variable, so nothing is kept for its sake."""
    value = getattr(node, "value", None) if isinstance(node, ast.Assign | ast.AnnAssign) else None
    is_plain = all(isinstance(each, ast.Name) for each in getattr(node, "targets", ()))
    return value is not None and is_plain and not _read(value)


def _needed_by(node: ast.stmt, working: set[str]) -> set[str]:
    if isinstance(node, ast.FunctionDef) and node.name in working:
        return {name for each in (node.args, *node.decorator_list) for name in _read(each)}
    return set(_globals_read(node))


def _globals_read(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef):
        local = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} | _stored(node)
        yield from (_read(node) - local) | _read(node.args)
    elif isinstance(node, ast.Name):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _globals_read(child)


def _sets(node: ast.stmt) -> set[str]:
    """The variables that a statement assigns, or changes as `parser.add_argument(...)` does."""
    changed = [
        each.value.func if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call) else each
        for each in ast.walk(node)
        if isinstance(each, ast.Expr) or isinstance(getattr(each, "ctx", None), ast.Store)
    ]
    roots = (next((n.id for n in ast.walk(each) if isinstance(n, ast.Name)), None) for each in changed)
    return set(filter(None, roots))


def _stored(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}


def _read(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Load}
