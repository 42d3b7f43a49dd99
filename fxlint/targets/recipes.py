"""Constructor arguments that no literal spells, such as `--init "encoder=nn.Linear(8, 4)"`."""

from __future__ import annotations

import ast
import functools
import inspect
import pkgutil
import re
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

from fxlint.errors import TargetError, UsageError
from fxlint.limits import LimitError
from fxlint.spelling import excerpt
from fxlint.targets.discovery.calls import SPELLED_OUT
from fxlint.targets.discovery.names import dotted
from fxlint.targets.failure import running_user_code
from fxlint.targets.specs import parse_value


@dataclass(frozen=True)
class Recipe:
    """Literals, names and calls of classes. The names are looked up once the target's file is imported."""

    text: str


def evaluated(value: Any, module: ModuleType) -> Any:
    """A constructor argument, with each recipe in it followed in the target's module."""
    if isinstance(value, list):
        return [evaluated(item, module) for item in value]
    if not isinstance(value, Recipe):
        return value
    with running_user_code(f"making `{excerpt(value.text)}`"):
        return _value(ast.parse(value.text, mode="eval").body, module)


def parse_argument(text: str) -> Any:
    """The value of an `--init`. A bare word is a string, so the name of a class goes in brackets."""
    if text.startswith("torch.nn.") and _is_recipe(text):
        return Recipe(text)
    try:
        return parse_value(text)
    except LimitError:
        raise
    except UsageError:
        if re.search(r"\(|\[.*\w\.[A-Za-z]", text) and _is_recipe(text):
            return Recipe(text)
        raise


def from_toml(value: Any) -> Any:
    """TOML has no None, tuple, dtype or module, so these are written as strings."""
    if isinstance(value, list):
        return [from_toml(item) for item in value]
    is_python = isinstance(value, str) and re.fullmatch(r"None|torch\.[a-z]+\d*|\(.*\)|\{.*\}", value)
    return parse_argument(value) if is_python else value


def _is_recipe(text: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    owners = (each.func if isinstance(each, ast.Call) else each for each in nodes)
    names = [dotted(each) for each in owners if isinstance(each, ast.Name | ast.Attribute | ast.Call)]
    is_plain = all(isinstance(each, SPELLED_OUT) for each in nodes)
    return is_plain and bool(names) and all(name and "__" not in name for name in names)


def _value(node: ast.expr, module: ModuleType) -> Any:
    match node:
        case ast.Name() | ast.Attribute():
            return _looked_up(dotted(node) or "", module)
        case ast.Call(func=func, args=args, keywords=keywords):
            maker, name = _value(func, module), dotted(func) or ""
            if not (inspect.isclass(maker) or name.startswith("torch.")):
                raise TargetError(f"`{name}` is not a class or a function of torch; check a factory instead")
            named = {str(each.arg): _value(each.value, module) for each in keywords}
            return maker(*(_value(each, module) for each in args), **named)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return (list if isinstance(node, ast.List) else tuple)(_value(each, module) for each in items)
        case ast.Dict(keys=keys, values=values):
            return {_value(k, module): _value(v, module) for k, v in zip(keys, values, strict=True) if k}
    return ast.literal_eval(node)


def _looked_up(name: str, module: ModuleType) -> Any:
    import torch

    root, *rest = name.split(".")
    usual = {"torch": torch, "nn": torch.nn, "SimpleNamespace": SimpleNamespace}
    try:
        return functools.reduce(getattr, rest, (usual | vars(module))[root])
    except (KeyError, AttributeError):
        if not rest:
            raise NameError(f"the target's file has no `{name}`") from None
        return pkgutil.resolve_name(name)
