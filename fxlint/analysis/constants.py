"""Exact results for ops whose arguments are all constants."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fxlint.analysis.context import Run
from fxlint.analysis.values import Value, substituted
from fxlint.domain.arrays import MAX_POSITIONS
from fxlint.domain.sizes import is_static
from fxlint.ops.tensors import range_of, tensor_of
from fxlint.torch_compat.dispatch import Op, describe


def folded(value: Value, run: Run) -> Run:
    """The run with torch's own result in place of the model's, where that one is not exact already."""
    op = value.node.target
    shapes = [each.shape for each in (*run.given, *value.results) if each is not None]
    if (
        not isinstance(op, Op)
        or describe(op).writes
        or all(result is None or result.is_constant for result in run.results)
        or not all(is_static(shape) and math.prod(shape) <= MAX_POSITIONS for shape in shapes)
        or not all(each.is_constant and hasattr(torch, each.dtype.name) for each in run.given.values())
        or any(flag.raises for flag in run.call.flags)
    ):
        return run
    tensors = {operand: tensor_of(constant) for operand, constant in run.given.items()}
    kwargs = {name: substituted(arg, tensors.__getitem__) for name, arg in value.kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    try:
        outcome = op(*substituted(value.args, tensors.__getitem__), **kwargs)
    except (RuntimeError, IndexError):  # No kernel for the CPU; the model's range stands.
        return run
    outcomes = outcome if isinstance(outcome, list | tuple) else [outcome]
    exact = [range_of(each) if isinstance(each, torch.Tensor) else None for each in outcomes]
    pairs = zip(exact, run.results, strict=True)
    return replace(
        run, results=[a if a and b and (a.dtype, a.shape) == (b.dtype, b.shape) else b for a, b in pairs]
    )
