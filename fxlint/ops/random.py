"""Random numbers. Proofs use the bounds that the generators obey; likely ranges leave out the far tails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fxlint.domain.arrays import NO, YES, anywhere, greatest, pick
from fxlint.domain.dtypes import BOOL, FLOAT64, PYTHON_INT
from fxlint.domain.ranges import INF, Range, aligned, choose, symbolic_bounds
from fxlint.ops.arithmetic import add, mul, reround
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert, promote
from fxlint.ops.positions import Position, keep_axes
from fxlint.ops.table import Model, model, pointwise
from fxlint.ops.traits import Trait

# Samples are functions of uniform numbers that are at least 2**-54, which bounds the logarithms taken.
_DEVIATIONS = {True: 9.0, False: 6.0}
_EXPONENTIAL_TAIL = {True: 40.0, False: 20.0}
_CAUCHY_TAIL = {True: 2e16, False: 1e6}


def _random(*names: str, **traits: Any) -> Callable[[Model], Model]:
    return model(*names, Trait.RANDOM, **traits)


def _all_axes(op: Call) -> range:
    return range(len(op.shape))


def _keep_positions(op: Call, *parameters: Operand) -> None:
    for each in parameters:
        if isinstance(each, Range):
            keep_axes(op, each, len(op.shape) - len(each.shape))


@_random("rand", complex=True)
@_random("rand_like", complex=True, shape_only=True)
def rand(op: Call, *_: Any, **__: Any) -> Range:
    """It stays below 1 in the 16-bit dtypes too."""
    op.propose(0, "a uniform random number can be exactly 0", _all_axes(op))
    return Range(op.dtype, 0, op.dtype.below(1.0))


@_random("uniform", complex=True, shape_only=True)
def uniform(op: Call, _: Range, low: Operand = 0.0, high: Operand = 1.0, **__: Any) -> Range:
    start, end = as_range(low), as_range(high)
    if start.value == 0 and end.value == 1:
        return rand(op)
    if start.value == 0:
        op.propose(0, "a uniform random number can be exactly 0", _all_axes(op))
    # The width is rounded before it is scaled and added to the lower end.
    lo, hi = max(float(start.min), op.dtype.min), min(float(end.max), op.dtype.max)
    error = 2 * op.dtype.eps * max(-lo, hi) if lo else 0.0
    return op.floats(lo, hi, error=error, limits=(lo, op.dtype.max))


def _located(op: Call, centre: Operand, scale: Operand, tail: float) -> Range:
    """`centre + scale * noise`, for noise up to `tail` in size."""
    wide = op.step(FLOAT64, quiet=True)
    location, spread = aligned(convert(wide, centre), convert(wide, scale))
    noise = mul(wide, spread, Range(FLOAT64, -tail, tail))
    exact = add(wide, location, noise)
    result = op.floats(
        exact.lo, exact.hi, nan=exact.nan, pinf=exact.pinf, ninf=exact.ninf,
        error=2 * op.dtype.eps * pick(noise.magnitude > 0, location.magnitude + noise.magnitude, 0.0),
    )  # fmt: skip
    if op.proving and (op.may_overflow or op.dtype.is_narrow):
        return choose(noise.magnitude > op.dtype.max, Range.anything(op.dtype), result)
    return result


@_random("randn", complex=True)
@_random("randn_like", complex=True, shape_only=True)
def randn(op: Call, *_: Any, **__: Any) -> Range:
    return Range(op.dtype, -_DEVIATIONS[op.proving], _DEVIATIONS[op.proving])


@_random("normal")
def normal(op: Call, mean: Operand, std: Operand = 1.0, *_: Any, **__: Any) -> Range:
    _keep_positions(op, mean, std)
    return _located(op, mean, std, _DEVIATIONS[op.proving])


@_random("normal.default", "normal_functional", shape_only=True)
def fill_normal(op: Call, _: Range, mean: Operand = 0.0, std: Operand = 1.0, **__: Any) -> Range:
    return _located(op, mean, std, _DEVIATIONS[op.proving])


@_random("cauchy", shape_only=True)
def cauchy(op: Call, _: Range, median: Operand = 0.0, sigma: Operand = 1.0, **__: Any) -> Range:
    return _located(op, median, sigma, _CAUCHY_TAIL[op.proving])


@_random("log_normal", shape_only=True)
def log_normal(op: Call, _: Range, mean: Operand = 1.0, std: Operand = 2.0, **__: Any) -> Range:
    exponent = _located(op.step(quiet=True), mean, std, _DEVIATIONS[op.proving])
    return op.floats(np.exp(exponent.bottom), np.exp(exponent.top), nan=exponent.nan, ulps=8, explosive=True)


@_random("exponential", shape_only=True)
def exponential(op: Call, _: Range, rate: Operand = 1.0, **__: Any) -> Range:
    if op.dtype.is_narrow:
        op.propose(0, f"a small draw rounds to exactly 0 in {op.dtype}", _all_axes(op))
    return op.floats(0.0, _EXPONENTIAL_TAIL[op.proving] / np.float64(max(as_range(rate).min, 0)))


@_random("geometric", shape_only=True)
def geometric(op: Call, _: Range, p: Operand, **__: Any) -> Range:
    if op.proving:
        # The logarithm of a uniform number that is exactly 0 or 1 gives inf or 0 trials.
        return Range(op.dtype, 0, op.dtype.max, pinf=YES, whole=True) if op.dtype.is_float else op.anything()
    most = np.ceil(_EXPONENTIAL_TAIL[False] / -np.log1p(-np.clip(as_range(p).min, 1e-300, 1)))
    return convert(op, Range(FLOAT64, 1, max(most, 1), whole=True))


def _whole_numbers(op: Call, low: Position, high: Position) -> Range:
    """Any whole number from `low` up to, and without, `high`."""
    first, end = (convert(op.step(quiet=True), each, PYTHON_INT) for each in (low, high))
    symbolic = symbolic_bounds(first)[0], symbolic_bounds(end)[1] - 1
    result = op.step(PYTHON_INT, quiet=True).integers(first.min, end.max - 1, symbolic)
    if first.value is not None and first.value in (0, 1) and result.value is None:
        op.propose(first.value, "a random integer can be {value}", _all_axes(op))
    return convert(op, result)


@_random("randint")
def randint(op: Call, *given: Any, **_: Any) -> Range:
    return _whole_numbers(op, *(0, *given[:-1])[-2:])


@_random("randint_like", shape_only=True)
def randint_like(op: Call, _: Range, *given: Position, **__: Any) -> Range:
    return _whole_numbers(op, *(0, *given)[-2:])


@_random("random", shape_only=True)
def random(op: Call, _: Range, *given: Position | None, **__: Any) -> Range:
    low, high = (0, 0, *given)[-2:] if given else (0, None)
    largest = op.dtype.exact_integers if op.dtype.is_float else op.dtype.max
    return _whole_numbers(op, low or 0, largest + 1 if high is None else high)


@_random("randperm")
def randperm(op: Call, *_: Any, **__: Any) -> Range:
    return convert(op, op.positions(op.shape[0], PYTHON_INT))


@_random("multinomial")
def multinomial(op: Call, weights: Range, *_: Any, **__: Any) -> Range:
    op.mixes(weights, -1)
    return op.positions(weights.shape[-1])


@_random("bernoulli.default")
def bernoulli(op: Call, p: Operand, **_: Any) -> Range:
    _keep_positions(op, p)
    chance = as_range(p)
    can_be_one, can_be_zero = chance.has_positive | chance.nan, (chance.bottom < 1) | chance.nan
    if anywhere(can_be_one & can_be_zero):
        op.propose(0, "a random mask is 0 for the elements that it drops", _all_axes(op))
    return op.truth(can_be_one, can_be_zero)


@_random("bernoulli", shape_only=True)
def fill_bernoulli(op: Call, _: Range, p: Operand = 0.5, **__: Any) -> Range:
    return bernoulli(op, p)


@_random("poisson")
def poisson(op: Call, rate: Range, *_: Any) -> Range:
    keep_axes(op, rate)
    op.propose(0, "a Poisson count can be 0", _all_axes(op))
    mean = greatest(rate.hi, 0.0)
    most = pick(mean > 0, INF if op.proving else np.ceil(mean + _DEVIATIONS[False] * np.sqrt(mean) + 12), 0.0)
    # The kernel counts in int64.
    wild = rate.has_nonfinite | (op.proving & (mean > 1e18))
    return choose(wild, Range.anything(op.dtype), op.floats(0.0, most, limits=(0, 2.0**63), whole=True))


@_random("binomial")
def binomial(op: Call, count: Range, chance: Range, *_: Any) -> Range:
    _keep_positions(op, count, chance)
    op.propose(0, "a binomial count can be 0", _all_axes(op))
    count, chance = aligned(count, chance)
    most = np.ceil(greatest(count.hi, 0.0))
    result = op.floats(0.0 if count.whole else -1.0, most, ulps=4 * (not count.whole), whole=count.whole)
    return choose(count.has_nonfinite | chance.nan, Range.anything(op.dtype), result)


@_random("_standard_gamma")
def gamma(op: Call, shape: Range, *_: Any) -> Range:
    """Kernels raise a sample that underflows to the least normal number."""
    keep_axes(op, shape)
    least_normal, mean = op.dtype.smallest_normal, greatest(shape.hi, 0.0) + 1
    # The sampler cubes a normal number.
    most = mean * (1 + _DEVIATIONS[op.proving] / np.sqrt(9 * mean - 3)) ** 3
    result = op.floats(least_normal, most, ulps=16, limits=(least_normal, np.inf))
    return choose(shape.has_nonfinite | shape.has_negative, Range.anything(op.dtype), result)


@_random("_sample_dirichlet")
def dirichlet(op: Call, concentration: Range, *_: Any) -> Range:
    op.mixes(concentration, -1)
    invalid = anywhere(concentration.has_nonfinite | concentration.has_negative | (concentration.hi > 1e30))
    return Range(op.dtype, op.dtype.smallest_normal, 1, nan=YES if invalid else NO)


def _masked_and_scaled(op: Call, x: Range, mask: Range, scale: Operand) -> Range:
    kept = mul(op.step(), x, convert(op, mask))
    return reround(op, mul(op.step(), kept, promote(op, scale)), ulps=2)


@_random("native_dropout")
def dropout(op: Call, x: Range, p: Operand, train: bool | None) -> list[Range]:
    keep_axes(op, x)
    chance = as_range(p)
    if train is False or chance.value == 0:
        return [x, Range.exactly(BOOL, 1)]
    op.propose(0, "dropout gives exactly 0 for the elements that it drops", _all_axes(op))
    mask = Range(BOOL, 0, int(chance.value != 1))
    if chance.value is None:
        return [Range.anything(op.dtype), mask]
    return [
        _masked_and_scaled(op, x, mask, 0.0 if chance.value == 1 else float(1 / (1 - chance.value))),
        mask,
    ]


@pointwise("native_dropout_backward")
def dropout_backward(op: Call, grad: Range, mask: Range, scale: Operand) -> Range:
    return _masked_and_scaled(op, grad, mask, scale)
