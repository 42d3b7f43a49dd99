"""Finding the modules and tensors inside models, arguments and results."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

_MAX_DEPTH = 6


_Found = TypeVar("_Found")


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in containers and plain objects, such as a graph batch, with the path that reaches it."""
    return found_in(value, torch.Tensor, path)


def found_in(
    value: Any, kind: type[_Found], path: str = "", depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, _Found]]:
    if isinstance(value, kind):
        yield path, value
    elif not depth or isinstance(value, torch.Tensor | nn.Module | type | ModuleType | FunctionType):
        return
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from found_in(item, kind, f"{path}[{key!r}]", depth - 1)
    elif isinstance(value, list | tuple | deque | MappingView):
        for position, item in enumerate(value):  # type: ignore[arg-type,var-annotated,unused-ignore]
            yield from found_in(item, kind, f"{path}[{position}]", depth - 1)
    else:
        slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
        attributes = {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}
        for name, item in attributes.items():
            yield from found_in(item, kind, f"{path}.{name}", depth - 1)


def module_behind(function: Any) -> nn.Module | None:
    """The module that a callable is, or is a method of."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def modules_of(function: Any) -> dict[str, nn.Module]:
    """The modules that a callable is, is a method of, or refers to by name, with their submodules."""
    if isinstance(function, functools.partial):
        roots = {f"args[{position}]": arg for position, arg in enumerate(function.args)} | function.keywords
        return modules_of(function.func) | _with_submodules(roots)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module):
        return dict(owner.named_modules())
    if not inspect.isfunction(function):
        return _with_submodules(getattr(owner, "__dict__", {}))
    roots = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            roots[name] = cell.cell_contents
    return _with_submodules(roots)


def _with_submodules(roots: Mapping[str, Any]) -> dict[str, nn.Module]:
    return {
        path: module
        for name, root in roots.items()
        if isinstance(root, nn.Module)
        for path, module in root.named_modules(prefix=name)
    }


def owned_tensors(function: Any) -> dict[str, torch.Tensor]:
    """The parameters, buffers and tensor attributes of a callable's modules, by path."""
    found = {}
    for path, module in modules_of(function).items():
        members = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, value in (*members, *vars(module).items()):
            if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
                found[f"{path}.{name}" if path else name] = value
    return found


def entry_of(function: Any) -> Any:
    """What takes a callable's arguments: a module's `forward`, or its own `__call__` if it has none."""
    forward = getattr(function, "forward", function)
    has_only_call = (
        getattr(forward, "__func__", None) is nn.Module.forward
        and type(function).__call__ is not nn.Module.__call__
    )
    return function.__call__ if has_only_call else forward


def positional_names(function: Any, count: int) -> list[str]:
    """The name of the parameter that receives each of `count` positional arguments."""
    if isinstance(function, nn.parallel.DistributedDataParallel):
        function = function.module
    try:
        parameters = inspect.signature(entry_of(function)).parameters.values()
    except (TypeError, ValueError):  # Built-in functions have no signature.
        parameters = {}.values()
    names = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def names_used_by(code: Any) -> Iterator[str]:
    """The globals and attributes that a code object names, with those of the code nested in it."""
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from names_used_by(constant)
