"""Reads what a model wanted from an exception: its message, and the statement that raised it."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from fxlint.finding import Location
from fxlint.source.frames import entries_of
from fxlint.source.sites import is_internal
from fxlint.source.syntax import function_around, is_stub, nodes_on_line

_RANKS = (
    r"(\d)-?D\b",
    r"len\(dims\) = (\d)",
    r"equation \((\d)\)",
    r"(?:expected|be|have|has|got) (\d)[ -]dim",
)
_HARMLESS_CALLS = {"size", "dim", "len", "numel", "ndimension"}


class Complaint:
    def __init__(self, error: Exception) -> None:
        self.error = error
        # TorchScript puts its own traceback first, and torch may append every overload of a function.
        text = str(error)
        self.text = (text.strip().rpartition("\n")[2] if "TorchScript" in text else text)[:600]
        self.frames = [(each.tb_frame, each.tb_lineno) for each in entries_of(error.__traceback__)]

    @property
    def site(self) -> tuple[Any, ...]:
        """The same for two runs that failed in the same way."""
        return (
            *((frame.f_code, line) for frame, line in self.frames),
            re.sub(r"[\d\W]+", "", self.text)[:40],
        )

    @property
    def is_abstract(self) -> bool:
        """Whether a method is left to a subclass, which no input can make up for."""
        frame, line = self.frames[-1]
        function = function_around(Location(frame.f_code.co_filename, line))
        return isinstance(self.error, NotImplementedError) and is_stub(function)

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.text, re.IGNORECASE) is not None

    @cached_property
    def source(self) -> str:
        return ast.unparse(self._statement[1]) if self._statement else ""

    @cached_property
    def statements(self) -> list[str]:
        """The model's own statement in each frame on the way to the error."""
        own = (place for place in self.frames if not is_internal(place[0].f_code.co_filename))
        return [ast.unparse(found[1]) for place in own if (found := _statement_in(*place))]

    @cached_property
    def choices(self) -> list[str]:
        """The strings that the statement looks a value up among, and those that the message quotes."""
        found: list[Any] = []
        frame, statement = self._statement or (None, None)
        for node in ast.walk(statement) if frame and statement else ():
            sides = node.comparators if isinstance(node, ast.Compare) else []
            for side in filter(_is_harmless, [node.value] if isinstance(node, ast.Subscript) else sides):
                value = _value_of(side, frame)
                found += value if isinstance(value, tuple | list | dict) else _in_order(value)
        found += re.findall(r"""['"`]([\w-]+)['"`]""", self.text)
        listed = re.search(r"(?:one of|among|are|choose from|supported)\W+(.*)", self.text)
        found += re.findall(r"\b(?!or\b|and\b)[A-Za-z][\w-]*", listed[1]) if listed else []
        return list(dict.fromkeys(each for each in found if isinstance(each, str) and each))

    @property
    def unpacked(self) -> int | None:
        """How many values the failed assignment has room for."""
        match = re.search(r"values to unpack \(expected (?:at least )?(\d+)", self.text)
        return int(match[1]) if match else None

    @property
    def ranks(self) -> list[int]:
        """The ranks that it names, of which one may be the wanted one."""
        ranks = [int(found) for pattern in _RANKS for found in re.findall(pattern, self.text)]
        if self.unpacked and re.search(r"\.shape|\.size\(", self.source):
            ranks += [self.unpacked + extra for extra in range(3)]
        elif re.search(r"\.n?dim\b|len\(.*(shape|size\(\))\)", self.source):
            ranks += self.numbers
        return [rank for rank in dict.fromkeys(ranks) if rank <= 5]

    @cached_property
    def numbers(self) -> list[int]:
        """The sizes in the message, and the values of the whole numbers in the statement."""
        text = re.sub(r"(dim(ension)?|entry|number|argument|mat|position) ?#?-?\d+|\d-?D\b", "", self.text)
        found = [int(number) for number in re.findall(r"(?<![\d.])(?<![a-wyz])\d+(?!\.?\d)", text)]
        return [number for number in dict.fromkeys([*found, *self._evaluated()]) if number > 0]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        written = re.findall(r"[\[(](\d+(?:, ?\d+)*),?[\])]", self.text)
        return list(dict.fromkeys(tuple(map(int, each.split(","))) for each in written))

    def raised_in(self, cls: Any) -> Any:
        """The innermost running object of this class, if any."""
        owners = (frame.f_locals.get("self") for frame, _ in reversed(self.frames))
        return next((owner for owner in owners if isinstance(owner, cls)), None)

    def tensors_at_hand(self) -> list[torch.Tensor]:
        """The tensors that the statement names."""
        if self._statement is None:
            return []
        frame, statement = self._statement
        values = (frame.f_locals.get(node.id) for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [value for value in values if isinstance(value, torch.Tensor)]

    @cached_property
    def _statement(self) -> tuple[FrameType, ast.AST] | None:
        """The model's own statement that failed."""
        own = (place for place in reversed(self.frames) if not is_internal(place[0].f_code.co_filename))
        place = next(own, None)
        return place and _statement_in(*place)

    def _evaluated(self) -> Iterator[int]:
        # Torch's own layers test their inputs too, as `nn.Transformer` does.
        for frame, statement in filter(None, (self._statement, _statement_in(*self.frames[-1]))):
            for side in filter(_is_harmless, _compared(statement)):
                value = _value_of(side, frame)
                items = value if isinstance(value, tuple | list) else [value]
                yield from (item for item in items if type(item) is int)


def _value_of(expression: ast.expr, frame: Any) -> Any:
    with suppress(Exception):  # The statement may have failed in this very part.
        return eval(
            compile(ast.Expression(expression), "<size>", "eval"), frame.f_globals, dict(frame.f_locals)
        )
    return None


def _in_order(value: Any) -> list[Any]:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else [value]


def _compared(statement: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            yield from (node.left, node.right)


def _statement_in(frame: FrameType, line: int) -> tuple[FrameType, ast.AST] | None:
    """The statement at a line. For a `raise`, the test that led to it."""
    linecache.getlines(frame.f_code.co_filename, frame.f_globals)  # A module's loader may have the source.
    found: ast.AST | None = None
    test: ast.AST | None = None
    for node in nodes_on_line(frame.f_code.co_filename, line):
        if isinstance(node, ast.If | ast.While | ast.Assert):
            found = test = node.test
        elif isinstance(node, ast.stmt):
            found = test if isinstance(node, ast.Raise) else node
    return None if found is None else (frame, found)


def _is_harmless(expression: ast.expr) -> bool:
    """Whether evaluating it again only reads."""
    for node in ast.walk(expression):
        if isinstance(node, ast.NamedExpr):
            return False
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] not in _HARMLESS_CALLS:
            return False
    return True
