"""Reducing bounds and flags along the axes that an op reduces or scans."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, varies
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Span
from fxlint.ops.call import Call

Dims = int | list[int] | tuple[int, ...] | None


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
    running: bool = False
    """Whether each position of the one axis has a result, which covers the elements up to it."""

    @staticmethod
    def of(op: Call, x: Range, axes: Iterable[int], keepdim: bool = False) -> Fold:
        rank = len(x.shape)
        reduced = tuple(axis % rank for axis in axes) if rank else ()
        layout = (1,) * (rank - len(x.layout)) + x.layout
        lengths = tuple(length if axis in reduced else 1 for axis, length in enumerate(layout))
        rounds = op.count(x, (axis for axis in reduced if lengths[axis] == 1))
        return Fold(rounds, math.prod(lengths), reduced, lengths, keepdim)

    @staticmethod
    def reducing(op: Call, x: Range, dim: Dims, keepdim: bool = False) -> Fold:
        """Declare a reduction, and get its fold."""
        return Fold.of(op, x, op.reduces(x, dim, keepdim), keepdim)

    @staticmethod
    def scanning(op: Call, x: Range, dim: int) -> Fold:
        """Declare a cumulative op, and get its fold: position by position if that fits under the cap."""
        whole = Fold.of(op, x, op.mixes(x, dim), keepdim=True)
        length = x.shape[dim] if x.shape else 1
        fits = isinstance(length, int) and 1 < length <= arrays.MAX_POSITIONS // math.prod(x.layout)
        if whole.width == 1 and not fits:
            return Fold((1, max(whole.rounds[1], 1)), 1, whole.axes, whole.lengths)
        lengths = tuple(length if axis in whole.axes else 1 for axis in range(len(x.shape)))
        return Fold((1, 1), length, whole.axes, lengths, running=True)

    @property
    def count(self) -> Span:
        """How many elements there are in all; for a running fold, behind its last result."""
        return self.rounds[0] * self.width, self.rounds[1] * self.width

    def require(self, op: Call, needed: int = 1, raises: bool = False) -> bool:
        """Flag that there may be fewer elements than are needed, and say whether that is so."""
        fewest, most = self.count
        op.flag(Hazard.EMPTY, np.bool_(fewest < needed), np.bool_(most < needed), raises=raises, limit=needed)
        return fewest < needed

    def sum(self, array: Array) -> Array:
        if varies(array) or self.running:
            return self._reduced(np.add, array)
        return array * self.width

    def product(self, array: Array) -> Array:
        if varies(array) or self.running:
            return self._reduced(np.multiply, array)
        return array**self.width

    def logsumexp(self, array: Array) -> Array:
        if varies(array) or self.running:
            return self._reduced(np.logaddexp, array)
        return array + math.log(self.width)

    def min(self, array: Array) -> Array:
        return self._reduced(np.minimum, array) if varies(array) else array

    def max(self, array: Array) -> Array:
        return self._reduced(np.maximum, array) if varies(array) else array

    def any(self, flag: Array) -> Array:
        return self._reduced(np.logical_or, flag) if varies(flag) else np.bool_(flag)

    def all(self, flag: Array) -> Array:
        return self._reduced(np.logical_and, flag) if varies(flag) else np.bool_(flag)

    def _reduced(self, function: np.ufunc, array: Array) -> Array:
        if type(array) is int:
            array = arrays.unbounded(arrays.with_rank(array, 1))
        full = np.broadcast_to(array, np.broadcast_shapes(np.shape(array), self.lengths))
        if self.running:
            return arrays.squeezed(function.accumulate(full, axis=self.axes[0]))
        result = function.reduce(full, axis=self.axes, keepdims=True)
        return arrays.squeezed(result if self.keepdim else result.squeeze(self.axes))
