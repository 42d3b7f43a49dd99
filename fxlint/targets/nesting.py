"""Reads and sets the inputs that lie inside dicts, lists and objects."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

from fxlint.errors import TargetError
from fxlint.targets.failure import running_user_code
from fxlint.targets.paths import Accessor, root_of, split_path
from fxlint.targets.signatures import Call, Parameters

_Changes = list[tuple[list[Accessor], Any]]


def value_at(parameters: Parameters, call: Call, name: str) -> Any:
    """The input with this name. None if the call has none."""
    value = _arguments(parameters, call).get(root_of(name))
    for step in _steps(name):
        value = _part(value, step)
    return value


def with_values(parameters: Parameters, call: Call, values: Mapping[str, Any]) -> Call:
    """The call with these inputs added or replaced. The containers on the way are copied."""
    given, arguments = _arguments(parameters, call), {}
    for root in dict.fromkeys(map(root_of, values)):
        changes = [(_steps(name), value) for name, value in values.items() if root_of(name) == root]
        arguments[root] = _changed(given.get(root), changes, root, parameters.classes_of(root))
    if parameters.rest not in arguments:
        return parameters.updated(call, arguments)
    rest = arguments.pop(parameters.rest)
    call = parameters.updated(call, arguments)
    count = len(parameters.positional)
    if not isinstance(rest, list | tuple) or len(call.args) < count:
        raise TargetError(
            f"give the items of *{parameters.rest} as `{parameters.rest}[0]`, `{parameters.rest}[1]`, "
            "and each parameter before them"
        )
    return Call((*call.args[:count], *rest), call.kwargs)


def _arguments(parameters: Parameters, call: Call) -> dict[str, Any]:
    rest = {parameters.rest: call.args[len(parameters.positional) :]} if parameters.rest else {}
    return rest | parameters.by_name(call)


def _steps(name: str) -> list[Accessor]:
    path = split_path(name)
    assert path is not None
    return path[1]


def _part(whole: Any, step: Accessor) -> Any:
    if isinstance(whole, Mapping):
        return whole.get(step.key)
    if isinstance(step.key, int):
        return whole[step.key] if isinstance(whole, Sequence) and step.key < len(whole) else None
    return getattr(whole, step.key, None)


def _changed(whole: Any, changes: _Changes, path: str, classes: Sequence[type] = ()) -> Any:
    if any(not steps for steps, _ in changes):
        if len(changes) > 1:
            raise TargetError(f"`{path}` is given both as a whole and in parts")
        return changes[0][1]
    firsts = list(dict.fromkeys(steps[0] for steps, _ in changes))
    parts = {
        first.key: _changed(
            _part(whole, first),
            [(steps[1:], value) for steps, value in changes if steps[0] == first],
            f"{path}{first}",
        )
        for first in firsts
    }
    if whole is None:
        if len({(type(first.key), first.is_attribute) for first in firsts}) > 1:
            raise TargetError(f"the parts of `{path}` mix keys, positions and attributes")
        if firsts[0].is_attribute:
            return _new_object(parts, classes)
        whole = {} if isinstance(firsts[0].key, str) else () if tuple in classes else []
    return _with_parts(whole, parts, path)


def _new_object(fields: Mapping[Any, Any], classes: Sequence[type]) -> Any:
    cls = next((cls for cls in classes if cls.__module__ not in ("builtins", "typing")), SimpleNamespace)
    with running_user_code(f"constructing `{cls.__name__}`"):
        return cls(**fields)


def _with_parts(whole: Any, parts: Mapping[Any, Any], path: str) -> Any:
    by_position = all(isinstance(key, int) for key in parts)
    if isinstance(whole, Mapping):
        copied = copy.copy(whole) if isinstance(whole, MutableMapping) else dict(whole)
        for key, part in parts.items():
            copied[key] = part
        return copied
    if isinstance(whole, tuple) and hasattr(whole, "_fields"):
        names = dict(enumerate(whole._fields))
        fields = {names.get(key, key): part for key, part in parts.items()}
        if fields.keys() <= set(names.values()):
            return type(whole)(**(dict(zip(names.values(), whole, strict=True)) | fields))
    elif isinstance(whole, list | tuple):
        if by_position:
            items = dict(enumerate(whole)) | dict(parts)
            if (gap := next((i for i in range(len(items)) if i not in items), None)) is not None:
                raise TargetError(f"`{path}[{max(items)}]` is given, but `{path}[{gap}]` is not")
            return type(whole)(items[position] for position in range(len(items)))
    elif _is_record(whole) and not any(isinstance(key, int) for key in parts):
        copied = copy.copy(whole)
        for key, part in parts.items():
            (object.__setattr__ if dataclasses.is_dataclass(whole) else setattr)(copied, key, part)
        return copied
    raise TargetError(f"`{path}` is a {type(whole).__name__}, which has no part `{next(iter(parts))}`")


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or (hasattr(value, "__dict__") and not hasattr(value, "dtype"))
