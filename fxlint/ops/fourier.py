"""Discrete Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.estimates import product, within
from fxlint.ops.table import model


@model("_fft_r2c", "_fft_c2r", "_fft_c2c", complex=True)
def fft(op: Call, x: Range, dim: Sequence[int], normalization: int, *_: Any) -> Range:
    """`normalization` is 0 for none, 1 to divide by the root of the length, and 2 by the length."""
    if not dim:
        return x
    axes = op.mixes(x, dim)
    values = x.merged(axes)
    signal = op.shape if op.name == "_fft_c2r" else x.shape
    length = math.prod(op.span(signal[axis])[1] for axis in axes)
    modulus = values.magnitude * (math.sqrt(2) if x.dtype.kind == "complex" else 1)
    size = product(length ** (1 - normalization / 2), modulus)
    # A length with a large prime factor goes through a convolution, and so through two more transforms.
    return within(op, size, values, count=4 * length, peak=product(16 * length * length, modulus))
