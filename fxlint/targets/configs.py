"""Builds the config objects that `--init config.n_layer=2` and `--init config={}` describe."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import ModuleType, SimpleNamespace
from typing import Any

from fxlint.errors import TargetError
from fxlint.spelling import quoted
from fxlint.targets.failure import running_user_code
from fxlint.targets.signatures import Call, Parameters

_SUFFIXES = ("Config", "Args")
_USUAL_NAME = re.compile(r"(^|_)(config|conf|cfg|args|h?params|opts?|options)$")


class Configs:
    """The config classes that the parameters of one constructor or factory take."""

    def __init__(self, maker: Callable[..., Any], module: ModuleType, prefix: str = "") -> None:
        """`module` is the target's, and `prefix` is such as `config.` if `maker` is itself a config."""
        self._maker, self._module, self._prefix = maker, module, prefix
        self._parameters = Parameters(maker)

    def arguments(self, init: Mapping[str, Any], defaults: Call) -> dict[str, Any]:
        """The value of each parameter that `init` sets, as a whole or field by field."""
        given = self._parameters.by_name(defaults)
        values = {}
        for name in dict.fromkeys(key.partition(".")[0] for key in init):
            self._check_name(name)
            fields = {key.partition(".")[2]: item for key, item in init.items() if key.startswith(f"{name}.")}
            if name in init:
                values[name] = self._from_literal(name, init[name], fields)
            else:
                values[name] = self._amended(name, given.get(name, self._parameter(name).default), fields)
        return values

    def by_default(self, name: str) -> str | None:
        """The name of a parameter's config class, if it has a default for every field."""
        cls = self.evident_class(name)
        return (
            cls.__name__ if cls and dataclasses.is_dataclass(cls) and not Parameters(cls).required else None
        )

    def flags_for(self, name: str) -> str:
        """The flags that would supply a missing parameter."""
        cls = self.evident_class(name)
        if cls is None:
            return f"--init {self._prefix}{name}=VALUE"
        inner = Configs(cls, self._module, f"{self._prefix}{name}.")
        return " ".join(map(inner.flags_for, inner._parameters.required)) or (
            f'--init "{self._prefix}{name}={{}}"'
        )

    def remark_on(self, name: str) -> str | None:
        """How to change a config whose fields all have defaults. None for any other parameter."""
        cls = self.evident_class(name)
        if cls is None or (fields := Parameters(cls)).required:
            return None
        flag = f"--init {self._prefix}{name}.{next(iter(fields.named), 'FIELD')}=VALUE"
        return f"{{}} is `{cls.__name__}` with its defaults; set a field as in {flag}"

    def source_for(self, name: str) -> str:
        """The argument as a factory would write it."""
        cls = self.evident_class(name)
        if cls is None:
            return f"{name}=..."
        return f"{name}={cls.__name__}({', '.join(f'{field}=...' for field in Parameters(cls).required)})"

    def _from_literal(self, name: str, value: Any, fields: Mapping[str, Any]) -> Any:
        if isinstance(value, SimpleNamespace):
            return SimpleNamespace(**vars(value) | _nested(fields))
        if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
            if fields:
                raise TargetError(f"--init {self._prefix}{name} is not a dict, so it has no fields to set")
            return value
        cls = self.class_for(name)
        if cls is None:
            return {**value, **_nested(fields)}
        # Without an annotation, a dict may be meant as a dict.
        if fields or self.evident_class(name) or value.keys() & Parameters(cls).named.keys():
            return self._built(name, cls, {**value, **fields})
        if self._parameter(name).annotation is not Parameter.empty:
            return self._built(name, cls, value)
        return value

    def _amended(self, name: str, base: Any, fields: Mapping[str, Any]) -> Any:
        if dataclasses.is_dataclass(base) and not inspect.isclass(base):
            kept = {field.name: getattr(base, field.name) for field in dataclasses.fields(base) if field.init}
            return self._built(name, type(base), fields, kept)
        if isinstance(base, dict):
            return {**base, **fields}
        if base is not None and base is not Parameter.empty:
            raise TargetError(
                f"cannot set a field of `{self._prefix}{name}`: it is a {type(base).__name__}, "
                "not a dataclass or a dict"
            )
        if cls := self.class_for(name):
            return self._built(name, cls, fields)
        if any(issubclass(cls, Mapping) for cls in self._parameters.classes_of(name)):
            return dict(fields)
        raise TargetError(
            f"cannot tell which class to build for `{self._prefix}{name}`\n"
            f"help: annotate the parameter with its class, or {factory_advice(self._maker, f'{name}=...')}"
        )

    def _built(self, name: str, cls: type, init: Mapping[str, Any], kept: Mapping[str, Any] = {}) -> Any:
        inner = Configs(cls, self._module, f"{self._prefix}{name}.")
        values = {**kept, **inner.arguments(init, Call(kwargs=kept))}
        if missing := inner._parameters.missing(Call(kwargs=values)):
            flags = " ".join(map(inner.flags_for, missing))
            raise TargetError(f"`{cls.__name__}` needs {quoted(missing)}\nhelp: add {flags}")
        with running_user_code(f"constructing `{cls.__name__}`"):
            return cls(**values)

    def _check_name(self, name: str) -> None:
        try:
            self._parameters.check_name(name)
        except TargetError:
            for owner in self._parameters.named:
                if (cls := self.evident_class(owner)) and name in Parameters(cls).named:
                    raise TargetError(
                        f"`{self._parameters.owner}` has no parameter `{name}`, but `{cls.__name__}` does\n"
                        f"help: write --init {self._prefix}{owner}.{name}=VALUE"
                    ) from None
            raise

    def _parameter(self, name: str) -> Parameter:
        """A name that only `**kwargs` takes has no annotation and no default."""
        return self._parameters.named.get(name) or Parameter("unnamed", Parameter.KEYWORD_ONLY)

    def evident_class(self, name: str) -> type | None:
        """The class of a parameter that is plainly a config, whatever value it is given."""
        cls = self.class_for(name)
        if self._parameter(name).annotation is Parameter.empty:
            return cls if _USUAL_NAME.search(name) and cls is not self._maker else None
        is_config = cls is not None and (dataclasses.is_dataclass(cls) or cls.__name__.endswith(_SUFFIXES))
        # A config that holds one of its own kind would be described without end.
        return cls if is_config and cls is not self._maker else None

    def class_for(self, name: str) -> type | None:
        if self._parameter(name).annotation is Parameter.empty:
            classes = {
                value
                for value in vars(self._module).values()
                if inspect.isclass(value)
                and dataclasses.is_dataclass(value)
                and value.__name__.endswith(_SUFFIXES)
            }
        else:
            classes = set(self._parameters.classes_of(name))
            if any(issubclass(cls, Mapping) for cls in classes):
                return None
        plain = ("builtins", "typing", "collections.abc")
        found = [cls for cls in classes if cls.__module__ not in plain]
        return found[0] if len(found) == 1 else None


def _nested(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`vision.width` is a field of the namespace `vision`."""
    values = {name: value for name, value in fields.items() if "." not in name}
    for outer in {name.partition(".")[0] for name in fields if "." in name}:
        inner = {
            name.partition(".")[2]: value for name, value in fields.items() if name.startswith(f"{outer}.")
        }
        values[outer] = (
            _nested(inner) if isinstance(values.get(outer), dict) else SimpleNamespace(**_nested(inner))
        )
    return values


def factory_advice(maker: Callable[..., Any], arguments: str) -> str:
    """The end of a `help:` line, with a function to copy."""
    return (
        "check a function that builds the model, such as:\n"
        "      def build():\n"
        f"          return {Parameters(maker).owner}({arguments})"
    )
