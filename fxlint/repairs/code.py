"""An expression or statement in the user's source, and the operands that it is written with."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from fxlint.finding import Location
from fxlint.source.edits import text_of
from fxlint.source.syntax import character_column, expression_at, is_dependency, tree_of

Position = tuple[int, int]

NAMESPACES = {"torch", "F", "nn", "math", "special", "linalg", "functional"}
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul",
    ast.FloorDiv: "floor_divide", ast.Mod: "remainder", ast.LShift: "lshift",
}  # fmt: skip
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


@dataclass(frozen=True)
class Code:
    file: str
    node: ast.expr | ast.stmt

    @staticmethod
    def at(location: Location | None) -> Code | None:
        """None in an installed package, which is not the user's to edit."""
        if location is None or is_dependency(location.file):
            return None
        node = expression_at(location)
        return Code(location.file, node) if isinstance(node, ast.expr | ast.stmt) else None

    def of(self, node: ast.expr | ast.stmt) -> Code:
        return Code(self.file, node)

    @property
    def start(self) -> Position:
        return self.node.lineno, character_column(self.file, self.node.lineno, self.node.col_offset)

    @property
    def end(self) -> Position:
        line = self.node.end_lineno or self.node.lineno
        return line, character_column(self.file, line, self.node.end_col_offset or 0)

    @property
    def text(self) -> str:
        """As it is written, unless that takes several lines."""
        (line, start), (last, end) = self.start, self.end
        return (
            linecache.getline(self.file, line)[start - 1 : end - 1]
            if line == last
            else ast.unparse(self.node)
        )

    @property
    def atom(self) -> str:
        return atom(self.text)

    @property
    def is_atom(self) -> bool:
        return isinstance(self.node, _ATOMS)

    @property
    def is_variable(self) -> bool:
        """Whether it is a name, or an attribute of one, and so can be repeated."""
        return all(isinstance(each.node, ast.Name | ast.Attribute) for each in self.parts())

    @property
    def number(self) -> float | None:
        try:
            value = ast.literal_eval(self.node)
        except (ValueError, TypeError):
            return None
        return value if isinstance(value, int | float) else None

    @property
    def name(self) -> str:
        """The op that it calls: `div` for `a / b`, `a /= b`, `a.div_(b)` and `torch.div(a, b)`."""
        match self.node:
            case ast.BinOp(op=operator) | ast.AugAssign(op=operator):
                return _OPERATORS.get(type(operator), "")
            case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name)):
                return plain_name(name)
        return ""

    @property
    def is_in_place(self) -> bool:
        name = getattr(getattr(self.node, "func", None), "attr", "")
        return isinstance(self.node, ast.stmt) or (name.endswith("_") and not name.endswith("__"))

    @property
    def is_method(self) -> bool:
        match self.node:
            case ast.Call(ast.Attribute(ast.Name(id=owner) | ast.Attribute(attr=owner))):
                return owner not in NAMESPACES and owner != "self"
            case ast.Call(ast.Attribute()):
                return True
        return False

    @property
    def operands(self) -> list[Code]:
        """The positional ones, and a method's tensor before them."""
        nodes: list[ast.expr] = []
        match self.node:
            case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
                nodes = [left, right]
            case ast.Call(function, args):
                nodes = [function.value, *args] if self.is_method else args  # type: ignore[attr-defined]
        return list(map(self.of, nodes))

    @property
    def keywords(self) -> dict[str, Code]:
        return {each.arg: self.of(each.value) for each in getattr(self.node, "keywords", ()) if each.arg}

    def argument(self, position: int, *names: str) -> Code | None:
        named = (self.keywords[name] for name in names if name in self.keywords)
        return next(iter([*self.operands[position : position + 1], *named]), None)

    def arguments_from(self, position: int, *, without: str = "") -> list[str]:
        """The text of the later operands, and of the keywords."""
        named = (f"{name}={each.text}" for name, each in self.keywords.items() if name != without)
        return [*(each.text for each in self.operands[position:]), *named]

    def parts(self) -> Iterator[Code]:
        """Itself, and each expression and statement inside it."""
        return (self.of(each) for each in ast.walk(self.node) if isinstance(each, ast.expr | ast.stmt))

    def around(self) -> Iterator[Code]:
        """The expressions and statements that hold it, the nearest first."""
        parents = _parents(tree_of(self.file))
        node: ast.AST = self.node
        while node in parents:
            if isinstance(node := parents[node], ast.expr | ast.stmt):
                yield self.of(node)

    @property
    def statement(self) -> Code:
        return next(each for each in (self, *self.around()) if isinstance(each.node, ast.stmt))

    @property
    def scope(self) -> list[Code]:
        """All the code of its function, or of the file's top level, in the order of the source."""
        functions = (each.node for each in self.around() if isinstance(each.node, ast.FunctionDef))
        nodes = ast.walk(next(functions, tree_of(self.file)))
        inside = (self.of(each) for each in nodes if isinstance(each, ast.expr | ast.stmt))
        return sorted(inside, key=lambda each: (each.node.lineno, each.node.col_offset))

    @property
    def definition(self) -> Code | None:
        """For a name, the expression that its function last gave it, if that still has the same value."""
        if not isinstance(self.node, ast.Name):
            return None
        stores = [each for each in self.scope if _stored(each) and each.statement.end <= self.start]
        last = next((each for each in reversed(stores) if _stored(each) == self.node.id), None)
        if last is None or not isinstance(assignment := last.statement.node, ast.Assign):
            return None
        block = next(last.statement.around(), None)
        if assignment.targets != [last.node] or (block and block not in self.around()):
            return None
        value = self.of(assignment.value)
        return value if value.holds_at(self) else None

    @property
    def resolved(self) -> Code:
        return self.definition or self

    def holds_at(self, other: Code) -> bool:
        """Whether it would give the same in another statement of its function."""
        first, second = sorted((self.statement, other.statement), key=lambda each: each.start)
        start = first.end if first == self.statement else first.start
        names = {each.text for each in self.parts() if isinstance(each.node, ast.Name)}
        changes = (each for each in self.scope if start <= each.start < second.start)
        return other in self.scope and names.isdisjoint(map(_stored, changes))

    @property
    def is_grouped(self) -> bool:
        """Whether it has brackets of its own, as opposed to those of a call."""
        lines = text_of(self.file).split("\n")
        (line, start), (last, end) = self.start, self.end
        if not (lines[line - 1][: start - 1].endswith("(") and lines[last - 1][end - 1 :].startswith(")")):
            return False
        return self.node not in getattr(next(self.around()).node, "args", ())


def atom(text: str) -> str:
    """The expression in a form that a method call can follow."""
    return text if isinstance(ast.parse(text, mode="eval").body, _ATOMS) else f"({text})"


def plain_name(name: str) -> str:
    name = name.rpartition(":")[2].strip("_").removeprefix("linalg_").removeprefix("special_")
    return {"true_divide": "div", "divide": "div", "clip": "clamp"}.get(name, name.replace("arc", "a", 1))


def _stored(code: Code) -> str | None:
    return code.node.id if isinstance(code.node, ast.Name) and isinstance(code.node.ctx, ast.Store) else None


@lru_cache(maxsize=8)
def _parents(tree: ast.Module) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
