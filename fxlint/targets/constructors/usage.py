"""What the source of a class does with one parameter of its constructor."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from fxlint.source.syntax import definition_of
from fxlint.targets.discovery.names import dotted

_READS_A_SEQUENCE = ("len", "zip", "enumerate", "reversed", "sum", "list", "tuple")


@dataclass
class Usage:
    choices: list[str] = field(default_factory=list)
    """The strings with which it is compared."""
    fields: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    is_sequence: bool = False
    is_factory: bool = False
    """Whether the constructor calls it."""
    is_module: bool = False
    """Whether another method calls it."""


def read_usage(cls: type, name: str) -> Usage:
    usage, aliases = Usage(), {name}
    for method_name in ("__init__", "forward"):
        method = definition_of(getattr(cls, method_name, None))
        for node in ast.walk(method) if method else ():
            if isinstance(node, ast.Assign) and method_name == "__init__":
                aliases.update(_receivers(node, name))
            _note(node, aliases, usage, in_constructor=method_name == "__init__")
        aliases.discard(name)
    return usage


def _receivers(node: ast.Assign, name: str) -> list[str]:
    """The attributes in which an assignment keeps a variable."""
    target, value = node.targets[0], node.value
    are_tuples = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
    pairs = zip(target.elts, value.elts, strict=False) if are_tuples else [(target, value)]  # type: ignore[attr-defined]
    return [kept for each, source in pairs if dotted(source) == name and (kept := dotted(each))]


def _note(node: ast.AST, aliases: set[str], usage: Usage, *, in_constructor: bool) -> None:
    match node:
        case ast.Compare(left=left, comparators=[other]) if dotted(left) in aliases:
            constants = (each.value for each in ast.walk(other) if isinstance(each, ast.Constant))
            usage.choices += [each for each in constants if isinstance(each, str)]
        case ast.Call(func=func) if dotted(func) in aliases:
            usage.is_factory |= in_constructor
            usage.is_module |= not in_constructor
        case ast.Call(func=ast.Name(id=reader), args=args) if reader in _READS_A_SEQUENCE:
            usage.is_sequence |= any(dotted(each) in aliases for each in args)
        case ast.Subscript(value=owner, slice=ast.Constant(value=str(key))) if dotted(owner) in aliases:
            usage.keys.append(key)
        case ast.Subscript(value=owner) | ast.For(iter=owner) | ast.comprehension(iter=owner):
            usage.is_sequence |= dotted(owner) in aliases
        case ast.Starred(value=owner) | ast.Assign(targets=[ast.Tuple()], value=owner):
            usage.is_sequence |= dotted(owner) in aliases
        case ast.Attribute(value=owner, attr=attribute, ctx=ast.Load()) if dotted(owner) in aliases:
            usage.fields.append(attribute)
