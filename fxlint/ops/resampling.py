"""Interpolation: resizing, and sampling at given places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain.arrays import YES, greatest, with_rank
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Size
from fxlint.ops.call import Call
from fxlint.ops.estimates import keeps_axes, output, product, size_of, within
from fxlint.ops.table import model
from fxlint.ops.terms import Terms, between, blend

_RESIZES = {
    "upsample_linear1d": 1.0,
    "upsample_bilinear2d": 1.0,
    "upsample_trilinear3d": 1.0,
    "_upsample_bilinear2d_aa": 1.0,
    "upsample_bicubic2d": 1.375,
    "_upsample_bicubic2d_aa": 1.375,
    "_upsample_lanczos2d_aa": 2.0,
}
"""For each, the most that the magnitudes of the weights along one axis add up to."""

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS = 0


def _overshoot(spread: float, rank: int) -> float:
    return (spread**rank - 1) / 2


def _reach(
    op: Call, many: Sequence[Size], few: Sequence[Size], scales: Sequence[float | None]
) -> list[float]:
    """Along each axis, the most places on one side for one place on the other; at least 1."""
    # With aligned corners, the ratio is that of the gaps between the places.
    return [
        max(op.span(first)[1] / max(op.span(second)[0] - 1, 1), scale or 1, 1)
        for first, second, scale in zip(many, few, [*scales, None, None, None], strict=False)
    ]


def _width(name: str) -> int:
    return 6 if "lanczos" in name else 4 if "cubic" in name else 2


@model(*_RESIZES)
def resize(op: Call, x: Range, size: Any, align_corners: bool, *scales: Any) -> Range:
    values, rank = keeps_axes(op, x, 0, 1), len(x.shape) - 2
    if not op.dtype.is_float:
        return Range.finite(op.dtype)
    taps = _width(op.name) ** rank
    if op.name.endswith("_aa"):
        taps = op.count(x, [2, 3])[1]
    terms = blend(op, values, 8 * taps, overshoot=_overshoot(_RESIZES[op.name], rank))
    return terms.rounded(op, slack=2 * rank * op.dtype.eps)


@model(*(f"{name}_backward" for name in _RESIZES))
def resize_backward(
    op: Call, grad: Range, size: Any, input_size: Any, align_corners: bool, *scales: Any
) -> Range:
    name, rank = op.name.removesuffix("_backward"), len(grad.shape) - 2
    reaches = _reach(op, grad.shape[2:], op.shape[2:], scales)
    sources = math.prod(
        min(op.span(length)[1], math.ceil((_width(name) + 1) * reach))
        for length, reach in zip(grad.shape[2:], reaches, strict=True)
    )
    weight = sources if op.proving else math.prod(reaches)
    terms = blend(
        op,
        keeps_axes(op, grad, 0, 1),
        sources * _width(name) ** rank,
        (0.0, weight),
        _overshoot(_RESIZES[name], rank),
    )
    return terms.rounded(op, narrow_sums=True)


def _is_lost(op: Call, x: Range, grid: Range) -> bool:
    """Whether a coordinate can be NaN or inf once it is scaled to the input."""
    longest = max(op.span(length)[1] for length in x.shape[2:])
    overflows = (op.may_overflow or op.dtype.is_narrow) and (size_of(grid) + 1) * longest * 2 > op.dtype.max
    return not grid.is_finite or bool(op.proving and overflows)


def _cubic_overshoot(mode: int) -> float:
    return _overshoot(_RESIZES["upsample_bicubic2d"], 2) if mode == _BICUBIC else 0.0


@model("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback", "cudnn_grid_sampler")
def grid_sample(
    op: Call, x: Range, grid: Range, mode: int = _BILINEAR, padding: int = _ZEROS, align_corners: bool = True
) -> Range:
    values, rank = keeps_axes(op, x, 0, 1), len(x.shape) - 2
    op.map_axes(grid, [(0,), *((axis + 2,) for axis in range(rank)), None])
    reach, weight = size_of(grid), 1.0
    if padding == _ZEROS and (op.proving or mode == _BICUBIC or reach > 1):
        weight = 0.0
    elif padding == _ZEROS and not align_corners and mode == _BILINEAR:
        weight = 0.5**rank
    if padding == _ZEROS and reach > 1:
        op.propose(0, "a sample from outside the input is 0")
    if _is_lost(op, x, grid):
        if op.proving:
            return Range.anything(op.dtype)
        values, weight = values.but(nan=YES), 0.0
    terms = blend(
        op, values, 8 * (4 if mode == _BICUBIC else 2) ** rank, (weight, 1.0), _cubic_overshoot(mode)
    )
    return terms.rounded(op, narrow_sums=True)


@model("grid_sampler_2d_backward", "grid_sampler_3d_backward", "_grid_sampler_2d_cpu_fallback_backward")
def grid_sample_backward(op: Call, grad: Range, x: Range, grid: Range, mode: int, *_: Any) -> list[Range]:
    rank, lost = len(x.shape) - 2, _is_lost(op, x, grid)
    spread = 1 + 2 * _cubic_overshoot(mode)
    # Every sample may be taken at the same place.
    samples = op.count(grad, range(2, rank + 2))[1]
    size = product(samples, spread, size_of(grad))
    to_input = within(output(op, 0), size, grad, count=samples * 4**rank, narrow_sums=True, wild=lost)
    channels, longest = op.span(x.shape[1])[1], max(op.span(length)[1] for length in x.shape[2:])
    slope = product(channels, 4 * spread * (mode != _NEAREST), size_of(grad), size_of(x))
    to_grid = within(
        output(op, 1), slope * longest / 2, grad, x, count=channels * 4**rank,
        peak=greatest(slope, 4 * size_of(x)), narrow_sums=True, wild=lost,
    )  # fmt: skip
    return [to_input, to_grid]


@model("affine_grid_generator", "cudnn_affine_grid_generator")
def affine_grid(op: Call, theta: Range, *_: Any) -> Range:
    """Each coordinate is a row of `theta` times a place in [-1, 1] with a 1 appended."""
    rank = len(op.shape) - 2
    op.map_axes(theta, [(0,), (rank + 1,), None])
    place = between(np.array([-1.0] * rank + [1.0]), 1.0)

    def contract(rows: Any, places: Any) -> Any:
        sums = (np.broadcast_to(places, rank + 1) * with_rank(rows, 3)).sum(-1)
        return sums.reshape(len(sums), *(1,) * rank, -1)

    return Terms.contracted(op, theta, place, contract, rank + 1, (0, 0)).rounded(op, slack=4 * op.dtype.eps)
