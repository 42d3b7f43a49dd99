"""Names in a syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence

Imports = Mapping[str, tuple[str, ...]]


def dotted(node: ast.AST | None) -> str | None:
    """`a.b.c`, if the node is nothing else."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def imports_in(tree: ast.Module) -> Imports:
    """What each imported name may stand for. There are several where an import has a fallback."""
    found: dict[str, dict[str, None]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                found.setdefault(each.asname or top, {})[each.name if each.asname else top] = None
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for each in node.names:
                meaning = module if each.name == "*" else joined(module, each.name)
                found.setdefault(each.asname or each.name, {})[meaning] = None
    return {name: tuple(meanings) for name, meanings in found.items()}


def joined(module: str, name: str) -> str:
    return module + name if module.endswith(".") or not name else f"{module}.{name}"


def expansions(name: str, imports: Imports) -> list[str]:
    """`torch.nn.Linear` for `nn.Linear`. Empty if the name is not imported."""
    root, _, rest = name.partition(".")
    return [joined(meaning, rest) for meaning in imports.get(root, ())]


def top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that an import may run, those under `if` and `try` included."""
    for node in body:
        if isinstance(node, ast.If) and is_main_guard(node):
            yield from top_level(node.orelse)
        elif isinstance(node, ast.If | ast.Try | ast.With):
            for block in blocks_of(node):
                yield from top_level(block)
        else:
            yield node


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    handlers = [handler.body for handler in getattr(node, "handlers", ())]
    return [*(getattr(node, name, []) for name in ("body", "orelse", "finalbody")), *handlers]


def is_main_guard(node: ast.If) -> bool:
    test = node.test
    is_equality = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.In)
    return is_equality and any(dotted(each) == "__name__" for each in ast.iter_child_nodes(test))
