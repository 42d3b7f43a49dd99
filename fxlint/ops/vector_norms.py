"""The p-norms of vectors."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Any

from fxlint.domain.ranges import Range, union
from fxlint.ops.arithmetic import abs_, absolute, reround, sub
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.curves import constant_options
from fxlint.ops.extremes import largest_of, smallest_of
from fxlint.ops.folds import Dims, Fold
from fxlint.ops.powers import power
from fxlint.ops.summation import total
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


@model("linalg_vector_norm", "norm", Trait.REDUCTION, Trait.NORM, complex=True)
@constant_options()
def vector_norm(
    op: Call, x: Range, order: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Range:
    return p_norm(op, x, 2 if order is None else order, op.reduces(x, dim, keepdim), keepdim)


@model("linalg__powsum", Trait.REDUCTION, Trait.NORM, complex=True)
@constant_options()
def power_sum(
    op: Call, x: Range, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Range:
    """`sum(abs(x) ** order)`: a norm before its root, which is what each shard of a tensor computes."""
    axes, step = op.reduces(x, dim, keepdim), op.step()
    size = abs_(step, x) if x.dtype.kind == "complex" else absolute(convert(step, x))
    # A kernel may round each power to the result's dtype, or keep it wider.
    wide = reround(step, power(step, size, order), ulps=1)
    narrow = op.step(op.dtype)
    terms = union(wide, convert(step, reround(narrow, wide))).but(ninf=False, shape=x.shape)
    return reround(op, total(step, terms, axes, keepdim))


@model("dist", Trait.NORM, Trait.DISTANCE)
@constant_options(tensors=2)
def dist(op: Call, a: Range, b: Range, order: float = 2) -> Range:
    op.reduces(a, None)
    op.reduces(b, None)
    sizes = zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1)
    shape = tuple(reversed([second if first == 1 else first for first, second in sizes]))
    difference = sub(op.step(op.dtype), convert(op, a), convert(op, b)).but(shape=shape)
    return p_norm(op, difference, order, tuple(range(len(shape))))


def p_norm(op: Call, x: Range, order: float, axes: tuple[int, ...], keepdim: bool = False) -> Range:
    """The norm of `x` along some axes of its shape, in the call's dtype. It declares no route."""
    step = op.step()
    size = (abs_(step, x) if x.dtype.kind == "complex" else absolute(convert(step, x))).but(shape=x.shape)
    fold = Fold.of(op, size, axes, keepdim)
    if order == 0:
        return reround(
            op, total(step, step.truth(x.has_nonzero, x.has_zero).but(shape=x.shape), axes, keepdim)
        )
    if order < 0 or order == math.inf:
        fold.require(op, raises=True)
    if math.isinf(order):
        result = (largest_of if order > 0 else smallest_of)(size, fold)
        return reround(op, union(result, Range.exactly(step.dtype, 0)) if fold.count[0] == 0 else result)
    if order == 1:
        return reround(op, total(step, size, axes, keepdim))
    if order < 0:
        # A zero makes the sum infinite and the norm 0, by design.
        step = op.step(quiet=True)
        step.may_overflow = True
    # A kernel may fuse each power with the sum, and so not round it.
    terms = reround(step, power(step, size, order), ulps=1).but(ninf=False, shape=x.shape)
    result = power(step, total(step, terms, axes, keepdim), 1 / order).but(ninf=False)
    if fold.count[0] <= 1 <= fold.count[1]:
        # The norm of one element may be taken as its size, which neither overflows nor underflows.
        alone = largest_of(size, fold)
        result = union(result, alone) if op.proving or fold.count != (1, 1) else alone
    return reround(op, result)
