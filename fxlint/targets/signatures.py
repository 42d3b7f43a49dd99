"""Which parameters a model takes, and calls that may leave some of them out."""

from __future__ import annotations

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from types import UnionType
from typing import Any

import torch

from fxlint.errors import TargetError
from fxlint.sandbox.structure import entry_of
from fxlint.spelling import counted, suggest

_OPEN = inspect.Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def as_call(inputs: Any) -> Call | None:
    """Read a tuple or list as positional arguments, a dict as keywords, and a lone tensor as itself."""
    if isinstance(inputs, torch.Tensor):
        return Call((inputs,))
    if isinstance(inputs, tuple | list):
        return Call(tuple(inputs))
    if isinstance(inputs, Mapping) and all(isinstance(key, str) for key in inputs):
        return Call(kwargs=dict(inputs))
    return None


def name_of(function: Any) -> str:
    """What messages call a function, a class, or a module's `forward`."""
    if isinstance(function, torch.nn.Module):
        is_called = getattr(entry_of(function), "__name__", "") == "__call__"
        return type(function).__name__ + ("" if is_called else ".forward")
    if inspect.ismethod(function) and isinstance(function.__self__, torch.nn.Module):
        return f"{type(function.__self__).__name__}.{function.__name__}"
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


class Parameters:
    """The parameters of a function, of a class's constructor, or of a module's `forward`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.owner = name_of(function)
        every = _signature(function).parameters.values()
        kinds = {parameter.kind for parameter in every}
        self._function = function
        self.rest = next((p.name for p in every if p.kind is p.VAR_POSITIONAL), "")
        """The name of `*args`, if there is one."""
        self.takes_more_args = bool(self.rest)
        self.takes_more_keywords = Parameter.VAR_KEYWORD in kinds
        self.named = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.required = [name for name, p in self.named.items() if p.default is p.empty]
        self.positional = [name for name, p in self.named.items() if p.kind is not p.KEYWORD_ONLY]

    def by_name(self, call: Call) -> dict[str, Any]:
        return dict(zip(self.positional, call.args, strict=False)) | dict(call.kwargs)

    def missing(self, call: Call) -> list[str]:
        given = self.by_name(call)
        return [name for name in self.required if name not in given]

    def check(self, call: Call, source: str) -> None:
        """Raise unless every argument has a parameter. `source` says where the arguments came from."""
        if len(call.args) > len(self.positional) and not self.takes_more_args:
            raise TargetError(
                f"{source} gives {counted(len(call.args), 'positional argument')}, "
                f"but `{self.owner}({', '.join(self.positional)})` takes {len(self.positional)}"
            )
        for name in call.kwargs:
            if name in self.positional[: len(call.args)]:
                raise TargetError(f"{source} gives `{name}` both by position and by name")
            self.check_name(name)

    def check_name(self, name: str) -> None:
        if name in self.named or self.takes_more_keywords:
            return
        hint = suggest(name, self.named, "it takes")
        if self.rest:
            hint += f"\nhelp: the items of *{self.rest} are `{self.rest}[0]`, `{self.rest}[1]` and so on"
        raise TargetError(f"`{self.owner}` has no parameter `{name}`{hint}")

    def hint(self, name: str) -> Any:
        """A parameter's annotation, evaluated. None if it has none that can be."""
        if name not in self.named or (hint := self.named[name].annotation) is Parameter.empty:
            return None
        owner = self._function
        function = owner.__init__ if inspect.isclass(owner) else entry_of(owner)
        # An inherited method's annotations are written in the names of its own module.
        scope: dict[str, Any] = {}
        for each in (owner, function):
            scope |= getattr(sys.modules.get(getattr(each, "__module__", "")), "__dict__", {})
        scope |= getattr(inspect.unwrap(function), "__globals__", {})
        # One annotation at a time: another may name something imported only for type checkers.
        holder = type("Holder", (), {"__annotations__": {name: hint}})
        try:
            return typing.get_type_hints(holder, scope, {})[name]
        except Exception:
            return None

    def alternatives(self, name: str) -> tuple[Any, ...]:
        """The members of a parameter's annotation, which may be a union."""
        hint = self.hint(name)
        if typing.get_origin(hint) in (typing.Union, UnionType):
            return typing.get_args(hint)
        return () if hint is None else (hint,)

    def classes_of(self, name: str) -> list[type]:
        """The classes that a parameter's annotation allows."""
        options = (typing.get_origin(option) or option for option in self.alternatives(name))
        return [option for option in options if inspect.isclass(option)]

    def updated(self, call: Call, values: Mapping[str, Any]) -> Call:
        """The call with these arguments added or replaced."""
        args, kwargs = list(call.args), dict(call.kwargs)
        for name, value in values.items():
            if name in self.positional[: len(args)]:
                args[self.positional.index(name)] = value
            else:
                kwargs[name] = value
        # New arguments go by position where they can: forward hooks see only those.
        for name in self.positional[len(args) :]:
            if name not in values:
                break
            args.append(kwargs.pop(name))
        return Call(tuple(args), kwargs)


def constructor_parameters(cls: object) -> dict[str, Parameter]:
    """Those of a class, and of the bases to which it passes on its `**kwargs`. None for anything else."""
    found: dict[str, Parameter] = {}
    for base in cls.__mro__ if inspect.isclass(cls) else ():
        found = (parameters := Parameters(base)).named | found
        if not parameters.takes_more_keywords:
            break
    return found


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if inspect.isclass(function) and function.__init__ is torch.nn.Module.__init__:
        return inspect.Signature()  # It is declared with *args and **kwargs, and rejects both.
    try:
        return inspect.signature(entry_of(function) if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):  # Built-in functions and TorchScript have no signature.
        return _OPEN
