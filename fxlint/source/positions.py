"""The span of source that each instruction comes from, as `co_positions` gives it from Python 3.11 on.

Python 3.10 keeps only lines. There the file is compiled again with a line of its own for each node of
its syntax tree, so that an instruction's line tells its node.
"""

from __future__ import annotations

import ast
import dis
import linecache
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

Span = tuple[int | None, ...]
"""The first and the last line, and the first and the last column in bytes."""

_Key = tuple[tuple[int, int], int]
"""An instruction's line and opcode, and how many such it makes so far."""

_NOWHERE: Span = (None,) * 4
_COMPUTING = ("CALL", "BINARY", "INPLACE", "UNARY", "COMPARE")
_AT_THE_LAST_LINE = ("LOAD_ATTR", "LOAD_METHOD", "CALL_METHOD", "STORE_ATTR")


def span_of(code: CodeType, instruction: int) -> Span:
    bare = code.replace(co_consts=())  # Dynamo's code can hold constants that cannot be hashed.
    if sys.version_info >= (3, 11):
        return _recorded(bare, code.co_filename)[instruction // 2]
    lines = linecache.getlines(code.co_filename)
    return _recovered(bare, _Text(lines)).get(instruction, _NOWHERE) if lines else _NOWHERE


@lru_cache(maxsize=512)
def _recorded(code: CodeType, file: str) -> list[Span]:
    # The file is part of the key because equal code objects can come from different files.
    return list(code.co_positions())  # type: ignore[attr-defined,unused-ignore]


class _Text:
    """A file's lines as a key. `linecache` makes a new list when they change."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines

    def __hash__(self) -> int:
        return id(self.lines)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Text) and other.lines is self.lines


@lru_cache(maxsize=512)
def _recovered(code: CodeType, text: _Text) -> dict[int, Span]:
    own = dict(_instructions(code, lambda line, _: line))
    twins = _compiled_by_node(text).get((code.co_name, code.co_firstlineno), [{}])
    # Two lambdas may start on one line.
    spans = max(twins, key=lambda each: len(each.keys() & own.keys()) - len(each.keys() - own.keys()))
    # Dynamo and pytest rewrite some lines, and there the order of the instructions says nothing.
    differing = {kind for kind, _ in own.keys() ^ spans.keys()}
    rewritten = {line for line, opcode in differing if dis.opname[opcode].startswith(_COMPUTING)}
    return {
        offset: spans[kind, count]
        for (kind, count), (offset, line) in own.items()
        if kind not in differing and line not in rewritten
    }


@lru_cache(maxsize=64)
def _compiled_by_node(text: _Text) -> dict[tuple[str, int], list[dict[_Key, Span]]]:
    """By the name and first line of each function, the spans of its instructions."""
    try:
        tree = ast.parse("".join(text.lines))
        nodes: list[Any] = [each for each in ast.walk(tree) if hasattr(each, "end_lineno")]
        spans = [_NOWHERE, *((n.lineno, n.end_lineno, n.col_offset, n.end_col_offset) for n in nodes)]
        for number, node in enumerate(nodes, 1):
            node.lineno = node.end_lineno = number
        pending = [compile(tree, "", "exec", dont_inherit=True)] if nodes else []
    except (SyntaxError, ValueError):  # The file has changed, or it is a notebook's cell.
        return {}
    calls = {node.func.lineno: node.lineno for node in nodes if isinstance(node, ast.Call)}

    def line_of(number: int, name: str) -> Any:
        return spans[number][name in _AT_THE_LAST_LINE]

    found: dict[tuple[str, int], list[dict[_Key, Span]]] = defaultdict(list)
    for code in pending:
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        by_key = {}
        for key, (offset, number) in _instructions(code, line_of):
            if dis.opname[code.co_code[offset]] == "CALL_METHOD":  # It has the line of its attribute.
                by_key[key] = _from_the_method(spans[calls[number]], spans[number], nodes[number - 1].attr)
            else:
                by_key[key] = spans[number]
        first = 1 if code is pending[0] else spans[code.co_firstlineno][0] or 0
        found[code.co_name, first].append(by_key)
    return found


def _from_the_method(call: Span, attribute: Span, name: str) -> Span:
    """A call in a chain over several lines starts at its name, as it does in later Pythons."""
    if call[0] == attribute[1]:
        return call
    return attribute[1], call[1], (attribute[3] or 0) - len(name), call[3]


def _instructions(
    code: CodeType, line_of: Callable[[int, str], int]
) -> Iterator[tuple[_Key, tuple[int, int]]]:
    """The offset and line of each instruction."""
    seen: Counter[tuple[int, int]] = Counter()
    for start, end, line in code.co_lines():
        for offset in range(start, end, 2) if line else ():
            opcode = code.co_code[offset]
            kind = line_of(line or 0, dis.opname[opcode]), opcode
            seen[kind] += 1
            yield (kind, seen[kind]), (offset, line or 0)
