"""The one table from op names to their models."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from fxlint.ops.traits import Trait

Model = TypeVar("Model", bound=Callable[..., Any])


@dataclass(frozen=True)
class OpModel:
    """What an op does to ranges. It is called as the op was, with a `Call` first and ranges for tensors."""

    apply: Callable[..., Any]
    traits: frozenset[Trait]
    operands: int = 0
    """How many leading arguments are converted to the result's dtype first, numbers included."""
    complex: bool = False
    """Whether the model is right for complex tensors."""
    shape_only: bool = False
    """Whether the values of the first argument play no part, as in `zeros_like`."""
    saturates: bool = False
    """Whether mapping NaN or inf to a finite value is part of the op's purpose, as in `clamp`."""
    factors: tuple[int, ...] = ()
    """For a matrix product or a layer built on one, the arguments that may be its weights."""


_MODELS: dict[str, OpModel] = {}
_COMPLEX_MODELS: dict[str, OpModel] = {}


def model(*row: str | Trait, **options: Any) -> Callable[[Model], Model]:
    """Register a model for ATen ops (`sum`), single overloads (`max.dim`) or others (`mylib::op`).

    The names are followed by the traits that they share. Stack the decorator for ops whose traits differ.
    """
    return _registering(_MODELS, row, options)


def pointwise(*row: str | Trait, operands: int = 1, **options: Any) -> Callable[[Model], Model]:
    return model(*row, Trait.POINTWISE, operands=operands, **options)


def movement(*row: str | Trait) -> Callable[[Model], Model]:
    return model(*row, Trait.MOVEMENT, complex=True, saturates=True)


def complex_model(*row: str | Trait, **options: Any) -> Callable[[Model], Model]:
    """Register what stands in for an op's model when a call has complex tensors."""
    return _registering(_COMPLEX_MODELS, row, options | {"complex": True})


def _registering(
    table: dict[str, OpModel], row: tuple[str | Trait, ...], options: dict[str, Any]
) -> Callable[[Model], Model]:
    traits = frozenset(each for each in row if isinstance(each, Trait))

    def register(function: Model) -> Model:
        for name in (each for each in row if isinstance(each, str)):
            if name in table:
                raise ValueError(f"{name} has two models")
            table[name] = OpModel(function, traits, **options)
        return function

    return register


def find_complex_model(name: str) -> OpModel | None:
    _load_families()
    return _COMPLEX_MODELS.get(name)


def replace_model(name: str, replacement: OpModel) -> None:
    _load_families()
    _MODELS[name] = replacement


def find_model(name: str, overload: str = "default") -> OpModel | None:
    _load_families()
    return _MODELS.get(f"{name}.{overload}") or _MODELS.get(name)


@cache
def _load_families() -> None:
    package = importlib.import_module("fxlint.ops")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def has_model(name: str, overload: str) -> bool:
    return find_model(name, overload) is not None


def traits_of(name: str, overload: str = "default") -> frozenset[Trait]:
    found = find_model(name, overload)
    return found.traits if found else frozenset()
