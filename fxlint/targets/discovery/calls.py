"""The places where a file constructs a class, with the arguments that can be read off the source."""

from __future__ import annotations

import ast
import copy
import doctest
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from fxlint.targets.discovery.names import dotted

_LONGEST_ARGUMENT = 200
SPELLED_OUT = (
    ast.Constant | ast.Tuple | ast.List | ast.Dict | ast.UnaryOp | ast.USub | ast.Load
    | ast.Name | ast.Attribute | ast.Call | ast.keyword
)  # fmt: skip
_Known = Mapping[str, ast.expr | None]
"""The value of each variable in scope, or None where it varies."""


@dataclass(frozen=True)
class CallSite:
    """Each argument is source text with the file's constants put in, or None if it is computed."""

    callee: str
    args: tuple[str | None, ...]
    kwargs: tuple[tuple[str, str | None], ...]
    is_example: bool = False
    """Whether it is in a docstring."""


def calls_in(tree: ast.Module) -> Iterator[CallSite]:
    yield from _calls(tree, _variables(tree, {}), is_example=False)


def _calls(node: ast.AST, known: _Known, *, is_example: bool) -> Iterator[CallSite]:
    match node:
        case ast.With(items=items) if any("aises" in ast.unparse(each) for each in items):
            return  # A test of arguments that the class refuses.
        case ast.FunctionDef():
            known = _variables(node, known)
        case ast.Expr(value=ast.Constant(value=str(text))) if ">>>" in text:
            with suppress(SyntaxError, ValueError):
                examples = ast.parse(
                    "".join(each.source for each in doctest.DocTestParser().get_examples(text))
                )
                yield from _calls(examples, _variables(examples, {}), is_example=True)
        case ast.Call(func=func, args=args, keywords=keywords) if args or keywords:
            name = dotted(func) or ""
            is_spread = any(isinstance(each, ast.Starred) for each in args)
            if name.rpartition(".")[2].lstrip("_")[:1].isupper() and not is_spread:
                named = tuple((each.arg, _text(each.value, known)) for each in keywords if each.arg)
                yield CallSite(name, tuple(_text(each, known) for each in args), named, is_example)
    for child in ast.iter_child_nodes(node):
        yield from _calls(child, known, is_example=is_example)


def _variables(scope: ast.Module | ast.FunctionDef, outer: _Known) -> _Known:
    """A parameter stands for its default, and a variable for what it is first assigned."""
    own: dict[str, ast.expr | None] = {}
    if isinstance(scope, ast.FunctionDef):
        positional = [*scope.args.posonlyargs, *scope.args.args]
        own = dict.fromkeys(each.arg for each in positional)
        pairs = [
            *zip(positional[::-1], scope.args.defaults[::-1], strict=False),
            *zip(scope.args.kwonlyargs, scope.args.kw_defaults, strict=True),
        ]
        own |= {each.arg: default and _substituted(default, outer) for each, default in pairs}
    for node in scope.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            value = _substituted(node.value, {**outer, **own})
            own[target.id] = None if target.id in own else value
    return {**outer, **own}


def _text(node: ast.expr, known: _Known) -> str | None:
    value = _substituted(node, known)
    return None if value is None else ast.unparse(value)


def _substituted(node: ast.expr, known: _Known) -> ast.expr | None:
    for each in ast.walk(node):
        if not isinstance(each, SPELLED_OUT) or (isinstance(each, ast.Name) and not known.get(each.id, True)):
            return None
    value: ast.expr = _Substitution(known).visit(copy.deepcopy(node))
    return value if len(ast.unparse(value)) <= _LONGEST_ARGUMENT else None


class _Substitution(ast.NodeTransformer):
    def __init__(self, known: _Known) -> None:
        self._known = known

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._known.get(node.id) or node
