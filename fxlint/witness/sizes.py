"""The example at other sizes: another batch, or the ends of a size that `--dim` names."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxlint.capture.core.program import Program, at_sizes
from fxlint.config import Options
from fxlint.witness.trial import with_inputs

_MAX_ELEMENTS = 1 << 22


def with_batch_of(program: Program, rows: int) -> Program:
    inputs = {name: each for name, each in program.inputs.items() if each.dim()}
    size = len(next(iter(inputs.values())))
    batched = {
        name: _tiled(each, (rows, *each.shape[1:])) for name, each in inputs.items() if len(each) == size
    }
    return with_inputs(program, batched)


def at_other_sizes(program: Program, options: Options) -> Iterator[tuple[str, Program]]:
    """Each named size at its least and at its greatest, or as great as fits in memory."""
    for name, (low, high) in options.dims.items():
        while high > low and _elements(program, {**program.example_sizes, name: high}) > _MAX_ELEMENTS:
            high //= 2
        for size in dict.fromkeys((low, max(low, high))):
            if size != program.example_sizes.get(name, size):
                yield f"{name} is {size:,}", _resized(program, {**program.example_sizes, name: size})


def _elements(program: Program, sizes: Mapping[str, int]) -> int:
    shapes = (each.shape for each in program.declared.values() if each.shape is not None)
    return sum(math.prod(at_sizes(size, sizes) for size in shape) for shape in shapes)


def _resized(program: Program, sizes: Mapping[str, int]) -> Program:
    inputs = {}
    for name, tensor in program.inputs.items():
        if (declared := program.declared.get(name)) is not None and declared.shape is not None:
            tiled = _tiled(tensor, [at_sizes(size, sizes) for size in declared.shape]).detach()
            if declared.low is not None or declared.high is not None:
                tiled = tiled.clamp(at_sizes(declared.low, sizes), at_sizes(declared.high, sizes)).to(
                    tensor.dtype
                )
            inputs[name] = tiled.requires_grad_(tensor.requires_grad)

    def number(name: str, value: Any) -> Any:
        declared = program.declared.get(name)
        return at_sizes(declared.low, sizes) if declared and type(value) is int else value

    resized = with_inputs(program, inputs)
    return replace(
        resized,
        args=tuple(map(number, program.positional_names, resized.args)),
        kwargs={name: number(name, value) for name, value in resized.kwargs.items()},
        example_sizes=sizes,
    )


def _tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    tiled = tensor.detach()
    for axis, size in enumerate(shape):
        if size != tiled.shape[axis] and tiled.shape[axis]:
            tiled = tiled.index_select(axis, torch.arange(size, device=tiled.device) % tiled.shape[axis])
    return tiled.requires_grad_(tensor.requires_grad)
