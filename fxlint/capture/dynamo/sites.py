"""Source spans for dynamo's nodes, whose stack traces may show only where each expression starts."""

from __future__ import annotations

import ast
import linecache
import re
from collections import Counter
from dataclasses import replace
from functools import lru_cache

from torch import fx

from fxlint.finding import Location
from fxlint.source.sites import Site, is_internal
from fxlint.source.syntax import character_column, extent_of, nodes_on_line, qualified_name
from fxlint.torch_compat.dynamo import RESUME_PREFIX

_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)\n(?:    .*\n(?:    ( *)[~^]+\n)?)?', re.MULTILINE)
_RESUMED = re.compile(rf"{RESUME_PREFIX}(.+?)(?:_at_\d+)+")
_CONTAINER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']+)'\]")
_VARIABLE = re.compile(r"^[LG]\['(\w+)'\]")
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_",
    ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.Invert: "invert",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip

_Origin = tuple[tuple[tuple[str, ...], ...], str]
"""The frames of a node's stack trace, and the name of what it calls."""


class NodeSites:
    """Gives each node of one graph its site. Ask in the graph's order."""

    def __init__(self, graph: fx.Graph) -> None:
        self._alike = Counter(map(_origin, graph.nodes))
        self._has_columns = any(indent for starts, _ in self._alike for *_, indent in starts)
        self._asked: Counter[_Origin] = Counter()

    def site_of(self, node: fx.Node) -> Site:
        starts, callee = origin = _origin(node)
        # Both divisions of `a / b / c` start at `a`. They come in the order in which they run.
        turn, alike = self._asked[origin], self._alike[origin]
        self._asked[origin] += 1
        frames = []
        for file, line, function, indent in reversed(starts):
            if not is_internal(file):
                name = qualified_name(file, int(line)) or _unresumed(function)
                if self._has_columns:
                    frames.append(_span(file, int(line), len(indent), callee, turn, name))
                else:
                    frames.append(_span_without_column(file, int(line), callee, turn, alike, name))
            callee, turn, alike = function, 0, 1
        paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        module = users_name(paths[-1]).partition(".")[2] if paths else None
        return Site(tuple(frames), module or None)


def _origin(node: fx.Node) -> _Origin:
    callee = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return tuple(_FRAME.findall(node.meta.get("stack_trace") or "")), callee


def users_name(source: str) -> str:
    """`self.norm.weight` for dynamo's `L['self']._modules['norm']._parameters['weight']`."""
    return _CONTAINER.sub(r".\1", _VARIABLE.sub(r"\1", source))


def as_written(site: Site) -> Site:
    """A site from the Python stack, without the functions that dynamo made to resume after a break."""
    frames: list[Location] = []
    was_resumed = False
    for location in site.stack:
        name = location.function or ""
        if not was_resumed:
            name = qualified_name(location.file, location.line) or _unresumed(name)
            frames.append(replace(location, function=name))
        was_resumed = RESUME_PREFIX in (location.function or "")
    return replace(site, frames=tuple(frames))


def at_call_of(callee: str, site: Site) -> Site:
    """On Python 3.10, the code that dynamo makes for a break has no columns."""
    if (location := site.location) is None or location.column is not None:
        return site
    found = _span_without_column(location.file, location.line, callee, 0, 1, location.function)
    return replace(site, frames=(found, *site.frames[1:]))


def _unresumed(function: str) -> str:
    return _RESUMED.sub(r"\1", function).replace(RESUME_PREFIX, "")


@lru_cache(maxsize=4096)
def _span(file: str, line: int, offset: int, callee: str, turn: int, function: str) -> Location:
    """The expression that starts `offset` characters into the text of a line, and calls `callee`."""
    text = linecache.getline(file, line)
    column = len(text) - len(text.lstrip()) + offset + 1
    starting = [node for node in nodes_on_line(file, line) if _start(node, file) == (line, column)]
    named = [node for node in starting if _operation(node) == callee]
    calls = [node for node in starting if isinstance(node, ast.Call)]
    # Without a match by name, this is a call of a module, or of a function under another name.
    candidates = named or [node for node in calls if not _is_method_of_result(node)] or calls
    if not candidates:
        return Location(file, line, function=function)
    return _location(candidates[-1 - turn % len(candidates)], file, function)


@lru_cache(maxsize=4096)
def _span_without_column(file: str, line: int, callee: str, turn: int, alike: int, function: str) -> Location:
    """For torch 2.11, whose traces give only lines. `alike` nodes of this line call `callee`."""
    starting = [node for node in nodes_on_line(file, line) if _start(node, file)[0] == line]
    named = [node for node in starting if _operation(node) == callee]
    calls = [node for node in starting if isinstance(node, ast.Call)]
    candidates = named or (calls if len(calls) == 1 else [])
    # Python may have evaluated some of them itself, and then the turn says nothing.
    if not candidates or alike % len(candidates):
        return Location(file, line, function=function)
    in_order = sorted(candidates, key=lambda node: (*extent_of(node)[2:], -node.col_offset))
    return _location(in_order[turn % len(in_order)], file, function)


def _location(node: ast.expr | ast.stmt, file: str, function: str) -> Location:
    line, column = _start(node, file)
    end_line = node.end_lineno or line
    end = character_column(file, end_line, node.end_col_offset or 0)
    return Location(file, line, column, end_line, end, function)


def _start(node: ast.expr | ast.stmt, file: str) -> tuple[int, int]:
    line, offset = node.lineno, node.col_offset
    # Python places a method call on a later line of a chain at the method's name.
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.end_lineno != line:
        line, offset = node.func.end_lineno or line, (node.func.end_col_offset or 0) - len(node.func.attr)
    return line, character_column(file, line, offset)


def _is_method_of_result(call: ast.Call) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(call.func))


def _operation(node: ast.AST) -> str | None:
    """The name that dynamo's node for this expression has."""
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    if isinstance(node, ast.Subscript):
        return "setitem" if isinstance(node.ctx, ast.Store) else "getitem"
    if isinstance(node, ast.Compare):
        return _OPERATORS.get(type(node.ops[0]))
    if isinstance(node, ast.AugAssign):
        return "i" + _OPERATORS.get(type(node.op), "").rstrip("_")
    return _OPERATORS.get(type(node.op)) if isinstance(node, ast.BinOp | ast.UnaryOp) else None
