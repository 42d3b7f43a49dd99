"""The values worth trying for each constructor parameter, from its annotation, its use and its name."""

from __future__ import annotations

import enum
import inspect
import re
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from inspect import Parameter
from types import ModuleType, UnionType
from typing import Any

import torch

from fxlint.targets.configs import Configs
from fxlint.targets.constructors import names
from fxlint.targets.constructors.usage import Usage, read_usage
from fxlint.targets.inference.roles import word_of
from fxlint.targets.signatures import Parameters, constructor_parameters

NAMESPACE, DICT = "SimpleNamespace()", "{}"
_DEEPEST = 3
_CONFIG = re.compile(r"(.*_)?(config|conf|cfg|args|h?params|opts?|options|settings)")
TENSORS = ("torch.rand(32)", "torch.rand(5)", "torch.rand(32, 32)", "torch.rand(3)", "torch.rand(1, 3, 3)")
_BY_TYPE = {bool: ("False", "True"), int: (names.WIDTH, "3", "2", "1"), float: ("0.5", "2.0"), str: ("a",)}
_ANYTHING = (names.WIDTH, "3", "0.5", "False", names.MODULES[0], "[32, 48]", "None")
_PLAIN_MODULES = ("builtins", "typing", "collections", "abc", "torch", "numpy", "pathlib", "types")


class Candidates:
    """A slot is a parameter, or a field of one, such as `config.width`."""

    def __init__(self, cls: type, module: ModuleType) -> None:
        self._cls, self._module = cls, module
        self._widths: dict[str, str] = {}
        self.by_slot: dict[str, list[str]] = {}

    def first_values(self, slot: str, given: Collection[str] = ()) -> dict[str, str] | None:
        """The likeliest value of a slot, or of each of its fields. None if nothing can stand in for it."""
        owner, name = self._owner_of(slot), slot.rpartition(".")[2]
        usage = read_usage(owner, name) if owner else Usage()
        hints = Parameters(owner).alternatives(name) if owner else ()
        if slot.count(".") < _DEEPEST and (parts := self._parts(owner, name, hints, usage)) is not None:
            whole, fields = parts
            values = {slot: whole} if whole else {}
            for each in (f"{slot}.{field}" for field in fields if f"{slot}.{field}" not in given):
                if (inner := self.first_values(each, given)) is None:
                    return None
                values |= inner
            return values
        word = word_of(name)
        found = self.by_slot[slot] = list(dict.fromkeys(self._values(word, hints, usage, 0)))
        if found and self._width(word) in re.findall(r"\d+", found[0])[:1] and found[0][0] in "[(0123456789":
            self._widths[word] = self._width(word)  # It is taken now.
        return {slot: found[0]} if found else None

    def unset(self, values: Collection[str]) -> dict[str, Parameter]:
        """The slots that have no value yet: of the class, of its bases, and of each object built for it."""
        outer = [*Parameters(self._cls).required, *(slot.rpartition(".")[0] for slot in values), *values]
        owners = {"": self._cls} | {f"{slot}.": self._class_of(slot) for slot in outer if slot}
        return {
            prefix + name: each
            for prefix, owner in owners.items()
            for name, each in (
                constructor_parameters(owner).items()
                if (owner and _can_construct(owner)) or not prefix
                else ()
            )
            if prefix + name not in values
        }

    def _class_of(self, slot: str) -> type | None:
        maker = self._owner_of(slot)
        return maker and Configs(maker, self._module).class_for(slot.rpartition(".")[2])

    def _owner_of(self, slot: str) -> type | None:
        """The class whose constructor declares a slot. A subclass may pass it on in `**kwargs`."""
        outer, _, name = slot.rpartition(".")
        cls = self._class_of(outer) if outer else self._cls
        return next((each for each in cls.__mro__ if name in Parameters(each).named), None) if cls else None

    def _parts(
        self, owner: type | None, name: str, hints: Sequence[Any], usage: Usage
    ) -> tuple[str | None, Sequence[str]] | None:
        """For an object that is set field by field: its empty form if it needs one, and its fields."""
        is_config = _CONFIG.fullmatch(word_of(name)) is not None
        cls = owner and Configs(owner, self._module).class_for(name)
        if (
            cls
            and _can_construct(cls)
            and (is_config or (hints and not any(each in _BY_TYPE for each in hints)))
        ):
            required = Parameters(cls).required
            return (None if required else DICT), required
        if usage.keys:
            return DICT, usage.keys
        if is_config and not (usage.is_sequence or usage.is_module):
            return (DICT, []) if "get" in usage.fields or dict in hints else (NAMESPACE, usage.fields)
        return None

    def _values(self, word: str, hints: Sequence[Any], usage: Usage, depth: int) -> Iterator[str]:
        if names.names_a_resource(word):
            return
        yield from map(string_text, usage.choices)
        named = [self._width(word) if each == names.WIDTH else each for each in names.values_for(word)]
        for hint in sorted(hints, key=lambda each: each not in _BY_TYPE):  # A lone value suits any length.
            yield from self._of_type(word, hint, named, usage, depth)
        if hints and Any not in hints:
            return
        if usage.is_factory:
            yield from self._classes(word, named)
        elif usage.is_module or named[:1] == [names.MODULES[0]]:
            yield from self._modules(word, named, depth)
        elif usage.is_sequence or names.is_plural(word):
            yield from (each for each in named if each[0] in "[(")
            yield from self._lists(named or [self._width(word)])
        yield from named
        yield from (self._width(word) if each == names.WIDTH else each for each in _ANYTHING)

    def _of_type(self, word: str, hint: Any, named: list[str], usage: Usage, depth: int) -> Iterator[str]:
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin is typing.Literal:
            yield from (string_text(each) if isinstance(each, str) else repr(each) for each in arguments)
        elif origin in (typing.Union, UnionType):
            yield from (text for each in arguments for text in self._of_type(word, each, named, usage, depth))
        elif origin is type(None):
            yield "None"
        elif origin in _BY_TYPE:
            yield from (each for each in named if _fits(each, origin))
            yield from (self._width(word) if each == names.WIDTH else each for each in _BY_TYPE[origin])
        elif origin is type or (origin is Callable and usage.is_factory):
            yield from self._classes(word, named)
        elif origin is Callable or origin is torch.nn.Module:
            yield from self._modules(word, named, depth)
            yield from self._classes(word, named)
        elif origin is torch.Tensor:
            yield from TENSORS
        elif origin in (torch.dtype, torch.device):
            yield "torch.float32" if origin is torch.dtype else "torch.device('cpu')"
        elif not inspect.isclass(origin):
            return
        elif issubclass(origin, enum.Enum):
            yield from (f"({self._name_of(origin)}.{each.name})" for each in origin)
        elif issubclass(origin, Mapping):
            yield DICT
        elif origin.__module__ in ("builtins", "collections.abc") or origin is torch.Size:
            items = [*self._of_type(word, arguments[0], named, usage, depth)] if arguments else named
            length = len(arguments) if origin is tuple and arguments[-1:] not in ((), (...,)) else None
            yield from (each for each in named if each[0] in "[(" and length in (None, each.count(",") + 1))
            yield from self._lists(
                items or [self._width(word)],
                length,
                is_tuple=origin is tuple,
                is_nested=bool(arguments and typing.get_args(arguments[0])),
            )
        elif origin in (torch.nn.Sequential, torch.nn.ModuleList):
            yield (
                f"torch.nn.{origin.__name__}({'[%s]' if origin is torch.nn.ModuleList else '%s'})"
                % names.MODULES[1]
            )
        else:
            yield from filter(None, [self._construction(origin, depth)])
            yield from names.MODULES if issubclass(origin, torch.nn.Module) else ()

    def _lists(
        self, items: list[str], length: int | None = None, *, is_tuple: bool = False, is_nested: bool = False
    ) -> Iterator[str]:
        items = [each if each[0] in "[('\"" or not each.isidentifier() else _as_item(each) for each in items]
        for item in [each for each in items if each[0] not in "[(" or is_nested][:2]:
            for count in [length] if length else (2, 4, 3, 1, 5):
                is_width = item in names.WIDTHS and not is_tuple
                text = ", ".join(str(int(item) * (n + 1)) if is_width else item for n in range(count))
                yield f"({text}{',' * (count == 1)})" if is_tuple else f"[{text}]"

    def _modules(self, word: str, named: list[str], depth: int) -> Iterator[str]:
        yield from filter(None, (self._construction(each, depth) for each in self._namesakes(word)[:1]))
        yield from (each for each in named if each.endswith(")") and each.startswith("torch."))
        yield from names.MODULES

    def _classes(self, word: str, named: list[str]) -> Iterator[str]:
        yield from (each for each in named if each.startswith("torch.") and not each.endswith(")"))
        yield from (
            f"({each.__name__})" for each in self._namesakes(re.sub(r"_(cls|class|type|fn)$", "", word))
        )
        yield from names.LAYER_CLASSES

    def _namesakes(self, word: str) -> list[type]:
        """The project's module classes that a parameter such as `encoder` or `block` may be named after."""
        classes = [each for name, each in vars(self._module).items() if getattr(each, "__name__", "") == name]
        return [
            each
            for each in classes
            if inspect.isclass(each)
            and issubclass(each, torch.nn.Module)
            and _can_construct(each)
            and each.__name__.lower().endswith(word.replace("_", ""))
            and not issubclass(each, self._cls)
        ]

    def _construction(self, cls: type, depth: int) -> str | None:
        if depth >= _DEEPEST or inspect.isabstract(cls):
            return None
        parameters, arguments = Parameters(cls), []
        for name in parameters.required:
            values = self._values(
                word_of(name), parameters.alternatives(name), read_usage(cls, name), depth + 1
            )
            if (value := next(values, None)) is None:
                return None
            arguments.append(f"{name}={_as_item(value) if value.isidentifier() else value}")
        return f"{self._name_of(cls)}({', '.join(arguments)})"

    def _name_of(self, cls: type) -> str:
        is_at_hand = vars(self._module).get(cls.__name__) is cls
        return cls.__name__ if is_at_hand else f"{cls.__module__}.{cls.__qualname__}"

    def _width(self, word: str) -> str:
        return self._widths.get(word) or names.WIDTHS[len(self._widths) % len(names.WIDTHS)]


def string_text(value: str) -> str:
    """A string as `--init` takes it: bare, unless it would then be read as something else."""
    is_word = value.isidentifier() and value.lower() not in ("true", "false", "none", "inf")
    return value if is_word else repr(value)


def _as_item(word: str) -> str:
    return word if word in ("True", "False", "None") else repr(word)


def _fits(text: str, kind: type) -> bool:
    if kind in (int, float):
        return re.fullmatch(r"-?\d+" if kind is int else r"-?[\d.e-]+", text) is not None
    return (text in ("True", "False")) == (kind is bool) and text.isidentifier() and text != "None"


def _can_construct(cls: type) -> bool:
    is_plain = cls.__module__.partition(".")[0] in _PLAIN_MODULES or issubclass(cls, enum.Enum)
    has_no_forward = issubclass(cls, torch.nn.Module) and cls.forward is torch.nn.Module.forward
    return not (is_plain or has_no_forward or inspect.isabstract(cls) or getattr(cls, "_is_protocol", False))
