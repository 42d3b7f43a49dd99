"""Evenly spaced numbers, and the windows of signal processing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fxlint.domain.arrays import Array, anywhere, floats, greatest, least
from fxlint.domain.dtypes import FLOAT64, PYTHON_INT
from fxlint.domain.ranges import Range, symbolic_bounds
from fxlint.ops.arithmetic import add, mul
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert
from fxlint.ops.positions import fits
from fxlint.ops.table import model


def _steps(op: Call) -> Range:
    length = op.shape[0]
    return Range.exactly(PYTHON_INT, np.arange(length)) if fits(length) else op.positions(length, PYTHON_INT)


@model("arange")
def arange(op: Call, *given: Operand, **_: Any) -> Range:
    start, end, step = map(as_range, (0, *given, 1) if len(given) == 1 else (*given, 1)[:3])
    # Torch raises on NaN and inf.
    start, step = (each.but(nan=False, pinf=False, ninf=False) for each in (start, step))
    if not (start.has_finite and step.has_finite):
        return Range.anything(op.dtype)
    if op.dtype.is_float and not (start.whole and step.whole):
        wide = op.step(FLOAT64, quiet=True)
        first, stride, steps = (convert(wide, each) for each in (start, step, _steps(op)))
        return _rounded_sequence(op, add(wide, first, mul(wide, steps, stride)), first, stride)
    exact = _whole_sequence(op, start, end, step)
    result = convert(op, exact)
    if op.dtype.is_float and op.proving and anywhere(exact.magnitude > op.dtype.exact_integers):
        return _rounded_sequence(op.step(op.dtype, quiet=True), exact, start, step).but(whole=True)
    return result


def _whole_sequence(op: Call, start: Range, end: Range, step: Range) -> Range:
    exact = op.step(PYTHON_INT, quiet=True)
    first, stride = convert(exact, start), convert(exact, step)
    result = add(exact, first, mul(exact, _steps(op), stride))
    if isinstance(op.shape[0], int) or not (start.whole and step.whole and end.whole and end.is_finite):
        return result
    last = convert(exact, end)
    (first_lo, first_hi), (last_lo, last_hi) = symbolic_bounds(first), symbolic_bounds(last)
    if stride.min > 0:
        return exact.integers(result.lo, least(result.hi, last.hi - 1), (first_lo, last_hi - 1))
    if stride.max < 0:
        return exact.integers(greatest(result.lo, last.lo + 1), result.hi, (last_lo + 1, first_hi))
    return result


def _rounded_sequence(op: Call, exact: Range, start: Range, step: Range) -> Range:
    """Vector kernels round the first element of each block to the dtype, and step on from that."""
    if not exact.is_finite:
        return Range.anything(op.dtype)
    error = 4 * op.dtype.eps * (floats(exact.magnitude) + floats(start.magnitude)) + 64 * op.dtype.smallest
    limits = float(start.min) if step.min > 0 else -np.inf, float(start.max) if step.max < 0 else np.inf
    return op.floats(exact.lo, exact.hi, error=error, limits=limits)


def _interpolated(op: Call, start: Range, end: Range) -> tuple[Array, Array]:
    """Real bounds on evenly spaced points from `start` to `end`."""
    count = op.shape[0]
    lows, highs = (floats(start.lo), floats(end.lo)), (floats(start.hi), floats(end.hi))
    if not fits(count):
        return min(lows), max(highs)
    return np.linspace(*lows, count), np.linspace(*highs, count)


@model("linspace")
def linspace(op: Call, start: Operand, end: Operand, *_: Any, **__: Any) -> Range:
    dtype, count = op.dtype, op.span(op.shape[0])[1]
    first, last = convert(op, start), convert(op, end)
    limits = min(first.min, last.min), max(first.max, last.max)
    if not (first.is_finite and last.is_finite) or (dtype.is_float and limits[1] - limits[0] > dtype.max):
        return Range.anything(dtype)
    lo, hi = _interpolated(op, first, last)
    if not dtype.is_float:
        if max(-limits[0], limits[1]) > 1 << 24:
            return Range.anything(dtype) if op.proving else Range(dtype, *limits)
        slip = 2 * op.proving
        return Range(dtype, greatest(np.trunc(lo) - slip, limits[0]), least(np.trunc(hi) + slip, limits[1]))
    if op.proving and count > dtype.max:
        return Range.anything(dtype)
    # Each half is stepped from its own end, so it cannot pass the other unless the step is subnormal.
    error = 8 * dtype.eps * max(-limits[0], limits[1]) + count * dtype.smallest
    is_coarse = (
        dtype.smallest * count > limits[1] - limits[0] > 0 or first.value is None or last.value is None
    )
    return op.floats(lo, hi, error=error, limits=None if is_coarse else limits)


@model("logspace")
def logspace(op: Call, start: Operand, end: Operand, _: Any, base: float = 10.0, **__: Any) -> Range:
    first, last = (convert(op.step(quiet=True), each, FLOAT64) for each in (start, end))
    is_modelled = op.dtype.is_float and base > 0 and first.is_finite and last.is_finite
    if not is_modelled or (op.proving and op.span(op.shape[0])[1] > op.dtype.max):
        return Range.anything(op.dtype)
    lo, hi = _interpolated(op, first, last)
    reach = max(first.magnitude, last.magnitude)
    slip = op.proving * (8 * op.dtype.eps * reach + op.span(op.shape[0])[1] * op.dtype.smallest)
    if reach > op.dtype.max / 2:
        return Range.anything(op.dtype)
    ends = np.power(float(base), lo - slip), np.power(float(base), hi + slip)
    # The base may be rounded to the dtype too, and that error grows with the exponent.
    drift = (1 + op.proving * op.dtype.eps) ** (reach + 8)
    return op.floats(least(*ends) / drift, greatest(*ends) * drift, ulps=8, explosive=True)


def _window(op: Call, periodic: bool, shape: Callable[[Array], Array], limits: tuple[float, float]) -> Range:
    """A window whose `shape` is a function on [0, 1]. A lower limit of exactly 0 survives rounding."""
    length, dtype = op.shape[0], op.dtype
    if length == 1:
        return Range.exactly(dtype, 1)
    if not fits(length):
        return op.floats(min(limits[0], 1), max(limits[1], 1), error=8 * dtype.eps * (limits[0] != 0))
    values = shape(np.arange(length) / (length - (not periodic)))
    scale = max(-limits[0], limits[1])
    slack = 8 * dtype.eps * scale * op.proving
    ends = limits[0] - slack * (limits[0] != 0), limits[1] + slack
    return op.floats(values, values, error=32 * dtype.eps * scale, limits=ends)


@model("hamming_window")
def hamming_window(
    op: Call, _: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **__: Any
) -> Range:
    limits = alpha - abs(beta), alpha + abs(beta)
    return _window(op, periodic, lambda t: alpha - beta * np.cos(2 * np.pi * t), limits)


@model("hann_window")
def hann_window(op: Call, length: Any, periodic: bool = True, **_: Any) -> Range:
    return hamming_window(op, length, periodic, 0.5, 0.5)


@model("bartlett_window")
def bartlett_window(op: Call, _: Any, periodic: bool = True, **__: Any) -> Range:
    return _window(op, periodic, lambda t: 1 - abs(2 * t - 1), (-op.dtype.smallest, 1.0))


@model("blackman_window")
def blackman_window(op: Call, _: Any, periodic: bool = True, **__: Any) -> Range:
    def shape(t: Array) -> Array:
        return 0.42 - 0.5 * np.cos(2 * np.pi * t) + 0.08 * np.cos(4 * np.pi * t)

    # Its ends are 0 in real numbers, and round to just below.
    return _window(op, periodic, shape, (-op.dtype.smallest, 1.0))


@model("kaiser_window")
def kaiser_window(op: Call, _: Any, periodic: bool = True, beta: float = 12.0, **__: Any) -> Range:
    if abs(beta) > np.log(op.dtype.max):
        return Range.anything(op.dtype)
    if op.proving:
        return op.floats(0.0, 1 + 8 * op.dtype.eps * (1 + abs(beta)))
    return _window(
        op, periodic, lambda t: np.i0(beta * np.sqrt(1 - (2 * t - 1) ** 2)) / np.i0(beta), (0.0, 1.0)
    )
