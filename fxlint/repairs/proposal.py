"""A proposed repair, and the draft in which its edits are collected."""

from __future__ import annotations

import ast
import linecache
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from fxlint.finding import Edit
from fxlint.repairs.code import Code, Position, atom
from fxlint.source.edits import edits_between, lines_of, spliced, text_of
from fxlint.source.syntax import tree_of

_FUNCTIONAL = "torch.nn.functional"
_TIGHT = (ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Compare)
_DEFERRED = (ast.Lambda, ast.IfExp, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
"""What is inside one of these cannot be computed before its statement."""
_LONGEST_INLINE = 80


@dataclass(frozen=True)
class Proposal:
    title: str
    """Such as "clamp the count"."""
    file: str
    edits: tuple[Edit, ...]
    imports: tuple[tuple[str, str | None], ...]
    """Each module that it needs, with its alias."""
    choice: str | None
    """The value or dtype that it chooses. None if it computes the same function."""
    is_advice: bool
    """Whether the cause alone speaks for it. The others are worth a try, and are not told untried."""

    def edited_text(self) -> str:
        text = spliced(text_of(self.file), self.edits)
        return _with_imports(text, self.imports) if self.imports else text

    def advice(self, line: int | None) -> str:
        """The title, and the statements to paste. `line` is the one that the reader is looking at."""
        old = text_of(self.file)
        new = spliced(old, self.edits)
        written = [
            each
            for each in edits_between(self.file, new, old)
            if each.column < each.end_column or each.line < each.end_line
        ]
        statements = _statements_at(new, written or list(edits_between(self.file, new, old)))
        lines = [each.line for each in self.edits]
        head = self.title + ("" if min(lines) <= (line or 0) <= max(lines) else f", on line {min(lines)}")
        head += f" ({self.choice})" if self.choice else ""
        code = "\n".join(statements)
        return (
            f"{head}: `{code}`" if "\n" not in code and len(code) <= _LONGEST_INLINE else f"{head}:\n{code}"
        )


class Draft:
    def __init__(self, near: Code) -> None:
        self._file = near.file
        self._edits: list[tuple[tuple[int, ...], Edit]] = []
        self._imports: dict[str, str | None] = {}
        self._taken: set[str] = set()
        self._is_void = False

    def proposal(self, title: str, choice: str | None = None, *, is_advice: bool = True) -> Proposal:
        edits = tuple(edit for _, edit in sorted(dict.fromkeys(self._edits), key=lambda each: each[0]))
        return Proposal(
            title, self._file, () if self._is_void else edits, tuple(self._imports.items()), choice, is_advice
        )

    @property
    def torch(self) -> str:
        return self._module("torch", None)

    @property
    def functional(self) -> str:
        return self._module(_FUNCTIONAL, "F")

    @property
    def math(self) -> str:
        return self._module("math", None)

    def replace(self, code: Code, text: str) -> None:
        outer = next(code.around(), None)
        is_tight = outer and (
            isinstance(outer.node, _TIGHT) or getattr(outer.node, "value", None) is code.node
        )
        needs_brackets = is_tight and outer and isinstance(outer.node, ast.expr) and not code.is_grouped
        is_number = text.lstrip("-")[:1].isdigit() and " " not in text
        if (
            isinstance(code.node, ast.expr)
            and code.is_grouped
            and atom(text) == text
            and code.start[0] == code.end[0]
        ):
            self._add((code.start[0], code.start[1] - 1), (code.end[0], code.end[1] + 1), text, (3,))
            return
        self._add(code.start, code.end, atom(text) if needs_brackets and not is_number else text, (3,))

    def append(self, code: Code, call: str) -> None:
        """Follow an expression with a method call, such as `.float()`."""
        if code.is_atom:
            self.surround(code, "", call)
        elif code.is_grouped:
            end = code.end[0], code.end[1] + 1
            self._add(end, end, call, (0, *_size(code)))
        else:
            self.surround(code, "(", f"){call}")

    def surround(self, code: Code, before: str, after: str) -> None:
        self._add(code.start, code.start, before, (2, *(-each for each in _size(code))))
        self._add(code.end, code.end, after, (0, *_size(code)))

    def add_argument(self, call: Code, text: str) -> None:
        last = max([*call.operands[call.is_method :], *call.keywords.values()], key=lambda each: each.end)
        end = (last.end[0], last.end[1] + last.is_grouped)
        self._add(end, end, f", {text}", (1,))

    def insert_before(self, code: Code, statement: str) -> None:
        self._needs_own_line(code.statement)
        start = code.statement.start
        self._add(start, start, f"{statement}\n{_indent(code.statement)}", (1, len(self._edits)))

    def remove(self, statement: Code) -> None:
        """A comment on its line stays."""
        self._needs_own_line(statement)
        (line, _), (last, end) = statement.start, statement.end
        rest = linecache.getline(self._file, last)[end - 1 :]
        if rest.strip():
            self._add(statement.start, (last, end + len(rest) - len(rest.lstrip("; \t"))), "", (3,))
        else:
            self._add((line, 1), (last + 1, 1), "", (3,))

    def enclose(self, statements: Sequence[Code], header: str) -> None:
        """Put some statements of one block under a `with`."""
        self._needs_own_line(statements[0])
        indent = _indent(statements[0])
        step = "\t" if "\t" in indent else "  " if len(indent) % 4 else "    "
        first, last = statements[0].start[0], statements[-1].end[0]
        self._add((first, 1), (first, 1), f"{indent}{header}\n", (-2,))
        for line in range(first, last + 1):
            if linecache.getline(self._file, line).strip():
                self._add((line, 1), (line, 1), step, (-1,))

    def variable(self, code: Code, name: str) -> str:
        """A name for an expression that the repair repeats. The caller replaces the expression."""
        if code.is_variable:
            return code.text
        return self.assign(code, name, code.text)

    def assign(self, before: Code, name: str, text: str) -> str:
        self._is_void |= any(
            isinstance(each.node, _DEFERRED)
            for each in before.around()
            if each.start >= before.statement.start
        )
        taken = {each.text for each in before.scope if isinstance(each.node, ast.Name)} | self._taken
        taken |= {each.arg for each in ast.walk(tree_of(self._file)) if isinstance(each, ast.arg)}
        name = next(each for n in range(1, 99) if (each := f"{name}{n}" if n > 1 else name) not in taken)
        self._taken.add(name)
        self.insert_before(before, f"{name} = {text}")
        return name

    def _needs_own_line(self, statement: Code) -> None:
        """After `if x:` or `a = 1;` no line can be put before it."""
        self._is_void |= statement.start[1] != len(_indent(statement)) + 1

    def _add(self, start: Position, end: Position, text: str, order: tuple[int, ...]) -> None:
        if text or start != end:
            self._edits.append(((*start, *order), Edit(self._file, *start, *end, text)))

    def _module(self, module: str, usual: str | None) -> str:
        """What the file calls a module, which is imported if need be."""
        tree, bound = tree_of(self._file), dict[str, str]()
        for statement in tree.body:
            if isinstance(statement, ast.Import):
                bound |= {each.asname or each.name: each.name for each in statement.names}
                roots = (each.name.partition(".")[0] for each in statement.names if not each.asname)
                bound |= {each: each for each in roots}
            elif isinstance(statement, ast.ImportFrom):
                bound |= {
                    each.asname or each.name: f"{statement.module}.{each.name}" for each in statement.names
                }
        if name := next((name for name, each in bound.items() if each == module), None):
            return name
        if usual and (usual in bound or any(getattr(each, "id", "") == usual for each in ast.walk(tree))):
            return self.torch + module.removeprefix("torch")
        self._imports[module] = usual
        return usual or module


def _size(code: Code) -> tuple[int, int]:
    """Of two expressions that start or end at one place, the outer is the larger."""
    return sum(1 for _ in code.parts()), 0


def _indent(statement: Code) -> str:
    line = linecache.getline(statement.file, statement.start[0])
    return line[: len(line) - len(line.lstrip())]


def _statements_at(text: str, edits: Sequence[Edit]) -> list[str]:
    """The outermost statements that start on the edited lines, or else the innermost around them."""
    lines, found = lines_of(text), {}
    statements = [each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.stmt)]
    for edit in edits:
        for line in range(edit.line, max(edit.line, edit.end_line - (edit.end_column == 1)) + 1):
            around = [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]
            if line == edit.line and around:  # Not what follows it after a `;`.
                before = len(lines[line - 1][: edit.column - 1].encode())
                start = max(before, len(lines[line - 1]) - len(lines[line - 1].lstrip()))
                around = [each for each in around if (each.lineno, each.col_offset) <= (line, start)]
            found[around[-1].lineno if around else 0] = around[-1] if around else None
    shown, done = [], 0
    for first, node in sorted(found.items()):
        if node is not None and first > done and not isinstance(node, ast.FunctionDef | ast.ClassDef):
            is_header = hasattr(node, "body") and not isinstance(node, ast.With)
            done = first if is_header else node.end_lineno or first
            code = lines[first - 1].strip() if is_header else ast.get_source_segment(text, node, padded=True)
            shown.append(textwrap.dedent(code or ""))
    return shown


def _with_imports(text: str, imports: Sequence[tuple[str, str | None]]) -> str:
    # LibCST takes longer to import than most checks take to run.
    import libcst
    from libcst.codemod import CodemodContext
    from libcst.codemod.visitors import AddImportsVisitor

    context = CodemodContext()
    for module, alias in imports:
        AddImportsVisitor.add_needed_import(context, module, asname=alias)
    return AddImportsVisitor(context).transform_module(libcst.parse_module(text)).code
