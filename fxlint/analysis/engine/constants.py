"""Exact results for ops whose arguments are all constants."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fxlint.analysis.context import Run
from fxlint.analysis.ir import Value, substituted
from fxlint.domain.arrays import MAX_POSITIONS
from fxlint.domain.ranges import Range, is_within
from fxlint.domain.sizes import is_static
from fxlint.ops.tensors import range_of, tensor_of
from fxlint.ops.tf32 import may_differ_from_float32
from fxlint.torch_compat.dispatch import Op, describe


def folded(value: Value, run: Run) -> Run:
    """The run with torch's own result in place of the model's, where that one is not exact already."""
    op = value.node.target
    shapes = [each.shape for each in (*run.given, *value.results) if each is not None]
    if (
        not isinstance(op, Op)
        or value.is_respelled
        or describe(op).writes
        or all(result is None or result.is_constant for result in run.results)
        or not all(is_static(shape) and math.prod(shape) <= MAX_POSITIONS for shape in shapes)
        or not all(each.is_constant and hasattr(torch, each.dtype.name) for each in run.given.values())
        or any(flag.raises for flag in run.call.flags)
        or may_differ_from_float32(run.call, _factors(value, run))
    ):
        return run
    tensors = {operand: tensor_of(constant) for operand, constant in run.given.items()}
    # A range knows neither the sign of a zero nor that of a NaN, so the result must not depend on them.
    flipped = {
        operand: tensor.where(tensor.abs() > 0, -tensor)
        for operand, tensor in tensors.items()
        if tensor.is_floating_point() and not (tensor.abs() > 0).all()
    }
    try:
        exact = _results(op, value, tensors)
        others = _results(op, value, tensors | flipped) if flipped else []
    except (RuntimeError, IndexError):  # No kernel for the CPU; the model's range stands.
        return run
    if not all(is_within(a, b) for a, b in zip(others, exact, strict=False) if a and b):
        return run
    pairs = zip(exact, run.results, strict=True)
    return replace(
        run, results=[a if a and b and (a.dtype, a.shape) == (b.dtype, b.shape) else b for a, b in pairs]
    )


def _factors(value: Value, run: Run) -> list[Range]:
    arguments = map(value.argument, value.model.factors if value.model else ())
    return [run.given[each] for each in arguments if isinstance(each, Value)]


def _results(op: Op, value: Value, tensors: dict[Value, torch.Tensor]) -> list[Range | None]:
    kwargs = {name: substituted(arg, tensors.__getitem__) for name, arg in value.kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    outcome = op(*substituted(value.args, tensors.__getitem__), **kwargs)
    outcomes = outcome if isinstance(outcome, list | tuple) else [outcome]
    return [range_of(each) if isinstance(each, torch.Tensor) else None for each in outcomes]
