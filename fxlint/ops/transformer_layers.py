"""The fused kernels that torch's attention and encoder layers use for inference."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.estimates import keeps_axes, output, product, size_of, within
from fxlint.ops.table import model
from fxlint.ops.tf32 import product_error


class _Sizes:
    """Follows the size of the activations through a layer, and remembers the largest on the way."""

    def __init__(self, op: Call) -> None:
        self.op = op
        self.stored: Any = np.float64(0)
        """The largest value that is kept in the layer's dtype."""
        self.accumulated: Any = np.float64(0)

    def _note(self, size: Any, count: int) -> Any:
        size = size * (1 + self.op.proving * (count * self.op.dtype.opmath.eps + 4 * self.op.dtype.eps))
        size = size * (1 + product_error(self.op))
        self.stored = max(self.stored, size)
        return size

    def linear(self, size: Any, weight: Range, bias: Range) -> Any:
        count = self.op.span(weight.shape[-1])[1]
        # Ordinarily the terms differ in sign, and their sum grows only with the root of their number.
        growth = count if self.op.proving else math.sqrt(count)
        return self._note(product(growth, size, size_of(weight)) + size_of(bias), count)

    def attention(self, size: Any, keys: int, *parameters: Range) -> Any:
        qkv_weight, qkv_bias, weight, bias = parameters
        values = self.linear(size, qkv_weight, qkv_bias)
        self._note(product(self.op.span(weight.shape[-1])[1], values, values), 1)
        return self.linear(self._note(values, keys), weight, bias)

    def norm(self, size: Any, eps: float, weight: Range, bias: Range) -> Any:
        count = self.op.count(weight)[1]
        self.accumulated = max(self.accumulated, product(4 * count, size, size) if eps > 0 else np.inf)
        drift = product(72 * self.op.dtype.opmath.eps * self.op.proving, size, np.float64(eps) ** -0.5)
        return self._note(product(math.sqrt(count) * (1 + drift), size_of(weight)) + size_of(bias), count)

    def residual(self, size: Any, branch: Any) -> Any:
        return self._note(size + branch, 1)

    def result(self, op: Call, size: Any, *sources: Range, wild: bool, signed: bool = True) -> Range:
        if op.proving and op.dtype.is_narrow and self.stored > op.dtype.max:
            op.flag(Hazard.OVERFLOW, True, reach=self.stored, limit=op.dtype.max)
            wild = True
        return within(op, size, *sources, peak=max(self.stored, self.accumulated), wild=wild, signed=signed)


def _can_hide_a_row(op: Call, mask: Range | None, operand: int) -> bool:
    """These kernels hide the keys at which the mask is not 0, and give NaN for a row without any."""
    if mask is None:
        return False
    can_hide, must_hide = (
        anywhere(flag.all(-1) if arrays.varies(flag) else flag) for flag in (mask.has_nonzero, ~mask.has_zero)
    )
    op.flag(Hazard.ALL_MASKED, can_hide, must_hide, operand)
    return can_hide


@model("_native_multi_head_attention", factors=(2, 7))
def multi_head_attention(
    op: Call, q: Range, k: Range, v: Range, width: int, heads: int, *arguments: Any
) -> list[Range]:
    parameters, mask = arguments[:4], arguments[4] if len(arguments) > 4 else None
    for x in (q, k, v):
        keeps_axes(op, x, 0)
    sizes, wild = _Sizes(op), _can_hide_a_row(op, mask, operand=9)
    size = sizes.attention(max(size_of(x) for x in (q, k, v)), op.span(k.shape[-2])[1], *parameters)
    weights = sizes.result(output(op, 1), 1.0, q, k, *parameters[:2], wild=wild, signed=False)
    return [sizes.result(op, size, q, k, v, *parameters, wild=wild), weights]


@model("_transformer_encoder_layer_fwd", factors=(0, 3))
def encoder_layer(op: Call, x: Range, width: int, heads: int, *arguments: Any) -> Range:
    attention, (_, norm_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, widen, narrow = (arguments[start : start + 2] for start in (7, 9, 11, 13))
    keeps_axes(op, x, 0)
    wild = _can_hide_a_row(op, arguments[15] if len(arguments) > 15 else None, operand=18)
    sizes, size, keys = _Sizes(op), size_of(x), op.span(x.shape[-2])[1]

    def feed_forward(entering: Any) -> Any:
        return sizes.linear(sizes.linear(entering, *widen), *narrow)

    if norm_first:
        size = sizes.residual(size, sizes.attention(sizes.norm(size, eps, *first_norm), keys, *attention))
        size = sizes.residual(size, feed_forward(sizes.norm(size, eps, *second_norm)))
    else:
        size = sizes.norm(sizes.residual(size, sizes.attention(size, keys, *attention)), eps, *first_norm)
        size = sizes.norm(sizes.residual(size, feed_forward(size)), eps, *second_norm)
    return sizes.result(op, size, x, *attention, *arguments[7:15], wild=wild)
