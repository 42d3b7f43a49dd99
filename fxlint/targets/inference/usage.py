"""What the source of `forward` shows about its parameters."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fxlint.sandbox.structure import entry_of
from fxlint.source.syntax import definition_of
from fxlint.targets.inference.guess import FEATURES, SIGNALS, B, C, S, Shape
from fxlint.targets.paths import Accessor

_NOT_FIELDS = {*dir(torch.Tensor), *dir(dict), *dir(list)}


@dataclass
class Usage:
    shapes: dict[str, Shape] = field(default_factory=dict)
    """From lines such as `B, T, C = x.shape`."""
    parts: dict[str, dict[Accessor, str]] = field(default_factory=dict)
    """The keys, positions and attributes that are read from a parameter, each with the word for it."""
    objects: set[str] = field(default_factory=set)
    """The parameters that are called, or have a method called that no tensor or container has."""


def read_usage(function: Callable[..., Any]) -> Usage:
    usage, rebound = Usage(), set[str]()
    for statement in _statements(function):
        for node in sorted(_always_run(statement), key=_position):
            if (name := _called(node)) and name not in rebound:
                usage.objects.add(name)
            for name, step, word in _parts_read(node):
                if name not in rebound:
                    usage.parts.setdefault(name, {}).setdefault(step, word)
        match statement:
            case ast.Assign(
                targets=[ast.Tuple(elts=axes), *_],
                value=ast.Attribute(value=ast.Name(id=name), attr="shape")
                | ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="size"), args=[]),
            ) if name not in rebound and (shape := _shape(axes)):
                usage.shapes.setdefault(name, shape)
        rebound |= {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    return usage


def _position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _statements(function: Callable[..., Any]) -> list[ast.stmt]:
    definition = definition_of(entry_of(function))
    return definition.body if isinstance(definition, ast.FunctionDef) else []


def _always_run(node: ast.AST) -> Iterator[ast.AST]:
    """What a branch reads may never be needed, or may be meant for another type of argument."""
    if not isinstance(node, ast.If | ast.IfExp | ast.BoolOp | ast.Try | ast.FunctionDef | ast.Lambda):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _always_run(child)


def _called(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method)) if method not in _NOT_FIELDS:
            return name
    return None


def _parts_read(node: ast.AST) -> Iterator[tuple[str, Accessor, str]]:
    match node:
        case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=str(key)), ctx=ast.Load()):
            yield name, Accessor(key), key
        case ast.Attribute(value=ast.Name(id=name), attr=key, ctx=ast.Load()) if key not in _NOT_FIELDS:
            yield name, Accessor(key, is_attribute=True), key
        case ast.Assign(targets=[ast.Tuple(elts=items) | ast.List(elts=items)], value=ast.Name(id=name)):
            for position, item in enumerate(items):
                yield name, Accessor(position), item.id if isinstance(item, ast.Name) else name


def _shape(axes: list[ast.expr]) -> Shape | None:
    if not all(isinstance(axis, ast.Name) for axis in axes):
        return None
    initials = "".join(ast.unparse(axis)[0].lower() for axis in axes)
    if initials[1:] == "hwc":
        return (B, S, S, C)
    is_signal = initials[1:2] == "c" or initials.endswith("hw") or initials[1:] == "___"
    return (SIGNALS if is_signal and len(axes) in SIGNALS else FEATURES).get(len(axes))
