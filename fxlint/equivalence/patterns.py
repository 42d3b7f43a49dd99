"""Describing a difference between two tensors, such as a constant factor or a transpose."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fxlint.spelling import counted

_FIT = 0.01
"""A pattern must leave no more than this share of the difference unexplained."""
_ENOUGH_VALUES = 3


def value_at(first: Tensor, second: Tensor, weight: Tensor, names: tuple[str, str]) -> str:
    """The two values where `weight` is largest."""
    flat = int(weight.flatten().double().argmax())
    index: list[int] = []
    rest = flat
    for size in reversed(weight.shape):
        rest, position = divmod(rest, size)
        index.insert(0, position)
    values = [each.flatten()[flat].item() for each in (first, second)]
    digits = next((n for n in range(4, 17) if f"{values[0]:.{n - 1}g}" != f"{values[1]:.{n - 1}g}"), 17)
    texts = [
        f"{each:.{digits}g}".replace("nan", "NaN") if isinstance(each, float | complex) else each
        for each in values
    ]
    place = f"at {index}, " if index else ""
    return f"{place}`{names[0]}` gives {texts[0]} and `{names[1]}` gives {texts[1]}"


def extent(differs: Tensor) -> Iterator[str]:
    """Which part of a tensor differs, if not all of it."""
    count, total = int(differs.sum()), differs.numel()
    if count == total:
        return
    parts = []
    for axis, size in enumerate(differs.shape):
        hit = differs.movedim(axis, 0).reshape(size, -1).any(1)
        positions = hit.nonzero().flatten().tolist()
        # With few differences, most positions are missed by chance.
        if len(positions) == size or (count < 2 * len(positions) and count > 1 and differs.dim() > 1):
            continue
        if len(positions) == positions[-1] - positions[0] + 1:
            span = f"{positions[0]}" if len(positions) == 1 else f"{positions[0]}..{positions[-1]}"
            parts.append(f"{span} of axis {axis}")
        elif len(positions) <= 4:
            parts.append(f"{', '.join(map(str, positions))} of axis {axis}")
    if parts or count < 0.9 * total:
        where = f", all at position {' and '.join(parts)}" if parts else ""
        yield f"{count:,} of {counted(total, 'element')} {'differs' if count == 1 else 'differ'}{where}"


def relation(first: Tensor, second: Tensor, names: tuple[str, str]) -> Iterator[str]:
    """A simple way to get the second from the first, if there is one."""
    if first.is_complex() or not first.numel():
        return
    finite = first.isfinite() & second.isfinite()
    first, second = (torch.where(finite, each, 0).double() for each in (first, second))
    allowed = _FIT * float((second - first).norm())
    one, other = (f"`{name}`" for name in names)
    for name, values in ((one, first), (other, second)):
        if not bool(values.any()):
            yield f"{name} gives 0 throughout"
            return
    factor = float((first * second).sum() / first.square().sum())
    if first.numel() < _ENOUGH_VALUES:
        if known := _known(factor, 1e-7):
            yield f"{other} is {one} times {factor:.7g}{known}"
    elif float((second - factor * first).norm()) <= allowed:
        yield f"{other} is {one} times {factor:.7g}{_known(factor, 1e-3)}"
    elif float((second - first - (offset := (second - first)[finite].mean()) * finite).norm()) <= allowed:
        yield f"{other} is {one} {'plus' if offset > 0 else 'minus'} {abs(float(offset)):.4g}"
    elif first.dim() > 1 and first.shape == first.mT.shape and float((second - first.mT).norm()) <= allowed:
        yield f"{other} is {one} transposed"
    elif float((second.flatten().sort().values - first.flatten().sort().values).norm()) <= allowed * 1e-4:
        yield "they hold the same values in another order"
    elif first.dim() > 1 and first.shape[-1] >= _ENOUGH_VALUES:
        factors = ((first * second).sum(-1, keepdim=True) / first.square().sum(-1, keepdim=True)).nan_to_num(
            1
        )
        if float((second - factors * first).norm()) <= allowed:
            span = f"{float(factors.min()):.7g} to {float(factors.max()):.7g}"
            yield f"each row of {other} is that of {one} times a factor of its own, from {span}"


def _known(factor: float, slack: float) -> str:
    """Bessel's correction, or a sum for a mean."""
    if factor <= 0 or factor == 1:
        return ""
    for power, form in ((1, "{}"), (2, "sqrt({})")):
        ratio = factor**power
        large = max(ratio, 1 / ratio)
        count = 1 / (large - 1) if large > 1 else math.inf
        if 1.5 < count < 1e6 and abs(count - round(count)) <= slack * min(count, 50):
            pair = (round(count) + 1, round(count))
            fraction = "{}/{}".format(*(pair if ratio > 1 else reversed(pair)))
            return f", which is {form.format(fraction)}, as between a biased and an unbiased variance"
        if large > 1.5 and abs(large - round(large)) <= slack * min(large, 50):
            plain = power == 1 and ratio > 1
            return " exactly" if plain else f", which is {'1/' * (ratio < 1)}{form.format(round(large))}"
    return ""
