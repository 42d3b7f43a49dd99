"""The one table from op names to their models."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, TypeVar

Model = TypeVar("Model", bound=Callable[..., Any])


class Family(Enum):
    POINTWISE = auto()
    """Each element of the result depends only on the elements of the arguments at its position."""
    MOVEMENT = auto()
    """Each element of the result is a copy of an element of the first argument."""
    RANDOM = auto()
    """Two calls with the same arguments differ."""
    OTHER = auto()


@dataclass(frozen=True)
class OpModel:
    """What an op does to ranges. It is called as the op was, with a `Call` first and ranges for tensors."""

    apply: Callable[..., Any]
    family: Family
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


def model(*names: str, family: Family = Family.OTHER, **traits: Any) -> Callable[[Model], Model]:
    """Register a model for ATen ops (`sum`), single overloads (`max.dim`) or others (`mylib::op`)."""

    def register(function: Model) -> Model:
        for name in names:
            if name in _MODELS:
                raise ValueError(f"{name} has two models")
            _MODELS[name] = OpModel(function, family, **traits)
        return function

    return register


def pointwise(*names: str, operands: int = 1, **traits: Any) -> Callable[[Model], Model]:
    return model(*names, family=Family.POINTWISE, operands=operands, **traits)


def movement(*names: str) -> Callable[[Model], Model]:
    return model(*names, family=Family.MOVEMENT, complex=True, saturates=True)


def complex_model(*names: str, family: Family = Family.OTHER, **traits: Any) -> Callable[[Model], Model]:
    """Register what stands in for an op's model when a call has complex tensors."""

    def register(function: Model) -> Model:
        _COMPLEX_MODELS.update(dict.fromkeys(names, OpModel(function, family, complex=True, **traits)))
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
