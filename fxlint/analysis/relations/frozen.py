"""Bounds on a layer from the real values of its frozen weights.

A normalised row lies in a ball, so a weight's row `w` gives at most `radius * |w * gain|₂` from it. Any
other input gives what its box does, which is some 20 times more.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import fx

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.relations.normalization import normalization_of, normalized
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.domain.arrays import Array, highest, lowest
from fxlint.domain.dtypes import FLOAT32, DType
from fxlint.domain.ranges import Range
from fxlint.ops.traits import Trait

_PROVEN = Known(lambda each: each.fact.proven, proving=True)
_ELEMENTS_AT_ONCE = 1 << 17
_TF32_EPS = 2.0**-9
_MEAN_STEPS = 72
"""How many roundings a kernel's running mean is off by at most, as in the model of `layer_norm`."""
_bounds: WeakKeyDictionary[Value, Bound | None] = WeakKeyDictionary()
"""The likely and the proven run get the same bound, and it takes a pass over the weights."""


@dataclass(frozen=True)
class Ellipsoid:
    """Each row is `centre + gain * (u + t) + e`, with `|u|₂ <= radius`, `|t| <= shift` and `|e| <= slack`.

    `t` is one number for the whole row: what a norm's mean is off by.
    """

    radius: float
    shift: float = 0.0
    gain: Array = 1.0
    centre: Array = 0.0
    slack: Array = 0.0

    @property
    def reach(self) -> Array:
        return abs(self.gain) * (self.radius + self.shift) + self.slack

    def affine(self, factor: Array, offset: Array, dtype: DType) -> Ellipsoid:
        """`row * factor + offset`, rounded."""
        gain, scaled, slack = self.gain * factor, self.centre * factor, self.slack * abs(factor)
        size = abs(factor) * self.reach + abs(scaled) + abs(offset)
        rounding = (dtype.eps + 4 * dtype.opmath.eps) * size + dtype.smallest
        return replace(self, gain=gain, centre=scaled + offset, slack=slack + rounding)


@relation("mm", "addmm", "convolution", "embedding", "native_layer_norm")
def by_frozen_weights(value: Value, known: Known) -> Bound | None:
    if value.info.phase != "forward" or value.dtype.kind != "float" or not value.dtype.has_inf:
        return None
    if value not in _bounds:
        _bounds[value] = _BOUNDERS[value.name](value)
    return _bounds[value]


def _of_product(value: Value) -> Bound | None:
    *bias, rows, weight = value.args
    if value.kwargs or len(bias) != (value.name == "addmm") or (matrix := _real(weight)) is None:
        return None
    offset = _vector(bias[0], matrix.shape[1]) if bias else 0.0
    if offset is None:
        return None
    # Kernels add in float32, and store the sum once more before they add the bias.
    share = (len(matrix) + 4) * value.dtype.opmath.eps + 2 * value.dtype.eps
    share += _TF32_EPS * (value.info.matmul_precision != "ieee")
    return _sums(matrix, offset, rows.fact.proven.merged([-2]), ellipsoid_of(rows), share, value.dtype)


def _of_convolution(value: Value) -> Bound | None:
    image, weight, bias, *_, is_transposed, _, _ = value.args
    if is_transposed or (kernel := _real(weight)) is None:
        return None
    if (offset := 0.0 if bias is None else _vector(bias, len(kernel))) is None:
        return None
    matrix, seen = kernel.flatten(1).T, image.fact.proven
    padded = Range(seen.dtype, min(seen.min, 0), max(seen.max, 0))
    share = (len(matrix) + 4) * value.dtype.eps + _TF32_EPS  # Some kernels add in the narrow dtype.
    bound = _sums(matrix, offset, padded, None, share, value.dtype)
    shape = (-1, *[1] * (kernel.dim() - 2))
    return bound and (bound[0].reshape(shape), bound[1].reshape(shape))


def _of_lookup(value: Value) -> Bound | None:
    """Rounding keeps the order, so the table need not be cast."""
    table = _real(match.through(value.args[0], lambda each: each.is_cast and each.dtype is value.dtype))
    if table is None or table.dim() != 2 or not table.numel() or table.element_size() == 1:
        return None
    lo, hi = (_array(each) for each in (table.amin(0), table.amax(0)))
    return (lo, hi) if np.isfinite(lo).all() and np.isfinite(hi).all() else None


def _of_norm(value: Value) -> Bound | None:
    found = ellipsoid_of(value) if isinstance(value.args[2], Value) else None
    return (found.centre - found.reach, found.centre + found.reach) if found else None


_BOUNDERS = {
    "mm": _of_product, "addmm": _of_product, "convolution": _of_convolution, "embedding": _of_lookup,
    "native_layer_norm": _of_norm,
}  # fmt: skip


def _sums(
    matrix: torch.Tensor, offset: Array, box: Range, ball: Ellipsoid | None, share: float, dtype: DType
) -> Bound | None:
    """Bounds on `row @ matrix + offset`, where rounding is off by `share` of the terms' mass."""
    length = len(matrix)
    if not (matrix.numel() and np.isfinite(box.lo).all() and np.isfinite(box.hi).all()):
        return None
    ball = ball or Ellipsoid(math.inf)
    centre, half = box.lo / 2 + box.hi / 2, box.hi / 2 - box.lo / 2
    signed, absolute, squared = _products(
        matrix,
        [centre, ball.centre, ball.gain],
        [half, abs(centre) + half, ball.slack, abs(ball.centre) + ball.slack + ball.shift * abs(ball.gain)],
        ball.gain**2,
    )
    round_part = ball.radius * (np.sqrt(squared) + length * 1e-19)  # Tinier squares have underflowed here.
    shapes = [
        (signed[0], absolute[0], absolute[1]),
        (signed[1], round_part + ball.shift * abs(signed[2]) + absolute[2], round_part + absolute[3]),
    ]
    share += (length + 8) * FLOAT32.eps  # For the sums here.
    lo, hi = np.full(matrix.shape[1], -np.inf), np.full(matrix.shape[1], np.inf)
    for middle, reach, mass in shapes:
        reach = reach + share * (mass + abs(offset)) + 4 * dtype.smallest + length * FLOAT32.smallest_normal
        fits = abs(middle) + reach <= dtype.max  # Or else it may overflow before the bias is added.
        lo = np.fmax(lo, np.where(fits, middle + offset - reach, -np.inf))
        hi = np.fmin(hi, np.where(fits, middle + offset + reach, np.inf))
    return lo, hi


def _products(
    matrix: torch.Tensor, signed: list[Array], absolute: list[Array], squared: Array
) -> list[Array]:
    """Vectors times the matrix, its magnitudes and its squares. It is read a few columns at a time."""

    def stacked(vectors: list[Array]) -> torch.Tensor:
        rows = [np.broadcast_to(np.reshape(each, -1), len(matrix)) for each in vectors]
        return torch.tensor(np.stack(rows), dtype=torch.float32, device=matrix.device)

    left = stacked(signed), stacked(absolute), stacked([squared])
    blocks = (each.float() for each in matrix.split(max(_ELEMENTS_AT_ONCE // len(matrix), 1), 1))
    with torch.autocast(matrix.device.type, enabled=False):
        parts = [(left[0] @ each, left[1] @ each.abs(), left[2] @ each.square()) for each in blocks]
    results = [_array(torch.cat(each, 1)) for each in zip(*parts, strict=True)]
    return [results[0], results[1], results[2][0]]


def ellipsoid_of(value: Value, depth: int = 2 * match.DEPTH) -> Ellipsoid | None:
    """What holds for each finite row along the last axis."""
    if not (depth and value.shape and value.first) or value.position or value.dtype.kind != "float":
        return None
    if not isinstance(length := value.shape[-1], int):
        return None
    if value.is_movement:
        source = value.first
        is_whole = index_maps.source_axis(value, source, len(value.shape) - 1) == len(source.shape) - 1
        return ellipsoid_of(source, depth - 1) if is_whole else None
    if value.is_cast and value.first.shape == value.shape and (value.dtype.has_inf or value.is_proven_safe):
        inner = ellipsoid_of(value.first, depth - 1)
        return inner if index_maps.is_exact_cast(value) else inner and inner.affine(1.0, 0.0, value.dtype)
    if value.name == "native_layer_norm":
        return _standardized(value, length)
    if found := _over_its_norm(value):
        return found
    for row, other in (
        (value.args, value.args[::-1]) if value.name in ("mul", "add") and len(value.args) == 2 else ()
    ):
        is_row = (
            isinstance(row, Value) and row.shape[-1:] == (length,) and not (row.is_weight or value.kwargs)
        )
        if (
            is_row
            and (vector := _vector(other, length)) is not None
            and (inner := ellipsoid_of(row, depth - 1))
        ):
            factor, offset = (vector, 0.0) if value.name == "mul" else (1.0, vector)
            return inner.affine(factor, offset, value.dtype)
    return None


def _standardized(norm: Value, length: int) -> Ellipsoid | None:
    rows, shape, weight, bias, eps = norm.args
    gain, offset = (
        (1.0 if weight is None else _vector(weight, length)),
        (0.0 if bias is None else _vector(bias, length)),
    )
    if len(shape) != 1 or gain is None or offset is None or not (isinstance(eps, float) and eps > 1e-30):
        return None
    given, wide = rows.fact.proven, norm.dtype.opmath
    # What rounding does to the mean grows with the values' size over their deviation.
    ratio = float(highest(given.magnitude)) / math.sqrt(eps)
    radius = math.sqrt(length) * (1.01 + (length + 8) * wide.eps)
    if not given.dtype.is_low_precision:
        found = Ellipsoid(radius * (1 + _MEAN_STEPS * wide.eps * ratio), slack=2 * wide.eps * ratio)
        return found.affine(gain, offset, norm.dtype)
    # 16-bit values are either all equal, and then all off by the same, or a whole step apart.
    common = float(lowest(given.merged(range(-len(rows.shape), -1)).magnitude)) / math.sqrt(eps)
    ratio = min(ratio, 4 * math.sqrt(length) / given.dtype.eps)
    shift = wide.eps * max(_MEAN_STEPS * ratio, 2 * common)
    return Ellipsoid(radius, shift, slack=2 * wide.eps * ratio).affine(gain, offset, norm.dtype)


def _over_its_norm(value: Value) -> Ellipsoid | None:
    """`x / x.norm(dim=-1)`, and an RMS norm that is written out."""
    found = normalization_of(value, _PROVEN)
    if found is None or found.divisor.order > 2 or (limit := normalized(value, _PROVEN)) is None:
        return None
    quotient, (_, top_map) = found.quotient, found.top.element
    is_by_row = found.divisor.index_map[-1:] == (index_maps.EVERY,) and top_map[-1:] == (-1,)
    if not is_by_row or -1 in quotient.bottom[1]:
        return None
    # An element whose square underflows is missing from the norm.
    largest_inverse = quotient.inverse.factor / float(quotient.bottom[0].fact.proven.min) ** quotient.power
    missing = 2 * (found.divisor.floor * found.top.factor + found.top.slack) * largest_inverse
    slack = quotient.inverse.slack * float(highest(quotient.top[0].fact.proven.magnitude))
    return Ellipsoid(float(limit[1]), slack=missing + slack + value.dtype.smallest)


def _vector(argument: Any, length: int) -> Array | None:
    """A number, or the known values of a tensor that varies along the last axis alone."""
    if isinstance(argument, Value) and (tensor := _real(argument)) is not None:
        is_vector = tensor.numel() == 1 or tensor.shape[-1] == length == tensor.numel()
        return _array(tensor).reshape(-1) if is_vector and bool(tensor.float().isfinite().all()) else None
    number = number_in(argument)
    return float(number) if number is not None and math.isfinite(number) else None


def _real(value: Value) -> torch.Tensor | None:
    """The values of a frozen weight, or of a view or a cast of one."""
    if (source := value.info.source) is not None:
        # State that the program writes to has a fact of its own for later calls.
        is_fixed = (
            source.kind == "frozen" and value.fact.proven is value.fact.likely and value.fact.proven.is_finite
        )
        tensor = source.example if is_fixed and not value.info.is_made_up else None
        is_whole = (
            tensor is not None and tuple(tensor.shape) == value.shape and tensor.layout is torch.strided
        )
        return tensor.detach() if tensor is not None and is_whole and tensor.is_floating_point() else None
    if (
        not (value.is_weight and value.first and (value.is_cast or value.has(Trait.VIEW)))
        or value.is_respelled
    ):
        return None
    if len(value.node.all_input_nodes) != 1 or (tensor := _real(value.first)) is None:
        return None
    if value.is_cast:
        return tensor.to(getattr(torch, value.dtype.name)) if value.first.shape == value.shape else None
    args, kwargs = fx.map_arg((value.node.args, value.node.kwargs), lambda _: tensor)
    viewed: torch.Tensor = value.node.target(*args, **kwargs)  # type: ignore[operator]
    return viewed


def _array(tensor: torch.Tensor) -> Array:
    return tensor.cpu().double().numpy()
