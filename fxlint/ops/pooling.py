"""Pooling, unpooling, and moving windows in and out of columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fxlint.domain.ranges import Range, union
from fxlint.domain.sizes import Size
from fxlint.ops.addressing import check_index
from fxlint.ops.call import Call
from fxlint.ops.estimates import keeps_axes, mixes_last, or_zero
from fxlint.ops.table import model
from fxlint.ops.terms import Terms, blend
from fxlint.ops.traits import Trait


def _rank(op: Call) -> int:
    """The number of pooled axes. Pooling over one axis arrives as pooling over two."""
    return 3 if "3d" in op.name else 2


def _each(op: Call, sizes: Size | Sequence[Size]) -> list[Size]:
    """A size for each pooled axis, where one may stand for all."""
    given = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    return given * _rank(op) if len(given) == 1 else given


def _area(op: Call, sizes: Sequence[Size]) -> tuple[int, int]:
    spans = [op.span(size) for size in sizes]
    return math.prod(low for low, _ in spans), math.prod(high for _, high in spans)


def _overlaps(op: Call, kernel: Sequence[Size], stride: Sequence[Size], dilation: Any = 1) -> int:
    """The most windows that one element lies in."""
    windows = 1
    for length, step, gap in zip(
        _each(op, kernel), _each(op, stride or kernel), _each(op, dilation), strict=True
    ):
        extent = (op.span(length)[1] - 1) * op.span(gap)[1] + 1
        windows *= min(op.span(length)[1], -(-extent // max(op.span(step)[0], 1)))
    return windows


def _fewest_taps(op: Call, x: Range, kernel: Sequence[Size], padding: Any, ceil_mode: bool) -> int:
    """The fewest elements of the input in one window."""
    if ceil_mode:
        return 1
    return math.prod(
        max(min(op.span(length)[0] - op.span(pad)[1], op.span(size)[0]), 1)
        for length, pad, size in zip(
            _each(op, kernel), _each(op, padding), x.shape[-_rank(op) :], strict=True
        )
    )


def _average(op: Call, x: Range, taps: int, weight: tuple[float, float] = (1.0, 1.0)) -> Range:
    if not op.dtype.is_float:
        size = math.ceil(max(-x.min, x.max) * max(map(abs, weight)))
        return op.integers(-size if x.min < 0 or min(weight) < 0 else 0, size)
    terms = blend(op, x, taps, weight)
    terms.peak = x.magnitude * taps
    return terms.rounded(op, narrow_sums=op.name == "_adaptive_avg_pool3d")


@model("avg_pool2d", "avg_pool3d", Trait.LINEAR)
def avg_pool(
    op: Call,
    x: Range,
    kernel: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Range:
    most, fewest = _area(op, _each(op, kernel))[1], _fewest_taps(op, x, kernel, padding, ceil_mode)
    weight = (1.0, 1.0)
    if divisor:
        weight = (min(fewest / divisor, most / divisor), max(fewest / divisor, most / divisor))
    elif count_include_pad and any(pad != 0 for pad in _each(op, padding)):
        weight = (fewest / most, 1.0)
    return _average(op, mixes_last(op, x, _rank(op)), most, weight)


@model("avg_pool2d_backward", "avg_pool3d_backward")
def avg_pool_backward(
    op: Call,
    grad: Range,
    x: Range,
    kernel: Sequence[Size],
    stride: Sequence[Size],
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Range:
    windows = _overlaps(op, kernel, stride)
    smallest = divisor or _fewest_taps(op, x, kernel, 0 if count_include_pad else padding, ceil_mode)
    weight = (min(windows / smallest, 0.0), max(windows / smallest, 0.0))
    return blend(op, mixes_last(op, grad, _rank(op)), windows, weight).rounded(op, narrow_sums=True)


@model("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", Trait.LINEAR)
def adaptive_avg_pool(op: Call, x: Range, output_size: Sequence[Size]) -> Range:
    rank = _rank(op)
    taps = _most_shared(op, x.shape[-rank:], op.shape[-rank:])
    return _average(op, mixes_last(op, x, rank), taps)


def _most_shared(op: Call, many: Sequence[Size], few: Sequence[Size]) -> int:
    """In adaptive pooling, the most places on one side that a place on the other is tied to."""
    counts = []
    for first, second in zip(many, few, strict=True):
        length, parts = op.span(first)[1], max(op.span(second)[0], 1)
        counts.append(min(length, -(-length // parts) + 1))
    return math.prod(counts)


@model("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_avg_pool_backward(op: Call, grad: Range, x: Range) -> Range:
    rank = _rank(op)
    windows = _most_shared(op, grad.shape[-rank:], x.shape[-rank:])
    smallest = math.prod(
        max(op.span(length)[0] // max(op.span(parts)[1], 1), 1)
        for length, parts in zip(x.shape[-rank:], grad.shape[-rank:], strict=True)
    )
    return blend(op, mixes_last(op, grad, rank), windows, (0.0, windows / smallest)).rounded(
        op, narrow_sums=True
    )


def _maximum(op: Call, x: Range, can_miss: bool = False) -> list[Range]:
    """The largest of each window, and where it is. A window that `can_miss` may hold only padding."""
    rank = _rank(op)
    values = mixes_last(op, x, rank)
    places = op.results[1]
    assert places is not None
    positions = op.positions(math.prod(x.shape[-rank:]), places.dtype)
    if can_miss and op.proving:
        start = Range.exactly(x.dtype, -math.inf if x.dtype.is_float else x.dtype.min)
        return [union(values, start), Range.anything(places.dtype)]
    return [values, positions]


@model("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    op: Call,
    x: Range,
    kernel: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Range]:
    axes = zip(_each(op, padding), _each(op, dilation), x.shape[-_rank(op) :], strict=True)
    return _maximum(op, x, any(pad != 0 and not op.is_at_most(gap, length) for pad, gap, length in axes))


@model("adaptive_max_pool2d", "adaptive_max_pool3d", "fractional_max_pool2d", "fractional_max_pool3d")
def max_pool_to_size(op: Call, x: Range, *_: Any) -> list[Range]:
    return _maximum(op, x)


def _scattered(op: Call, grad: Range, windows: int) -> Range:
    """A gradient sent back to the element that each window chose."""
    return Terms.of(op, mixes_last(op, grad, _rank(op)), (0, windows)).rounded(op, narrow_sums=True)


@model("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward", "max_pool2d_backward")
def max_pool_backward(
    op: Call,
    grad: Range,
    x: Range,
    kernel: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
) -> Range:
    return _scattered(op, grad, _overlaps(op, kernel, stride, dilation))


@model("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
def adaptive_max_pool_backward(op: Call, grad: Range, x: Range, indices: Range) -> Range:
    rank = _rank(op)
    return _scattered(op, grad, _most_shared(op, grad.shape[-rank:], x.shape[-rank:]))


@model("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def fractional_max_pool_backward(op: Call, grad: Range, x: Range, kernel: Sequence[Size], *_: Any) -> Range:
    # The caller can supply the random numbers, and so put every window in one place.
    windows = grad.shape[-_rank(op) :] if op.proving else _each(op, kernel)
    return _scattered(op, grad, _area(op, windows)[1])


@model("max_unpool2d", "max_unpool3d")
def max_unpool(op: Call, x: Range, indices: Range, *_: Any) -> Range:
    rank = _rank(op)
    check_index(op, indices, math.prod(op.shape[-rank:]), 1, negative_ok=False)
    op.propose(
        0, "unpooling leaves 0 wherever no maximum was", unfillable=range(len(op.shape) - rank, len(op.shape))
    )
    return or_zero(mixes_last(op, x, rank))


@model("im2col", complex=True)
def im2col(op: Call, x: Range, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Range:
    values = keeps_axes(op, x, *range(len(x.shape) - 3)).rearranged(lambda bound: bound[..., 0])
    return or_zero(values) if any(pad != 0 for pad in _each(op, padding)) else values


@model("col2im")
def col2im(
    op: Call, x: Range, size: Sequence[Size], kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Range:
    values = mixes_last(op, x, 2).rearranged(lambda bound: bound[..., None])
    if not op.dtype.is_float:
        return or_zero(values)
    axes = zip(size, *(_each(op, each) for each in (kernel, dilation, padding, stride)), strict=True)
    covers = all(_windows_cover(*axis) for axis in axes)
    if not covers:
        op.propose(
            0, "a place that no window covers is 0", unfillable=range(len(op.shape) - 2, len(op.shape))
        )
    count = (int(covers), _overlaps(op, kernel, stride, dilation))
    return Terms.of(op, values, count).rounded(op, narrow_sums=True)


def _windows_cover(length: Size, kernel: Size, dilation: Size, padding: Size, stride: Size) -> bool:
    """Whether every place along an axis is sure to lie in a window."""
    if not all(isinstance(each, int) for each in (length, kernel, dilation, padding, stride)):
        return bool(dilation == 1 and stride == 1)
    starts = range(-padding, length + padding - dilation * (kernel - 1), stride)
    return set(range(length)) <= {start + tap * dilation for start in starts for tap in range(kernel)}
