"""Source spans for dynamo's nodes, whose stack traces may show only where each expression starts."""

from __future__ import annotations

import ast
import linecache
import re
from collections import Counter
from dataclasses import replace
from functools import lru_cache

from torch import fx

from fxlint.capture.dynamo.syntax import nodes_on_line, qualified_name
from fxlint.capture.sites import Site, is_internal
from fxlint.finding import Location
from fxlint.source import character_column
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


class NodeSites:
    """Gives each node of one graph its site. Ask in the graph's order."""

    def __init__(self) -> None:
        self._asked: Counter[tuple[object, str]] = Counter()

    def site_of(self, node: fx.Node) -> Site:
        starts = tuple(_FRAME.findall(node.meta.get("stack_trace") or ""))
        callee = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        # Both divisions of `a / b / c` start at `a`. They come in the order in which they run.
        turn = self._asked[starts, callee]
        self._asked[starts, callee] += 1
        frames = []
        for file, line, function, indent in reversed(starts):
            if not is_internal(file):
                frames.append(_span(file, int(line), len(indent), callee, turn, _unresumed(function)))
            callee, turn = function, 0
        paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        module = users_name(paths[-1]).partition(".")[2] if paths else None
        return Site(tuple(frames), module or None)


def users_name(source: str) -> str:
    """`self.norm.weight` for dynamo's `L['self']._modules['norm']._parameters['weight']`."""
    return _CONTAINER.sub(r".\1", _VARIABLE.sub(r"\1", source))


def as_written(site: Site) -> Site:
    """A site from the Python stack, without the functions that dynamo made to resume after a break."""
    frames: list[Location] = []
    was_resumed = False
    # Dynamo's code objects can hold constants that cannot be hashed, and so could not be looked up.
    hashable = [
        each if isinstance(each, Location) else (each[0].replace(co_consts=()), each[1])
        for each in site.frames
    ]
    for location in Site(tuple(hashable)).stack:
        name = location.function or ""
        if not was_resumed:
            name = qualified_name(location.file, location.line) or _unresumed(name)
            frames.append(replace(location, function=name))
        was_resumed = RESUME_PREFIX in (location.function or "")
    return replace(site, frames=tuple(frames))


def _unresumed(function: str) -> str:
    return _RESUMED.sub(r"\1", function).replace(RESUME_PREFIX, "")


@lru_cache(maxsize=4096)
def _span(file: str, line: int, offset: int, callee: str, turn: int, function: str) -> Location:
    """The expression that starts `offset` characters into the text of a line, and calls `callee`."""
    function = qualified_name(file, line) or function
    text = linecache.getline(file, line)
    column = len(text) - len(text.lstrip()) + offset + 1
    starting = [node for node in nodes_on_line(file, line) if _start(node, file) == (line, column)]
    named = [node for node in starting if _operation(node) == callee]
    calls = [node for node in starting if isinstance(node, ast.Call)]
    # Without a match by name, this is a call of a module, or of a function under another name.
    candidates = named or [node for node in calls if not _is_method_of_result(node)] or calls
    if not candidates:
        return Location(file, line, function=function)
    chosen = candidates[-1 - turn % len(candidates)]
    end_line = chosen.end_lineno or line
    end = character_column(file, end_line, chosen.end_col_offset or 0)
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
