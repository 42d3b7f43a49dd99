"""The guard's checks. Each gives a check flag: a float32 number on the device, which is 0 if all is well.

They are traced into the graphs, so they never read a value.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxlint.torch_compat.dispatch import leaves_with_paths, map_leaves

_HALF_ROUNDS_TO_INF = 65520.0
_HALF_ROUNDS_TO_ZERO = 2.0**-25


def is_float(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and (value.is_floating_point() or value.is_complex())
        and value.dtype.itemsize > 1
    )


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype is torch.bool
    )


def _size(x: Tensor) -> Tensor:
    x = x.detach()
    return x.real.abs() + x.imag.abs() if x.is_complex() else x.abs()


def _is_finite(size: Tensor) -> Tensor:
    # A fused kernel holds float16 values in float32, where they overflow only once they are stored.
    return size < (_HALF_ROUNDS_TO_INF if size.dtype is torch.float16 else math.inf)


def _is_nan(x: Tensor) -> Tensor:
    return x != x  # On a CPU, Inductor tests `isnan` one element at a time.


def _worst(size: Tensor, is_excused: Tensor) -> Tensor:
    return torch.where(is_excused, 0, size + math.inf).sum(dtype=torch.float32)


def worst_of(values: Any) -> Any:
    """NaN if these tensors and numbers hold one, or else inf if they hold that."""
    leaves = [leaf for _, leaf in leaves_with_paths(values)]
    flags: list[Any] = [_worst(size, _is_finite(size)) for size in map(_size, filter(is_float, leaves))]
    flags += [abs(leaf) for leaf in leaves if type(leaf) is float and not math.isfinite(leaf)]
    return functools.reduce(operator.add, flags) if flags else 0.0


def made(results: Any, before: Any) -> Tensor:
    """The flag for a NaN or inf in an op's results, unless its arguments (`before`) were as bad."""
    after: Tensor = worst_of(results)
    if not isinstance(before, Tensor):
        before = torch.full_like(after, before)
    return torch.where(before.isnan() | (before.isinf() & after.isinf()), 0, after)


def classes_of(operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each element: whether all operands are finite, and whether one is NaN."""
    sizes = [_size(each) for each in operands]
    return (
        functools.reduce(operator.and_, map(_is_finite, sizes)),
        functools.reduce(operator.or_, map(_is_nan, sizes)),
    )


def made_by_element(result: Tensor, before: tuple[Tensor, Tensor]) -> Tensor:
    """As `made`, for an op whose elements are independent: a mask's -inf then hides no other inf."""
    were_finite, had_nan = before
    size = _size(result)
    return _worst(size, _is_finite(size) | had_nan | ~(were_finite | _is_nan(size)))


def zero_in(divisor: Tensor) -> Tensor:
    size = _size(divisor)
    return any_of(size <= (_HALF_ROUNDS_TO_ZERO if size.dtype is torch.float16 else 0))


def made_by_softmax(scores: Tensor, axis: int) -> Tensor:
    """A row is NaN if its greatest score is infinite. The compiler shares that with the softmax itself."""
    size = scores.detach().amax(axis, keepdim=True).abs()
    return torch.where(_is_finite(size) | _is_nan(size), 0, size * math.nan).sum(dtype=torch.float32)


def unless_finite(number: Tensor) -> Tensor:
    return torch.where(number.isfinite(), 0, number.detach())


def any_of(is_bad: Tensor) -> Tensor:
    return is_bad.any().to(torch.float32)


def outside(x: Tensor, low: float | None, high: float | None) -> Tensor:
    """Whether a tensor leaves a declared range, or is not finite."""
    x = x.detach()
    is_inside = x.isfinite()
    if x.dtype is torch.bool:
        x = x.to(torch.uint8)
    # A bound beyond an integer dtype would wrap in the comparison.
    least, greatest = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max) if is_integer(x) else (None, None)
    for bound, holds in ((low, operator.ge), (high, operator.le)):
        if (
            type(bound) is int
            and least is not None
            and greatest is not None
            and not least <= bound <= greatest
        ):
            is_inside = is_inside & holds(0, bound)
        elif bound is not None and not x.is_complex():
            is_inside = is_inside & holds(x, bound)
    return any_of(~is_inside)


def uncastable(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether a tensor holds a number that an integer dtype does not."""
    limits = torch.iinfo(dtype)
    if not is_float(x):
        return outside(x, limits.min, limits.max)
    whole = x.detach().to(torch.promote_types(x.dtype, torch.float32)).trunc()
    return any_of(~((whole >= float(limits.min)) & (whole < float(limits.max + 1))))


def wrapped(result: Tensor, unwrapped: Tensor) -> Tensor:
    """Wrapping moves a result by a multiple of its dtype's span, which dwarfs any rounding in float64."""
    half_span = 2.0 ** (8 * result.dtype.itemsize - 1)
    return any_of(~((unwrapped - result.to(torch.float64)).abs() <= half_span))


def without_zeros(divisor: Tensor) -> tuple[Tensor, Tensor]:
    """A divisor by which integers can be divided, and its flag."""
    return torch.where(divisor == 0, 1, divisor), any_of(divisor == 0)


def within(index: Tensor, length: Any, from_end: bool, ignored: int | None) -> tuple[Tensor, Tensor]:
    """An index that cannot trip a device-side assert, and its flag."""
    wide = index.to(torch.int64)
    is_valid = (wide >= (-length if from_end else 0)) & (wide < length)
    if ignored is not None:
        is_valid = is_valid | (wide == ignored)
    return torch.where(is_valid, index, 0), any_of(~is_valid)


def gathered(flags: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([flag.reshape(-1).to(device) for flag in flags])


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slot: Tensor) -> Tensor:
        ctx.device = slot.device
        return x.clone()  # A view could not be written to afterwards. The compiler drops the copy.

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], worst_of(gradients).to(ctx.device)


class _ArgumentTap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slot: Tensor) -> Tensor:
        ctx.device = slot.device
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (gradient,) = gradients
        # A sum is the fastest pass. One that overflows float32 is a fault as well.
        is_summed = gradient.dtype in (torch.float32, torch.bfloat16)
        flag = gradient.sum(dtype=torch.float32) if is_summed else worst_of(gradient)
        return gradient, flag.to(ctx.device)


def tapped_argument(x: Tensor, slot: Tensor) -> Any:
    """As `tapped`, without a copy, for a tensor that nothing writes to. Any finite flag means all is well."""
    return _ArgumentTap.apply(x, slot)  # type: ignore[no-untyped-call,unused-ignore]


def tapped(values: Any, slot: Tensor) -> Any:
    """Pass values through. The flag for their gradients comes out as the gradient of `slot`."""

    def tap(value: Any) -> Any:
        carries = is_float(value) and value.requires_grad and torch.is_grad_enabled()
        return _Tap.apply(value, slot) if carries else value  # type: ignore[no-untyped-call,unused-ignore]

    return map_leaves(tap, values)
