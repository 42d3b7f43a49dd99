"""Bounds that vary by position.

A bound or a flag is a scalar, or an array that broadcasts against its tensor from the right. Float
bounds are float64. Integer bounds are Python ints, or int64 arrays, so that they stay exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any

MAX_POSITIONS = 1 << 16
"""A bound with more positions than this is merged along its longest axes."""

YES, NO = np.True_, np.False_


_MAX_POSITIONS_IN_A_KEY = 1 << 12


def key_of(array: Array) -> Hashable:
    """Equal only for equal bounds. That of a large array holds only for as long as the array lives."""
    if type(array) is not np.ndarray:
        return array.hex() if isinstance(array, float) else repr(array)
    if array.size > _MAX_POSITIONS_IN_A_KEY or array.dtype == object:
        return id(array)
    return array.dtype.char, array.shape, array.tobytes()


def varies(array: Array) -> bool:
    return type(array) is np.ndarray


def anywhere(flag: Array) -> bool:
    return bool(flag.any() if type(flag) is np.ndarray else flag)


def everywhere(flag: Array) -> bool:
    return bool(flag.all() if type(flag) is np.ndarray else flag)


def negate(flag: Array) -> Array:
    """Logical not. `~` would turn the Python bool from comparing integer bounds into -2."""
    return ~flag if type(flag) is np.ndarray else (NO if flag else YES)


def pick(condition: Array, if_true: Array, if_false: Array) -> Array:
    if type(condition) is np.ndarray:
        return np.where(condition, *_alike(if_true, if_false))
    return if_true if condition else if_false


def least(first: Array, *others: Array) -> Array:
    """The elementwise minimum, passing over NaN."""
    for other in others:
        if type(first) is np.ndarray or type(other) is np.ndarray:
            first = np.fmin(*_alike(first, other))
        elif other < first or first != first:
            first = other
    return first


def greatest(first: Array, *others: Array) -> Array:
    """The elementwise maximum, passing over NaN."""
    for other in others:
        if type(first) is np.ndarray or type(other) is np.ndarray:
            first = np.fmax(*_alike(first, other))
        elif other > first or first != first:
            first = other
    return first


def clip(array: Array, low: Array, high: Array) -> Array:
    return least(greatest(array, low), high)


def lowest(array: Array) -> Any:
    """The minimum over all positions, as a scalar bound."""
    return _scalar(array.min()) if type(array) is np.ndarray else array


def highest(array: Array) -> Any:
    return _scalar(array.max()) if type(array) is np.ndarray else array


def unbounded(array: Array) -> Array:
    """Integer bounds in a form on which products and sums cannot wrap."""
    if type(array) is np.ndarray and array.dtype != object:
        small = array.min() > -(1 << 31) and array.max() < 1 << 31
        return array if small else array.astype(object)
    return array


def exactly(function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Apply an arithmetic operator to integer bounds without wrapping."""
    if (varies(a) or varies(b)) and any(not varies(x) and abs(x) >= 1 << 31 for x in (a, b)):
        return function(np.asarray(a, dtype=object), np.asarray(b, dtype=object))
    return function(unbounded(a), unbounded(b))


def floats(array: Array) -> Array:
    """Integer or float bounds as float64, rounded to nearest."""
    return array.astype(np.float64, copy=False) if type(array) is np.ndarray else np.float64(array)


def integers(array: Array) -> Array:
    """Whole, finite bounds of any type as exact integer bounds."""
    if type(array) is not np.ndarray:
        return int(array)
    if array.dtype == np.int64:
        return array
    if array.dtype == bool or (int(array.min()) >= -(1 << 63) and int(array.max()) < 1 << 63):
        return array.astype(np.int64)
    return np.frompyfunc(int, 1, 1)(array)


def with_rank(array: Array, rank: int) -> Any:
    """An array of exactly `rank` axes, of length 1 wherever the bound does not vary."""
    if type(array) is int and not -(1 << 63) <= array < 1 << 63:
        array = np.asarray(array, dtype=object)
    array = np.asarray(array)
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def squeezed(array: Array) -> Array:
    """The same bound without the axes along which it does not vary."""
    if type(array) is not np.ndarray:
        return array
    first = array.flat[0]
    if array.size == 1 or (first == array.flat[-1] and (array == first).all()):
        return _scalar(first)
    for axis, length in enumerate(array.shape):
        if 1 < length < array.size:
            head = array[(slice(None),) * axis + (slice(0, 1),)]
            if (array == head).all():
                array = head
    leading = next(axis for axis, length in enumerate(array.shape) if length > 1)
    return array.reshape(array.shape[leading:])


def excess_axes(layout: Iterable[int]) -> tuple[int, ...]:
    """The axes, counted from the right, to merge so that a layout fits under the cap."""
    lengths = list(layout)
    merged = []
    while math.prod(lengths) > MAX_POSITIONS:
        axis = lengths.index(max(lengths))
        lengths[axis] = 1
        merged.append(axis - len(lengths))
    return tuple(merged)


def _scalar(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else value


def _alike(a: Array, b: Array) -> tuple[Array, Array]:
    """Operands that numpy can combine: it refuses a Python int beyond int64."""
    if any(type(x) is int and not -(1 << 63) <= x < 1 << 63 for x in (a, b)):
        return np.asarray(a, dtype=object), np.asarray(b, dtype=object)
    return a, b
