"""What a parameter's annotation says about it: a jaxtyping shape, or a Python type."""

from __future__ import annotations

import enum
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxlint.config import DTYPES
from fxlint.errors import UsageError
from fxlint.targets.expressions import Quantity, parse_quantity
from fxlint.targets.inference.guess import B, D, T
from fxlint.targets.specs import SizeSpec, Spec, TensorSpec, ValueSpec


def shaped(name: str, hint: Any, float_dtype: str) -> TensorSpec | None:
    """The spec for a jaxtyping annotation such as `Float[Tensor, "batch seq 64"]`."""
    text = getattr(hint, "dim_str", None)
    if not isinstance(text, str):
        return None
    names = getattr(hint, "dtypes", None)
    allowed = [str(each).rstrip("_") for each in names] if isinstance(names, tuple | list) else DTYPES
    dtype = next((each for each in (float_dtype, "float32", "int64", *DTYPES) if each in allowed), None)
    return TensorSpec(name, dtype, tuple(_axes(name, text))) if dtype else None


def plain_values(name: str, hint: Any) -> list[Spec] | None:
    """The values to try for a Python type; none if it has no likely value. None for any other type."""
    if typing.get_origin(hint) is typing.Literal:
        return [ValueSpec(name, value) for value in typing.get_args(hint)[:1]]
    if hint is bool:
        return [ValueSpec(name, False)]
    if hint is int:
        return [ValueSpec(name, 1), *(SizeSpec(name, size) for size in (T, B, D)), ValueSpec(name, 0)]
    if hint is float:
        return [ValueSpec(name, 0.5)]
    if hint in (str, bytes) or (isinstance(hint, type) and issubclass(hint, torch.nn.Module | enum.Enum)):
        return []
    return None


def items_of(hint: Any) -> Sequence[Any] | None:
    """The annotation of each item of a list or tuple. One of any length gets two."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin not in (list, tuple, Sequence):
        return None
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return arguments
    return [arguments[0] if arguments else None] * 2


def _axes(name: str, text: str) -> Iterator[Quantity]:
    for position, word in enumerate(text.split()):
        word = word.rpartition("=")[2].lstrip("#?")
        if word == "..." or word.startswith("*"):
            yield B
            continue
        try:
            yield parse_quantity(word if word != "_" else f"_{len(name)}_{position}")
        except UsageError:  # Such as `{self.width}`, which probing finds.
            yield D
