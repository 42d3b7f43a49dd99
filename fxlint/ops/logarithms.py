"""Logarithms, and the ops that guard one."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fxlint.domain.arrays import Array, greatest, least, pick
from fxlint.domain.ranges import INF, Range, aligned, union
from fxlint.ops.arithmetic import mul, reround
from fxlint.ops.call import Call
from fxlint.ops.curves import between, coarse_ulp, constant_options, image
from fxlint.ops.logic import larger, smaller
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait


@pointwise("log", Trait.LOGARITHM)
def log(op: Call, x: Range) -> Range:
    return image(op, x, np.log, domain=(0, np.inf), poles=(0,))


@pointwise("log2", "log10", Trait.LOGARITHM)
def log_to_base(op: Call, x: Range) -> Range:
    return image(op, x, np.log2 if op.name == "log2" else np.log10, domain=(0, np.inf), poles=(0,))


@pointwise("log1p")
def log1p(op: Call, x: Range) -> Range:
    return image(op, x, np.log1p, domain=(-1, np.inf), poles=(-1,))


@pointwise("logit")
@constant_options()
def logit(op: Call, x: Range, eps: float | None = None) -> Range:
    if eps is not None and eps >= 0:
        # 16-bit kernels round the ends of the clamp to their own dtype, or to float32.
        dtypes = {op.dtype.opmath, op.dtype} if op.proving else {op.dtype}
        ends = [(dtype.round(eps), dtype.round(1 - dtype.round(eps))) for dtype in dtypes]
        clamped = [
            union(smaller(larger(x, low), high), larger(smaller(x, high), low))
            for low, high in ([Range.exactly(op.dtype, end) for end in pair] for pair in ends)
        ]
        x = union(*clamped)
        if x.max > op.dtype.below(1) or x.min < op.dtype.smallest:
            x = x.but(dtype=op.dtype.opmath)

    def log_odds(p: Array) -> Array:
        return np.log(p / (1 - p))

    return image(op, x, log_odds, domain=(0, 1), poles=(0, 1), error=2 * op.dtype.eps, exact=(0,))


@pointwise("xlogy", "special_xlog1py", operands=2)
def xlogy(op: Call, x: Range, y: Range) -> Range:
    x, y = aligned(x, y)
    # Where x is 0 the logarithm is never looked at.
    inner = op.step(quiet=True)
    logarithm = (log if op.name == "xlogy" else log1p)(inner, y.only_where(x.has_nonzero))
    op.flags.extend(replace(flag, certain=flag.certain & ~x.has_zero, operand=1) for flag in inner.flags)
    op.checks.extend(inner.checks)
    tiny = 1.0 if x.whole else x.dtype.smallest
    factor = union(between(x, high=-tiny), between(x, low=tiny)).but(nonzero=True)
    if op.proving:
        logarithm = union(logarithm, reround(op.step(op.dtype, quiet=True), logarithm))
    product = reround(op, mul(op.step(), factor, logarithm))
    zero = Range.exactly(op.dtype, 0).only_where(x.has_zero & ~y.is_only(np.nan))
    return union(product.only_where(x.has_nonzero), zero).but(nan=(product.nan & x.has_nonzero) | y.nan)


@pointwise("special_entr")
def entr(op: Call, x: Range) -> Range:
    def entropy(p: Array) -> Array:
        return pick(p == 0, 0.0, -p * np.log(p))

    ulps = 8 + coarse_ulp(op)
    result = image(op, x, entropy, turns=(1 / math.e,), domain=(0, np.inf), ulps=ulps)
    # Below its domain it gives -inf, not NaN.
    return result.but(nan=x.nan, ninf=result.ninf | x.has_negative)


@pointwise("logaddexp", "logaddexp2", operands=2, saturates=True)
def logaddexp(op: Call, a: Range, b: Range) -> Range:
    a, b = aligned(a, b)
    function = np.logaddexp if op.name == "logaddexp" else np.logaddexp2
    peak = larger(a, b)
    lo, hi = greatest(function(a.bottom, b.bottom), peak.lo), function(a.hi, b.hi)
    # The kernel adds a term in [0, 1] to the larger operand, and that sum rounds monotonically.
    error = 8 * op.dtype.opmath.eps
    return op.floats(
        pick(peak.has_finite, lo, INF), pick(peak.has_finite, hi, -INF),
        nan=peak.nan, pinf=peak.pinf, ninf=peak.ninf,
        ulps=1, error=error, limits=(least(peak.lo, op.dtype.max), greatest(peak.hi + 1, op.dtype.min)),
    )  # fmt: skip
