"""What an op does to the samples of its operands. This is a guess, on which no proof rests."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxlint.sandbox.weightless.tensors import (
    SAMPLE_SIZE,
    Mark,
    any_sample,
    mark_of,
    repeated,
    sample_of,
    share_of,
    whole_of,
)
from fxlint.torch_compat.dispatch import Op, OpInfo, describe
from fxlint.torch_compat.layouts import Layout

_ELEMENTWISE = {
    "_to_copy", "clone", "copy", "fill", "zero", "masked_fill", "where", "floor_divide", "rsub", "hardtanh",
    "uniform", "normal", "bernoulli", "random", "exponential", "geometric", "cauchy", "log_normal", "poisson",
    "rand_like", "randn_like", "randint_like", "zeros_like", "ones_like", "full_like", "lift_fresh_copy",
}  # fmt: skip
_MOVEMENTS = {
    "index", "index_select", "gather", "embedding", "repeat", "flip", "roll", "sort", "topk", "masked_select",
    "max_pool2d_with_indices", "max_pool3d_with_indices", "take",
}  # fmt: skip
_OVER_ALL: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "any": torch.any, "all": torch.all, "_is_any_true": torch.any, "_is_all_true": torch.all,
    "max": torch.max, "amax": torch.max, "min": torch.min, "amin": torch.min, "mean": torch.mean,
    "std": torch.std, "var": torch.var, "median": torch.median,
}  # fmt: skip
_NEVER_NEGATIVE = {"_cdist_forward", "_euclidean_dist", "_pdist_forward", "norm"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution"}


def marks_for(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], layouts: Sequence[Layout | None]
) -> list[Mark | None]:
    """A mark for each result of an op."""
    info, first = describe(op), layouts[0]
    try:
        sample = None if first is None else _first_sample(op, info, args, kwargs, first)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if "without overflow" in str(error):  # A number that the dtype cannot hold fails at any size.
            raise
        sample = None
    is_signed = info.name not in _NEVER_NEGATIVE
    marks = [
        None if layout is None else Mark(any_sample(layout.dtype, signed=is_signed and not position))
        for position, layout in enumerate(layouts)
    ]
    if first is not None and sample is not None:
        is_softmax = info.name in ("_softmax", "_safe_softmax") and first.shape
        axis = (first.shape, args[1] % len(first.shape)) if is_softmax else None
        if info.name in ("clone", "_to_copy") and (copied := mark_of(args[0])):
            axis = copied.softmax_of
        marks[0] = Mark(repeated(sample.to(first.dtype).reshape(-1), SAMPLE_SIZE), softmax_of=axis)
    return marks


def after_write(tensor: torch.Tensor, written: Mark) -> Mark:
    """The mark on a tensor's memory, once values like these are written to the part that it covers."""
    share = share_of(tensor)
    if share == 1:
        return written
    assert written.sample is not None
    old = mark_of(tensor) or Mark()
    count = math.ceil(share * SAMPLE_SIZE)
    positions = (torch.arange(count) + old.cursor) % SAMPLE_SIZE
    sample = sample_of(whole_of(tensor)).clone()
    sample[positions] = written.sample[positions]
    return replace(old, sample=sample, cursor=old.cursor + count, softmax_of=None)


def selected_by(mask: torch.Tensor) -> int:
    """How many elements of a weightless tensor count as true."""
    return round(int(sample_of(mask).count_nonzero()) * mask.numel() / SAMPLE_SIZE)


def _first_sample(
    op: Op, info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any], result: Layout
) -> torch.Tensor | None:
    name = info.name.removeprefix("new_")
    kwargs = {key: value for key, value in kwargs.items() if key not in (*info.out_names, "memory_format")}
    if name in _PRODUCTS:
        return None
    if info.is_pointwise or name in _ELEMENTWISE or describe(info.functional).is_pointwise:
        return _on_samples(op if info.in_place else info.functional, args, kwargs)
    if name in ("zeros", "ones", "full", "rand", "randn", "randint"):
        sized = [[SAMPLE_SIZE] if isinstance(arg, list | tuple) else arg for arg in args]
        return _on_samples(info.functional, sized, kwargs)
    if name in ("arange", "linspace", "randperm"):
        return _sequence(name, args, result)
    if name == "eye":
        return torch.arange(SAMPLE_SIZE) == 0
    if name in ("cat", "stack"):
        return _mixed([sample_of(each).to(result.dtype) for each in args[0] if each.numel()])
    if not isinstance(args[0], torch.Tensor) or name.startswith("empty") or "backward" in name:
        return None
    x = sample_of(args[0])
    if name in _MOVEMENTS:
        return x
    if name in ("tril", "triu", "constant_pad_nd"):
        return _mixed([x, torch.full_like(x, args[2] if len(args) > 2 else 0)])
    if name in ("scatter", "index_put", "index_copy", "index_fill"):
        source = args[2 if name == "index_put" else 3]
        return _mixed([x, sample_of(torch.as_tensor(source)).to(x.dtype)])
    if name in ("_softmax", "_safe_softmax", "_log_softmax"):
        chances: torch.Tensor = x.double().softmax(0) * SAMPLE_SIZE / args[0].shape[args[1]]
        return chances.clamp(max=1).log() if name == "_log_softmax" else chances.clamp(max=1)
    return _reduced(name, args, x, result)


def _on_samples(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    operands = [sample_of(arg) if isinstance(arg, torch.Tensor) and arg.dim() else arg for arg in args]
    operands = [
        sample_of(arg)[0] if isinstance(arg, torch.Tensor) and not arg.dim() and mark_of(arg) else arg
        for arg in operands
    ]
    if describe(op).in_place:
        operands[0] = sample_of(args[0]).clone()
    result = op(*operands, **kwargs)
    first: torch.Tensor = result[0] if isinstance(result, tuple) else result
    return first


def _sequence(name: str, args: Sequence[Any], result: Layout) -> torch.Tensor:
    start, last = (args[0], args[1]) if name == "linspace" else (0, result.numel - 1)
    if name == "arange" and len(args) > 1:
        start, last = args[0], args[0] + last * (args[2] if len(args) > 2 else 1)
    return torch.linspace(start, last, SAMPLE_SIZE, dtype=torch.float64)


def _mixed(samples: Sequence[torch.Tensor]) -> torch.Tensor:
    positions = torch.arange(SAMPLE_SIZE)
    return torch.stack(list(samples))[positions % len(samples), positions]


def _reduced(name: str, args: Sequence[Any], x: torch.Tensor, result: Layout) -> torch.Tensor | None:
    terms = args[0].numel() / max(result.numel, 1)
    if name in _OVER_ALL:
        return _OVER_ALL[name](x)
    if name in ("sum", "nansum", "count_nonzero"):
        total = (x != 0 if name == "count_nonzero" else x).double().nanmean() * terms
        is_lost = name == "sum" and x.isnan().any()
        return x.sum() if is_lost else total if result.dtype.is_floating_point else total.round()
    if name == "linalg_vector_norm":
        return torch.sqrt(x.abs().double().square().mean() * terms)
    return None
