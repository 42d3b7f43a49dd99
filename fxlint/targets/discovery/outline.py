"""What one file's syntax tree says: its imports, its definitions and the names that it uses."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fxlint.targets.discovery.calls import CallSite, calls_in
from fxlint.targets.discovery.names import dotted, imports_in, top_level
from fxlint.targets.discovery.tensor_functions import callees_given_arguments, takes_tensors

_ENTRY_POINTS = ("forward", "training_step")


@dataclass(frozen=True)
class ClassOutline:
    line: int
    bases: tuple[str, ...]
    has_forward: bool


@dataclass(frozen=True)
class FunctionOutline:
    line: int
    takes_tensors: bool
    passes_to: tuple[str, ...]
    """The functions to which it hands its arguments, and which may show that those are tensors."""


@dataclass(frozen=True)
class Outline:
    imports: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """What each local name may stand for, such as `torch.nn` or `..layers.Block`. `*` holds modules."""
    classes: Mapping[str, ClassOutline] = field(default_factory=dict)
    functions: Mapping[str, FunctionOutline] = field(default_factory=dict)
    bound: frozenset[str] = frozenset()
    """The names that its top level defines or assigns."""
    uses: frozenset[str] = frozenset()
    """The dotted names that it reads."""
    alters: frozenset[str] = frozenset()
    """The imported names that its top level calls for their effect, or assigns into."""
    calls: tuple[CallSite, ...] = ()
    error: str | None = None
    """Why it cannot be parsed."""

    @property
    def uses_torch(self) -> bool:
        return any(each.partition(".")[0] == "torch" for names in self.imports.values() for each in names)


def outline_of(source: bytes) -> Outline:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as an invalid escape, which is not ours to report.
            return _outline(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return Outline(error=f"{type(error).__name__}: {error}".replace("<unknown>, ", ""))


def _outline(tree: ast.Module) -> Outline:
    imports, statements = imports_in(tree), list(top_level(tree.body))
    classes, functions = {}, {}
    for node in statements:
        if isinstance(node, ast.ClassDef):
            classes[node.name] = _class(node)
        elif isinstance(node, ast.FunctionDef):
            passes_to = callees_given_arguments(node)
            functions[node.name] = FunctionOutline(node.lineno, takes_tensors(node, imports), passes_to)
    assigned = {name for node in statements for name in _assigned(node) if name.isidentifier()}
    return Outline(
        imports,
        classes,
        functions,
        frozenset({*classes, *functions, *assigned}),
        frozenset(_uses(tree)),
        frozenset(name for node in statements for name in _altered(node) if _root(name) in imports),
        tuple(calls_in(tree)),
    )


def _class(node: ast.ClassDef) -> ClassOutline:
    bases = (dotted(base.value if isinstance(base, ast.Subscript) else base) for base in node.bases)
    has_forward = any(getattr(each, "name", None) in _ENTRY_POINTS for each in node.body)
    return ClassOutline(node.lineno, tuple(base or "?" for base in bases), has_forward)


def _uses(tree: ast.Module) -> Iterator[str]:
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if name := dotted(node):
            yield name
        else:
            pending += ast.iter_child_nodes(node)


def _assigned(node: ast.stmt) -> Iterator[str]:
    """The names and attributes that a statement assigns. For `table[key] = ...` that is `table.[]`."""
    for target in getattr(node, "targets", None) or filter(None, [getattr(node, "target", None)]):
        for each in getattr(target, "elts", [target]):
            is_item = isinstance(each, ast.Subscript)
            if name := dotted(each.value if is_item else each):
                yield f"{name}.[]" if is_item else name


def _altered(node: ast.stmt) -> Iterator[str]:
    yield from (name for name in _assigned(node) if "." in name)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        yield from filter(None, [dotted(node.value.func)])


def _root(name: str) -> str:
    return name.partition(".")[0]
