"""Running one op in float64."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxlint.equivalence.shadow_memory import widest
from fxlint.torch_compat.dispatch import Op, argument_names, decomposition_of, describe


class NoWideKernel(Exception):
    """Neither the op nor its decomposition runs in float64."""


def run_wide(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype | None) -> Any:
    """Run an op on tensors that are wide already. `dtype` is what its first tensor really has."""
    name, names = describe(op).name, argument_names(op)
    named = dict(zip(names, args, strict=False)) | dict(kwargs)
    named = {key: widest(value) if isinstance(value, torch.dtype) else value for key, value in named.items()}
    if "half_to_float" in named:
        named["half_to_float"] = False
    if dtype is not None and dtype.is_floating_point and name in _DEFAULTS:
        defaults = _DEFAULTS[name](torch.finfo(dtype))
        named |= {key: value for key, value in defaults.items() if named.get(key) is None}
    wide_args = [named.pop(key) for key in names[: len(args)]]
    with _wide_by_default():
        if name == "_grouped_mm":
            return _grouped_product(*wide_args, **named)
        try:
            return op(*wide_args, **named)
        except (RuntimeError, TypeError) as error:
            if not (decomposition := decomposition_of(op)):
                raise NoWideKernel from error
        try:
            result = decomposition(*wide_args, **named)
        except (RuntimeError, TypeError, AssertionError) as error:
            raise NoWideKernel from error
    if result is NotImplemented:
        raise NoWideKernel
    return result


def _grouped_product(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """The experts of a mixture, for which torch has neither a float64 kernel nor a decomposition."""
    if bias is not None:
        raise NoWideKernel
    if offs is None:
        return left @ right
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for number, group in enumerate(groups):
        if left.dim() == 2:
            result[group] = left[group] @ right[number]
        else:
            result[:, group] = left[number] @ right[:, group]
    return result


def wide_dropout(wide: Tensor, mask: Tensor, p: float) -> Tensor:
    """The fused dropout, with the mask that the real one drew."""
    return wide * mask * (1 / (1 - p) if p < 1 else 0.0)


# The arguments whose default depends on the dtype. It is part of what the function means.
_DEFAULTS: dict[str, Callable[[torch.finfo], dict[str, float]]] = {
    "nan_to_num": lambda info: {"posinf": info.max, "neginf": info.min},
    "_fused_rms_norm": lambda info: {"eps": min(info.eps, torch.finfo(torch.float32).eps)},
}


@contextmanager
def _wide_by_default() -> Iterator[None]:
    """For factories without a dtype, and for the likes of `arange(n) / n`."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(default)
