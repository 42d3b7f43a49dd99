"""TF32 and bfloat16 as the formats to which a float32 product rounds its factors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fxlint.domain.arrays import Array, clip, everywhere, greatest, least, pick
from fxlint.domain.dtypes import BFLOAT16, FLOAT32, DType
from fxlint.domain.ranges import Range
from fxlint.ops.call import Call

_LARGEST = (2 - 2.0**-10) * 2.0**127
TF32 = DType("tf32", "float", -_LARGEST, _LARGEST, 11, FLOAT32.min_exponent)
_FORMATS = {"tf32": TF32, "bf16": BFLOAT16}
_CUDNN = ("convolution", "_convolution", "_cudnn_rnn")
_FUSED = ("fxlint::attention", "_scaled_dot_product", "_cdist_forward", "_euclidean_dist", "mkldnn_rnn")


def format_of(op: Call) -> DType | None:
    """What the call's float32 products may round their factors to, if anything."""
    if not any(op.results) or not op.dtype.is_float or op.dtype.digits > FLOAT32.digits:
        return None
    # cuDNN uses TF32 by default, and is always taken to.
    return _FORMATS.get(op.matmul_precision, TF32 if op.name.startswith(_CUDNN) else None)


def product_error(op: Call) -> float:
    """The relative error that this adds to one product, in a proof. A kernel may truncate its factors."""
    narrow = format_of(op)
    return (1 + narrow.eps) ** 2 - 1 if narrow and op.proving else 0.0


def as_factor(op: Call, x: Range) -> Range:
    """An operand as the product reads it: rounded either way in a proof, and otherwise to the nearest.

    Rounding keeps a whole number whole, and leaves alone one that the format can hold.
    """
    narrow = format_of(op)
    if narrow is None or x.dtype.digits != FLOAT32.digits:
        return x

    def on_grid(bound: Array, direction: Callable[[Array], Array]) -> Array:
        finite = clip(bound, FLOAT32.min, FLOAT32.max)
        step = narrow.spacing(finite)
        return pick(finite == bound, clip(direction(finite / step) * step, FLOAT32.min, FLOAT32.max), bound)

    if not op.proving:
        return x.but(lo=on_grid(x.lo, np.rint), hi=on_grid(x.hi, np.rint))
    lo, hi, tiny = on_grid(x.lo, np.floor), on_grid(x.hi, np.ceil), narrow.smallest_normal
    # Subnormal numbers may be read as 0, and the very largest may round to infinity.
    lo, hi = pick(lo < tiny, least(lo, 0.0), lo), pick(hi > -tiny, greatest(hi, 0.0), hi)
    pinf, ninf = (hi > narrow.max) & op.may_overflow, (lo < narrow.min) & op.may_overflow
    return x.but(lo=lo, hi=hi, nonzero=False, pinf=x.pinf | pinf, ninf=x.ninf | ninf)


def may_differ_from_float32(op: Call, factors: list[Range]) -> bool:
    """Whether the rounding can change the result for these constant factors."""
    if format_of(op) is None:
        return False
    if op.name.startswith(_FUSED):  # These multiply values of their own making too.
        return op.dtype is FLOAT32
    return not all(
        everywhere((read := as_factor(op, x)).lo == x.lo) and everywhere(read.hi == x.hi) for x in factors
    )
