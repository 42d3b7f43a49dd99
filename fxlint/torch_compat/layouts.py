"""The shapes, strides and dtypes of an op's results, from torch's meta kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fxlint.torch_compat.dispatch import Op, describe

_MOST_REMEMBERED = 20_000


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def extent(self) -> int:
        """How many elements of memory it spans."""
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.numel and 1 + sum(steps)


@dataclass(frozen=True)
class Layouts:
    each: tuple[Layout | None, ...]
    container: type | None
    """How the op returns several results."""

    def packed(self, results: Sequence[Any]) -> Any:
        return self.container(results) if self.container else results[0] if results else None


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Layout:
    return Layout(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


_remembered: dict[Any, Layouts] = {}


def result_layouts(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Layouts:
    """Raises what the op would for wrong shapes, or `NotImplementedError` if it has no meta kernel."""
    # A meta kernel takes up to milliseconds, and every layer of a model asks the same questions.
    question = (op, _outline(args), tuple(kwargs), _outline(list(kwargs.values())), torch.get_default_dtype())
    if (known := _remembered.get(question)) is None:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        known = _remembered[question] = _ask(op, args, kwargs)
    return known


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _ask(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Layouts:
    kwargs = {name: _on_meta(value) for name, value in kwargs.items() if name != "pin_memory"}
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    if describe(op).in_place and describe(op).is_random:  # Their meta kernels are slow, and check no shape.
        return Layouts((_layout_of(args[0]),), None)
    if describe(op).name == "_grouped_mm" and args[0].dtype is args[1].dtype is not torch.bfloat16:
        return Layouts((_grouped_product(*args),), None)
    try:
        with torch._C.DisableTorchFunction():
            result = op(*_on_meta(args), **kwargs)
    except RuntimeError as error:
        if any(words in str(error) for words in ("meta tensor", "Meta", "fake impl", "data-dependent")):
            raise NotImplementedError(str(error)) from error
        raise
    results = result if isinstance(result, list | tuple) else [] if result is None else [result]
    if not all(each is None or isinstance(each, torch.Tensor) for each in results):
        raise NotImplementedError(f"{op} does not return tensors")
    container = list if isinstance(result, list) else tuple if isinstance(result, tuple) else None
    return Layouts(tuple(None if each is None else _layout_of(each) for each in results), container)


def _grouped_product(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None = None, *_: Any) -> Layout:
    """The meta kernel takes bfloat16 alone, where the CPU's takes any float."""
    if a.dim() == b.dim() == 2:
        assert ends is not None
        return contiguous((len(ends), a.shape[0], b.shape[1]), a.dtype)
    groups = a.shape[:1] if a.dim() == b.dim() else ()
    return contiguous((*groups, a.shape[-2], b.shape[-1]), a.dtype)


def _layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.layout is not torch.strided:
        raise NotImplementedError("a result is not dense")
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [_on_meta(each) for each in value]
    return None if isinstance(value, torch.Generator) else value
