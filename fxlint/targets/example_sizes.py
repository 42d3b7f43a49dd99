"""The value that each named size takes in the example."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import sympy
import torch

from fxlint.spelling import excerpt
from fxlint.targets.request import InputRequest
from fxlint.targets.specs import TensorSpec

# Sizes 0 and 1 broadcast and squeeze differently, and 2 to 4 are common channel counts.
_FIRST_PRIME = 5
_ROUND_SIZE = 64


def choose_sizes(request: InputRequest, given: Mapping[str, Any]) -> dict[str, int]:
    """Pick sizes that can be told apart. `given` holds the existing example arguments, by name."""
    tensors = [spec for spec in request.specs if isinstance(spec, TensorSpec)]
    described = {spec.name for spec in request.specs}
    kept = [value for name, value in given.items() if name not in described]
    sizes = dict(request.dim_examples)

    for name, value in _sizes_of_given(tensors, given):
        low, high = request.dims.get(name, (value, value))
        is_distinct = value > 1 and value not in sizes.values()
        # Arguments that stay as they are probably have to agree with the old size, however awkward.
        if low <= value <= high and (is_distinct or kept):
            sizes.setdefault(name, value)

    taken = {axis for spec in tensors for axis in spec.shape if isinstance(axis, int)}
    examples = (value for value in kept if isinstance(value, torch.Tensor) and not value.is_nested)
    taken.update(axis for example in examples for axis in example.shape)
    # The lowest ceiling chooses first, as it has the least room.
    for name in sorted(request.size_names, key=lambda name: request.dims.get(name, (0, float("inf")))[1]):
        if name not in sizes:
            sizes[name] = _fresh_size(request.dims.get(name), taken | set(sizes.values()))
    return {name: sizes[name] for name in request.size_names}


def size_advice(sizes: Mapping[str, int], request: InputRequest) -> str:
    name = list(sizes)[-1]
    span = str(_ROUND_SIZE)
    if name in request.dims:
        low, high = request.dims[name]
        span = f"{low}..{high}@{min(max(low, _ROUND_SIZE), high)}"
    used = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return (
        f"help: the example used {excerpt(used)}; choose another size as in {request.dialect.dim(name, span)}"
    )


def _sizes_of_given(tensors: list[TensorSpec], given: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for spec in tensors:
        example = given.get(spec.name)
        if isinstance(example, torch.Tensor) and example.dim() == len(spec.shape):
            for axis, size in zip(spec.shape, example.shape, strict=True):
                if isinstance(axis, sympy.Symbol):
                    yield str(axis), size


def _fresh_size(span: tuple[int, int] | None, taken: Collection[int]) -> int:
    low, high = span or (0, None)
    prime = int(sympy.nextprime(max(low, _FIRST_PRIME) - 1))
    while prime in taken:
        prime = int(sympy.nextprime(prime))
    if high is None or prime <= high:
        return prime
    return next((size for size in range(high, max(low, 2) - 1, -1) if size not in taken), high)
