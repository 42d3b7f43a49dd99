"""Which parameters a model takes, and calls that may leave some of them out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

import torch

from fxlint.errors import TargetError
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
        return f"{type(function).__name__}.forward"
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


class Parameters:
    """The parameters of a function, of a class's constructor, or of a module's `forward`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.owner = name_of(function)
        every = _signature(function).parameters.values()
        kinds = {parameter.kind for parameter in every}
        self.takes_more_args = Parameter.VAR_POSITIONAL in kinds
        self.takes_more_keywords = Parameter.VAR_KEYWORD in kinds
        self.named = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.required = [name for name, p in self.named.items() if p.default is p.empty]
        self._positional = [name for name, p in self.named.items() if p.kind is not p.KEYWORD_ONLY]

    def by_name(self, call: Call) -> dict[str, Any]:
        return dict(zip(self._positional, call.args, strict=False)) | dict(call.kwargs)

    def missing(self, call: Call) -> list[str]:
        given = self.by_name(call)
        return [name for name in self.required if name not in given]

    def check(self, call: Call, source: str) -> None:
        """Raise unless every argument has a parameter. `source` says where the arguments came from."""
        if len(call.args) > len(self._positional) and not self.takes_more_args:
            raise TargetError(
                f"{source} gives {counted(len(call.args), 'positional argument')}, "
                f"but `{self.owner}({', '.join(self._positional)})` takes {len(self._positional)}"
            )
        for name in call.kwargs:
            if name in self._positional[: len(call.args)]:
                raise TargetError(f"{source} gives `{name}` both by position and by name")
            self.check_name(name)

    def check_name(self, name: str) -> None:
        if name in self.named or self.takes_more_keywords:
            return
        hint = suggest(name, self.named, "it takes")
        if self.takes_more_args:
            hint += "\nhelp: the items of *args have no names, so they can only be given as example inputs"
        raise TargetError(f"`{self.owner}` has no parameter `{name}`{hint}")

    def updated(self, call: Call, values: Mapping[str, Any]) -> Call:
        """The call with these arguments added or replaced."""
        args, kwargs = list(call.args), dict(call.kwargs)
        for name, value in values.items():
            if name in self._positional[: len(args)]:
                args[self._positional.index(name)] = value
            else:
                kwargs[name] = value
        # New arguments go by position where they can: forward hooks see only those.
        for name in self._positional[len(args) :]:
            if name not in values:
                break
            args.append(kwargs.pop(name))
        return Call(tuple(args), kwargs)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if inspect.isclass(function) and function.__init__ is torch.nn.Module.__init__:
        return inspect.Signature()  # It is declared with *args and **kwargs, and rejects both.
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):  # Built-in functions and TorchScript have no signature.
        return _OPEN
