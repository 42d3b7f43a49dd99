"""Convolutions, plain and transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fxlint.domain.arrays import MAX_POSITIONS, Array, anywhere, with_rank
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Shape, Span, is_static
from fxlint.ops.call import Call
from fxlint.ops.estimates import keeps_axes, or_zero, output, per_channel
from fxlint.ops.table import model
from fxlint.ops.terms import Terms
from fxlint.ops.tf32 import as_factor
from fxlint.ops.traits import Trait

_MAX_PRODUCTS = 1 << 20
"""The most products of bounds that are worth working out one by one."""


@dataclass(frozen=True)
class Geometry:
    kernel: Shape
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    groups: int

    @staticmethod
    def of(
        weight: Range,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        groups: int,
    ) -> Geometry:
        kernel = weight.shape[2:]
        steps = (list(each) * len(kernel) if len(each) == 1 else each for each in (stride, padding, dilation))
        stride, padding, dilation = steps
        return Geometry(kernel, stride, padding, dilation, transposed, groups)

    @property
    def is_static(self) -> bool:
        return is_static((*self.kernel, *self.stride, *self.padding, *self.dilation, self.groups))

    @property
    def has_gaps(self) -> bool:
        """Whether some of the kernel can meet no input at all."""
        return self.transposed or any(each != 0 for each in self.padding)

    def most_taps(self, op: Call) -> int:
        """The most weights of one pair of channels that go into one result."""
        lengths = [op.span(length)[1] for length in self.kernel]
        if not (self.transposed and self.is_static):
            return math.prod(lengths)
        periods = [
            stride // math.gcd(stride, gap) for stride, gap in zip(self.stride, self.dilation, strict=True)
        ]
        return math.prod(-(-length // period) for length, period in zip(lengths, periods, strict=True))

    def taps(self, axis: int, length: int, results: int) -> Any:
        """For each result and each weight along an axis, the position of the input that it meets, or -1."""
        at, offset = np.arange(results)[:, None], np.arange(self.kernel[axis]) * self.dilation[axis]
        if self.transposed:
            source, remainder = np.divmod(at + self.padding[axis] - offset, self.stride[axis])
            source = np.where(remainder == 0, source, -1)
        else:
            source = at * self.stride[axis] - self.padding[axis] + offset
        return np.where((source >= 0) & (source < length), source, -1)


def _convolve(op: Call, x: Range, weight: Range, geometry: Geometry, shape: Shape, operands: Span) -> Terms:
    """The sums that make a result of this shape."""
    x, weight = as_factor(op, x), as_factor(op, weight)
    channels = op.span(x.shape[1])
    fewest_groups, most_groups = op.span(geometry.groups) if geometry.is_static else (1, max(channels[1], 1))
    most = channels[1] // fewest_groups * geometry.most_taps(op)
    fewest = channels[0] // most_groups * math.prod(op.span(length)[0] for length in geometry.kernel)
    # Blocked kernels multiply padding and unused index maps too, which spreads NaN beyond its windows.
    spreads = op.proving and not (x.is_finite and weight.is_finite)
    borders_matter = geometry.has_gaps and not (anywhere(x.has_zero) or anywhere(weight.has_zero))
    if (x.layout or weight.layout or borders_matter) and geometry.is_static and not spreads and most:
        terms = _by_position(op, x, weight, geometry, shape, most, operands)
        if terms is not None:
            return terms
    x = x.merged(range(1, len(x.shape)))
    if geometry.has_gaps:
        x, fewest = (or_zero(x) if spreads else x), 0
    return Terms.of_products(op, x, weight.merged(), (fewest, most), operands)


def _by_position(
    op: Call, x: Range, weight: Range, geometry: Geometry, shape: Shape, most: int, operands: Span
) -> Terms | None:
    """The sums for each window on its own, or as near to that as is affordable."""
    if not is_static((x.shape[1], shape[1])):
        return None
    spatial = range(2, len(x.shape))
    if not is_static((*x.shape[2:], *shape[2:])) and geometry.has_gaps:
        x = or_zero(x)
    # A learned kernel does not repay telling the borders from the middle.
    attempts = [(x, True)] if x.layout or weight.is_constant else []
    for source, keep_places in [*attempts, (x.merged(spatial), False), (x.merged(), False)]:
        layout = (1,) * (len(x.shape) - len(source.layout)) + source.layout
        taps = [
            _taps(geometry, axis - 2, x.shape[axis], shape[axis], layout[axis], keep_places)
            for axis in spatial
        ]
        places = layout[0] * math.prod(len(each) for each in taps)
        outputs = shape[1] if weight.layout or (layout[1] > 1 and geometry.groups > 1) else 1
        inputs = x.shape[1] // geometry.groups if layout[1] > 1 else 1
        products = places * outputs * inputs * math.prod(geometry.kernel)
        if places * outputs <= MAX_POSITIONS and products <= _MAX_PRODUCTS:
            contraction = _Contraction(geometry, taps, x.shape[1], shape[1])
            terms = Terms.contracted(op, source, weight, contraction, most, operands)
            return terms if keep_places else terms.merged(tuple(range(-len(taps), 0)))
    return None


def _taps(geometry: Geometry, axis: int, length: Any, results: Any, varying: int, keep_places: bool) -> Any:
    """The taps of one axis into the bounds of the input, without the windows that are all alike."""
    if not is_static((length, results)):
        return np.zeros((1, geometry.kernel[axis]), dtype=np.int64)
    taps = geometry.taps(axis, length, results)
    if varying > 1:
        return taps
    taps = np.minimum(taps, 0)
    if (taps == taps[0]).all():
        return taps[:1]
    if keep_places:
        return taps
    return np.array(list({row.tobytes(): row for row in taps}.values()))


@dataclass(frozen=True)
class _Contraction:
    """The convolution of two arrays of bounds, which have length 1 wherever they do not vary."""

    geometry: Geometry
    taps: Sequence[Any]
    inputs: int
    outputs: int

    def __call__(self, x: Array, weight: Array) -> Array:
        patches, kernels = self._patches(x), self._kernels(weight)
        if patches.shape[3] == kernels.shape[2]:
            kernels = kernels * (self.inputs // self.geometry.groups // kernels.shape[2])
        else:
            patches, kernels = patches.sum(3, keepdims=True), kernels.sum(2, keepdims=True)
        patches, kernels = patches.reshape(*patches.shape[:3], -1), kernels.reshape(*kernels.shape[:2], -1)
        sums = kernels @ patches.swapaxes(-1, -2)
        if sums.shape[1:3] != (1, 1):
            groups = self.geometry.groups
            sums = np.broadcast_to(sums, (len(sums), groups, self.outputs // groups, sums.shape[3]))
        return sums.reshape(len(sums), -1, *(len(each) for each in self.taps))

    def _patches(self, x: Array) -> Any:
        """By sample, group, window, input channel and tap."""
        rank = len(self.taps)
        x = with_rank(x, rank + 2)
        for axis in reversed(range(2, rank + 2)):
            taps = self.taps[axis - 2]
            present = (taps >= 0).reshape(taps.shape + (1,) * (x.ndim - axis - 1))
            x = np.where(present, x.take(taps, axis, mode="clip"), 0.0)
        x = x.transpose(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2))
        groups = self.geometry.groups if x.shape[1] > 1 else 1
        return x.reshape(len(x), groups, x.shape[1] // groups, -1, math.prod(self.geometry.kernel)).swapaxes(
            2, 3
        )

    def _kernels(self, weight: Array) -> Any:
        """By group, output channel, input channel and tap."""
        weight = with_rank(weight, len(self.taps) + 2)
        weight = np.broadcast_to(weight, (*weight.shape[:2], *self.geometry.kernel))
        groups = self.geometry.groups if len(weight) > 1 else 1
        weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        return weight.swapaxes(1, 2) if self.geometry.transposed else weight


def _rounded(op: Call, terms: Terms, narrow_sums: bool) -> Range:
    if op.dtype.is_float:
        return terms.rounded(op, narrow_sums=narrow_sums)
    exact = terms.rounded(op.step(FLOAT64, quiet=True))
    return op.integers(math.floor(exact.min), math.ceil(exact.max))


@model("convolution", "_convolution", "convolution_overrideable", Trait.LINEAR, factors=(0, 1))
def convolution(
    op: Call,
    x: Range,
    weight: Range,
    bias: Range | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: Any,
) -> Range:
    geometry = Geometry.of(weight, stride, padding, dilation, transposed, groups)
    is_depthwise = x.shape[1] == groups == op.shape[1]
    keeps_axes(op, x, 0, *[1] * is_depthwise)
    op.map_axes(weight, ((1,) if axis == int(transposed) else None for axis in range(len(weight.shape))))
    terms = _convolve(op, x, weight, geometry, op.shape, (0, 1))
    if bias is not None:
        op.map_axes(bias, [(1,)])
        terms = terms.plus(op, per_channel(bias, len(geometry.kernel)), operand=2)
    return _rounded(op, terms, narrow_sums=transposed)


@model("convolution_backward", factors=(0, 2))
def convolution_backward(
    op: Call,
    grad: Range,
    x: Range,
    weight: Range,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> list[Range | None]:
    geometry = Geometry.of(weight, stride, padding, dilation, transposed, groups)
    places = [0, *range(2, len(x.shape))]
    gradients: list[Range | None] = [None, None, None]
    if op.results[0]:
        keeps_axes(op, grad, 0)
        terms = _convolve(op, grad, weight, replace(geometry, transposed=not transposed), x.shape, (0, 2))
        gradients[0] = terms.rounded(op, narrow_sums=True)
    if op.results[1]:
        most = op.count(x if transposed else grad, places)[1]
        pulls, sources = (or_zero(as_factor(op, each.merged())) for each in (grad, x))
        terms = Terms.of_products(op, pulls, sources, (0, most))
        gradients[1] = terms.rounded(output(op, 1), narrow_sums=True)
    if op.results[2]:
        gradients[2] = Terms.of(op, grad.merged(), op.count(grad, places)).rounded(
            output(op, 2), narrow_sums=True
        )
    # Some kernels return more than they were asked for, without filling it in.
    return [
        gradient if wanted or not result else Range.anything(result.dtype)
        for gradient, wanted, result in zip(gradients, output_mask, op.results, strict=True)
    ]


@model("conv_tbc", factors=(0, 1))
def time_first_convolution(op: Call, x: Range, weight: Range, bias: Range, pad: int = 0) -> Range:
    source = or_zero(as_factor(op, keeps_axes(op, x, 1)))
    terms = Terms.of_products(op, source, as_factor(op, weight.merged()), op.count(weight, [0, 1]))
    return terms.plus(op, bias, operand=2).rounded(op, narrow_sums=True)
