"""Exponentials, and the hyperbolic and logistic functions built from them."""

from __future__ import annotations

import math

import numpy as np

from fxlint.domain.arrays import Array, greatest, least, pick
from fxlint.domain.dtypes import DType
from fxlint.domain.ranges import INF, Range
from fxlint.ops.call import Call
from fxlint.ops.curves import Curve, image
from fxlint.ops.table import pointwise
from fxlint.ops.traits import Trait


def underflow_gap(dtype: DType) -> float:
    """exp(-gap) rounds to 0 from this gap on."""
    return math.log(2) - math.log(dtype.smallest)


def saturation_gap(dtype: DType) -> float:
    """1 / (1 + exp(-gap)) rounds to 1 from this gap on."""
    return min(math.log(2 / dtype.opmath.eps), math.log(4 / dtype.eps))


def logistic(dtype: DType) -> Curve:
    """The sigmoid as kernels compute it, which reaches 0 and 1 a little sooner than the real one."""

    def curve(x: Array) -> Array:
        return 1 / dtype.opmath.round(1 + np.exp(-x))

    return curve


@pointwise("exp", Trait.EXPONENTIAL, saturates=True)
def exp(op: Call, x: Range) -> Range:
    if x.min < -(gap := underflow_gap(op.dtype)):
        op.propose_underflow(f"exp underflows to exactly 0 from -{math.ceil(gap)} down", onset=-gap)
    return image(op, x, np.exp, limits=(0, INF), exact=(1,), explosive=True)


@pointwise("exp2", Trait.EXPONENTIAL, saturates=True)
def exp2(op: Call, x: Range) -> Range:
    if x.min <= (last := math.log2(op.dtype.smallest) - 1):
        op.propose_underflow(f"exp2 underflows to exactly 0 from {last:.0f} down", onset=last)
    return image(op, x, np.exp2, limits=(0, INF), exact=(1,), explosive=True)


@pointwise("expm1", Trait.EXPONENTIAL, saturates=True)
def expm1(op: Call, x: Range) -> Range:
    return image(op, x, np.expm1, limits=(-1, INF), explosive=True)


@pointwise("sigmoid", Trait.TAKES_LOGITS, saturates=True)
def sigmoid(op: Call, x: Range) -> Range:
    if x.min < -(gap := min(underflow_gap(op.dtype), math.log(op.dtype.opmath.max))):
        op.propose_saturation(0, -gap, f"sigmoid gives exactly 0 from -{math.ceil(gap)} down")
    if x.max > (gap := saturation_gap(op.dtype)):
        op.propose_saturation(1, gap, f"sigmoid gives exactly 1 from {math.ceil(gap)} up")
    return image(op, x, logistic(op.dtype), limits=(0, 1), exact=(0.5,))


@pointwise("tanh", saturates=True)
def tanh(op: Call, x: Range) -> Range:
    flat = math.log(8 / op.dtype.eps) / 2
    if x.max > flat:
        op.propose_saturation(1, flat, f"tanh gives exactly 1 from {math.ceil(flat)} up")
    if x.min < -flat:
        op.propose_saturation(-1, -flat, f"tanh gives exactly -1 from -{math.ceil(flat)} down")
    return image(op, x, np.tanh, limits=(-1, 1))


def _overflowing_early(op: Call, x: Range) -> Range:
    """Vector kernels halve exp(x) after it has overflowed, so a proof lets x run on from there."""
    edge = math.floor(math.log(op.dtype.opmath.max))
    if not op.proving or (x.min >= -edge and x.max <= edge):
        return x
    far = x.dtype.max
    return x.but(
        lo=least(x.lo, pick(x.lo < -edge, -far, INF)), hi=greatest(x.hi, pick(x.hi > edge, far, -INF))
    )


@pointwise("sinh", Trait.EXPONENTIAL)
def sinh(op: Call, x: Range) -> Range:
    return image(op, _overflowing_early(op, x), np.sinh, explosive=True)


@pointwise("cosh", Trait.EXPONENTIAL)
def cosh(op: Call, x: Range) -> Range:
    return image(op, _overflowing_early(op, x), np.cosh, turns=(0,), limits=(1, INF), explosive=True)


@pointwise("asinh")
def asinh(op: Call, x: Range) -> Range:
    return image(op, x, np.arcsinh)


@pointwise("acosh", Trait.ENDS_AT_ONE)
def acosh(op: Call, x: Range) -> Range:
    return image(op, x, np.arccosh, domain=(1, np.inf))


@pointwise("atanh")
def atanh(op: Call, x: Range) -> Range:
    return image(op, x, np.arctanh, domain=(-1, 1), poles=(-1, 1))
