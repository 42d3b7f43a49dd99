"""What the float8 formats without infinities hold in place of one."""

from __future__ import annotations

from functools import cache

from fxlint.domain.arrays import NO, anywhere
from fxlint.domain.dtypes import FLOAT8_E4M3FN, DType
from fxlint.domain.ranges import Range, union


@cache
def saturates(dtype: DType) -> bool:
    """Whether the torch in use stores ±max for a value past the end, where older releases store NaN.

    The CPU and CUDA kernels of a release share this conversion.
    """
    if dtype is not FLOAT8_E4M3FN:
        return False
    import torch  # The rules import this file, and `fxlint explain` reads them without torch.

    past_the_end = torch.tensor([2 * dtype.max, torch.inf], dtype=torch.float32, device="cpu")
    return bool(past_the_end.to(torch.float8_e4m3fn).float().isfinite().all())


def storable(x: Range) -> Range:
    """`x` with each infinity that its dtype lacks replaced by what the kernels store instead."""
    dtype = x.dtype
    if dtype.has_inf or not anywhere(x.inf):
        return x
    stored = x.but(nan=x.nan if saturates(dtype) else x.nan | x.inf, pinf=NO, ninf=NO)
    if dtype is not FLOAT8_E4M3FN:
        return stored
    # Compiled GPU code saturates in every release.
    top, bottom = Range.exactly(dtype, dtype.max), Range.exactly(dtype, dtype.min)
    return union(stored, top.only_where(x.pinf), bottom.only_where(x.ninf))
