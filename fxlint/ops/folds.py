"""Reducing bounds and flags along the axes that an op reduces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, varies
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Span
from fxlint.ops.call import Call


@dataclass(frozen=True)
class Fold:
    """The elements behind each result of a reduction: `width` distinct positions, `rounds` times over.

    The methods take a bound or a flag laid out like the argument, cover one round, and give it laid
    out like the result.
    """

    rounds: Span
    width: int = 1
    axes: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()
    """For each axis of the argument, its length if it is reduced and the range varies along it, or 1."""
    keepdim: bool = True

    @staticmethod
    def of(op: Call, x: Range, axes: Iterable[int], keepdim: bool = False) -> Fold:
        rank = len(x.shape)
        reduced = tuple(axis % rank for axis in axes) if rank else ()
        layout = (1,) * (rank - len(x.layout)) + x.layout
        lengths = tuple(length if axis in reduced else 1 for axis, length in enumerate(layout))
        rounds = op.count(x, (axis for axis in reduced if lengths[axis] == 1))
        return Fold(rounds, math.prod(lengths), reduced, lengths, keepdim)

    @property
    def count(self) -> Span:
        return self.rounds[0] * self.width, self.rounds[1] * self.width

    def sum(self, array: Array) -> Array:
        return self._reduced(np.sum, array) if varies(array) else array * self.width

    def product(self, array: Array) -> Array:
        return self._reduced(np.prod, array) if varies(array) else array**self.width

    def min(self, array: Array) -> Array:
        return self._reduced(np.min, array) if varies(array) else array

    def max(self, array: Array) -> Array:
        return self._reduced(np.max, array) if varies(array) else array

    def any(self, flag: Array) -> Array:
        return self._reduced(np.any, flag) if varies(flag) else np.bool_(flag)

    def all(self, flag: Array) -> Array:
        return self._reduced(np.all, flag) if varies(flag) else np.bool_(flag)

    def _reduced(self, reduce: Callable[..., Any], array: Array) -> Array:
        full = np.broadcast_to(array, np.broadcast_shapes(array.shape, self.lengths))
        result = reduce(full, axis=self.axes, keepdims=True)
        return arrays.squeezed(result if self.keepdim else result.squeeze(self.axes))
