"""Orthogonal polynomials, bounded by how fast their recurrences can grow."""

from __future__ import annotations

import numpy as np

from fxlint.domain.arrays import greatest, pick
from fxlint.domain.ranges import Range, aligned
from fxlint.ops.call import Call
from fxlint.ops.curves import or_anything
from fxlint.ops.table import pointwise

_CHEBYSHEV = [f"special_{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"]
_OTHERS = ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]


@pointwise(*_CHEBYSHEV, *(f"special_{name}" for name in _OTHERS), operands=2)
def polynomial(op: Call, x: Range, degree: Range) -> Range:
    x, degree = aligned(x, degree)
    steps = np.floor(greatest(degree.hi, 0.0))
    reach = greatest(1 - 2 * x.lo, 2 * x.hi - 1, 0.0) if "shifted" in op.name else x.magnitude
    if "hermite" in op.name:
        growth = 2 * reach + 2 * steps
    else:
        growth = reach + 3 if "laguerre" in op.name else 2 * greatest(reach, 1.0) + 1
    size = growth**steps
    # Some kernels divide only after they multiply by the degree.
    is_wild = x.has_nonfinite | degree.has_nonfinite | (size * 4 * (steps + 1) > op.dtype.max)
    if op.name.endswith(("_t", "_p")):
        size = pick(reach <= 1, 1.0, size)
    size = pick(is_wild, 0.0, size)
    return or_anything(op.floats(-size, size, error=8 * op.dtype.eps * (steps + 1) ** 2 * size), is_wild)
