"""The set of values that a tensor's elements can take."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, YES, Array, anywhere, everywhere, greatest, least, pick
from fxlint.domain.dtypes import DType
from fxlint.domain.sizes import Shape, Size

INF = np.float64(np.inf)
Symbolic = tuple[Size, Size]


class Range:
    """Bounds on the finite values at each position, and flags for NaN and the two infinities.

    A position without finite values has its bounds crossed: `lo = inf` and `hi = -inf` for floats, and
    `lo = dtype.max` and `hi = dtype.min` for integers and bools. `least` and `greatest` then pass over it.
    With no flag set either, the position is empty. A zero stands for both signs of zero. The bounds of a
    complex tensor hold for its real and its imaginary part. Ranges are never changed once made.

    The ranges of one dtype form a lattice under `is_within`, from `empty` to `anything`, with `union` as
    its join and `intersection` as its meet. `symbolic` takes no part in that order.
    """

    __slots__ = (
        "_is_constant",
        "_key",
        "dtype",
        "hi",
        "is_finite",
        "layout",
        "lo",
        "nan",
        "ninf",
        "nonzero",
        "pinf",
        "shape",
        "symbolic",
        "whole",
    )

    def __init__(
        self,
        dtype: DType,
        lo: Array,
        hi: Array,
        *,
        nan: Array = NO,
        pinf: Array = NO,
        ninf: Array = NO,
        nonzero: bool = False,
        whole: bool = False,
        symbolic: Symbolic | None = None,
        shape: Shape = (),
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        """The tensor's shape. Set on the arguments of an op model; a model's result needs none."""
        self.nonzero = nonzero
        """No element is 0, though the bounds may lie on both sides of it."""
        self.whole = whole or not dtype.is_float
        self.symbolic = symbolic
        """Bounds on all elements in terms of sizes, where those say more than the numbers."""
        self.layout: tuple[int, ...] = ()
        """The shape that the bounds and flags broadcast to; empty if none varies by position."""
        if np.ndarray in (type(lo), type(hi), type(nan), type(pinf), type(ninf)):
            lo, hi, nan, pinf, ninf = self._compact(lo, hi, nan, pinf, ninf)
        convert = arrays.floats if dtype.is_float else arrays.integers
        self.lo: Array = convert(lo)
        self.hi: Array = convert(hi)
        self.nan: Array = nan if type(nan) is np.ndarray else (YES if nan else NO)
        self.pinf: Array = pinf if type(pinf) is np.ndarray else (YES if pinf else NO)
        self.ninf: Array = ninf if type(ninf) is np.ndarray else (YES if ninf else NO)
        # A flag that is still an array is set somewhere.
        self.is_finite = self.nan is NO and self.pinf is NO and self.ninf is NO
        self._is_constant: bool | None = None
        self._key: Hashable = None

    def _compact(self, *fields: Array) -> Sequence[Array]:
        if any(np.size(field) == 0 for field in fields):
            return 0, 0, NO, NO, NO
        compact = [arrays.squeezed(field) for field in fields]
        layout = np.broadcast_shapes(*(field.shape for field in compact if arrays.varies(field)))
        if excess := arrays.excess_axes(layout):
            return self._compact(*_merged(compact, excess, len(layout)))
        self.layout = layout
        return compact

    @staticmethod
    def anything(dtype: DType) -> Range:
        special = dtype.is_float
        return Range(dtype, dtype.min, dtype.max, nan=special, pinf=special, ninf=special)

    @staticmethod
    def empty(dtype: DType) -> Range:
        """No value at all, as under conditions that contradict each other."""
        return Range(dtype, *_crossed(dtype), whole=True)

    @staticmethod
    def finite(dtype: DType) -> Range:
        return Range(dtype, dtype.min, dtype.max)

    @staticmethod
    def exactly(dtype: DType, values: Array) -> Range:
        """A constant: a scalar or an array of values that the dtype can hold."""
        if not dtype.is_float:
            return Range(dtype, values, values)
        values = arrays.floats(values)
        is_finite = np.isfinite(values)
        return Range(
            dtype,
            pick(is_finite, values, INF),
            pick(is_finite, values, -INF),
            nan=values != values,
            pinf=values == INF,
            ninf=values == -INF,
            whole=everywhere((np.floor(values) == values) | ~is_finite),
        )

    def but(self, **changes: Any) -> Range:
        """A copy with some fields changed."""
        if changes.keys() <= _UNCHECKED_FIELDS:
            copy = Range.__new__(Range)
            # Spelled out, since every op model's arguments and results pass through here.
            copy.dtype, copy.layout, copy.whole = self.dtype, self.layout, self.whole
            copy.lo, copy.hi, copy.nan, copy.pinf, copy.ninf = (
                self.lo,
                self.hi,
                self.nan,
                self.pinf,
                self.ninf,
            )
            copy.shape = changes.get("shape", self.shape)
            copy.symbolic = changes.get("symbolic", self.symbolic)
            copy.nonzero = changes.get("nonzero", self.nonzero)
            copy.is_finite, copy._is_constant = self.is_finite, self._is_constant
            copy._key = self._key if copy.nonzero is self.nonzero and copy.symbolic is self.symbolic else None
            return copy
        fields = {name: getattr(self, name) for name in _FIELDS}
        return Range(**(fields | changes))

    @property
    def key(self) -> Hashable:
        """Equal only for equal ranges, whatever their shapes, for as long as both live."""
        if self._key is None:
            fields = map(arrays.key_of, self._fields[: 2 if self.is_finite else None])
            self._key = (self.dtype.name, self.nonzero, self.whole, self.symbolic, *fields)
        return self._key

    # Flags, one for each position.

    @property
    def has_finite(self) -> Array:
        found = self.lo <= self.hi
        return (YES if found else NO) if type(found) is bool else found

    @property
    def has_value(self) -> Array:
        return self.has_finite | self.has_nonfinite

    @property
    def inf(self) -> Array:
        return NO if self.is_finite else self.pinf | self.ninf

    @property
    def has_nonfinite(self) -> Array:
        return NO if self.is_finite else self.nan | self.pinf | self.ninf

    @property
    def has_zero(self) -> Array:
        return NO if self.nonzero else (self.lo <= 0) & (self.hi >= 0) & YES

    @property
    def has_nonzero(self) -> Array:
        """Whether it can count as true. NaN does."""
        return (self.lo < 0) | (self.hi > 0) | self.has_nonfinite

    @property
    def has_positive(self) -> Array:
        return (self.hi > 0) | self.pinf

    @property
    def has_negative(self) -> Array:
        return (self.lo < 0) | self.ninf

    def contains(self, value: float) -> Array:
        if math.isfinite(value):
            return self.has_zero if value == 0 else (self.lo <= value) & (self.hi >= value) & YES
        return self.nan if math.isnan(value) else (self.pinf if value > 0 else self.ninf)

    def is_only(self, value: float) -> Array:
        if math.isfinite(value):
            return (self.lo == value) & (self.hi == value) & arrays.negate(self.has_nonfinite)
        if self.is_finite:
            return NO
        count = self.nan * 1 + self.pinf * 1 + self.ninf * 1
        return ~self.has_finite & self.contains(value) & (count == 1)

    # Bounds, one for each position.

    @property
    def bottom(self) -> Array:
        """The lower bound with the infinities counted in."""
        return pick(self.ninf, -INF, self.lo) if anywhere(self.ninf) else self.lo

    @property
    def top(self) -> Array:
        return pick(self.pinf, INF, self.hi) if anywhere(self.pinf) else self.hi

    @property
    def magnitude(self) -> Array:
        """The greatest finite absolute value, or 0 where there is none."""
        if not self.dtype.is_float:
            return greatest(-arrays.unbounded(self.lo), self.hi, 0)
        return greatest(-self.lo, self.hi, np.float64(0))

    # The tensor as a whole.

    @property
    def min(self) -> Any:
        return arrays.lowest(self.lo)

    @property
    def max(self) -> Any:
        return arrays.highest(self.hi)

    @property
    def is_empty(self) -> bool:
        return not anywhere(self.has_value)

    @property
    def is_nonnegative(self) -> bool:
        """Whether nothing but NaN can be less than 0."""
        return not anywhere(self.has_negative)

    @property
    def is_constant(self) -> bool:
        """Whether each position has exactly one value."""
        if self._is_constant is None:
            self._is_constant = self._has_single_values()
        return self._is_constant

    def _has_single_values(self) -> bool:
        if self.dtype.kind == "complex":
            return False
        if self.is_finite:
            return everywhere(self.lo == self.hi)
        options = self.has_finite * 1 + self.nan * 1 + self.pinf * 1 + self.ninf * 1
        return everywhere((options == 1) & (self.lo >= self.hi))

    @property
    def values(self) -> Array:
        """The values of a constant."""
        if self.is_finite:
            return self.lo
        return pick(self.nan, np.nan, pick(self.pinf, INF, self.bottom))

    @property
    def value(self) -> Any | None:
        """The one value that all elements have, if there is one."""
        return self.values if not self.layout and self.is_constant else None

    # Positions.

    def rearranged(self, move: Callable[[Any], Array]) -> Range:
        """Move the positions about. `move` gets arrays of the tensor's rank, with 1 for uniform axes."""
        if not self.layout:
            return self
        rank = len(self.shape)
        moved = [
            move(arrays.with_rank(field, rank)) if arrays.varies(field) else field for field in self._fields
        ]
        return self._with_fields(moved)

    def merged(self, axes: Iterable[int] | None = None) -> Range:
        """Forget how the range varies along some axes of its shape, or along all of them."""
        if not self.layout:
            return self
        rank = max(len(self.shape), len(self.layout))
        return self._with_fields(_merged(self._fields, range(rank) if axes is None else axes, rank))

    def only_where(self, condition: Array) -> Range:
        """The range with no values at all at the other positions, ready to be joined."""
        no_lo, no_hi = _crossed(self.dtype)
        return self._with_fields(
            [pick(condition, self.lo, no_lo), pick(condition, self.hi, no_hi)]
            + [flag & condition for flag in (self.nan, self.pinf, self.ninf)]
        )

    @property
    def _fields(self) -> tuple[Array, ...]:
        return self.lo, self.hi, self.nan, self.pinf, self.ninf

    def _with_fields(self, fields: Sequence[Array]) -> Range:
        lo, hi, nan, pinf, ninf = fields
        return Range(
            self.dtype, lo, hi, nan=nan, pinf=pinf, ninf=ninf,
            nonzero=self.nonzero, whole=self.whole, symbolic=self.symbolic, shape=self.shape,
        )  # fmt: skip

    def __repr__(self) -> str:
        flags = {"nan": self.nan, "+inf": self.pinf, "-inf": self.ninf, "nonzero": self.nonzero}
        extras = "".join(f" {name}" for name, flag in flags.items() if anywhere(flag))
        varying = f" varying over {self.layout}" if self.layout else ""
        bounds = f"[{self.min}, {self.max}]" if anywhere(self.has_finite) else "[]"
        return f"<{self.dtype} {bounds}{extras}{varying}>"


_UNCHECKED_FIELDS = {"shape", "symbolic", "nonzero"}
_FIELDS = ("dtype", "lo", "hi", "nan", "pinf", "ninf", "whole", *_UNCHECKED_FIELDS)


def _crossed(dtype: DType) -> tuple[Array, Array]:
    """The bounds of a position without finite values."""
    return (INF, -INF) if dtype.is_float else (dtype.max, dtype.min)


def _all_whole(r: Range) -> bool:
    return r.whole or not anywhere(r.has_finite)


def _tightened(dtype: DType, lo: Array, hi: Array, nonzero: bool, whole: bool) -> tuple[Array, Array]:
    """Bounds moved in to the nearest values that the flags allow, and crossed where none is left."""
    if whole and dtype.is_float:
        lo, hi = np.ceil(lo), np.floor(hi)
    if nonzero:
        step = 1 if whole else dtype.smallest
        lo, hi = pick(lo == 0, step, lo), pick(hi == 0, -step, hi)
    if anywhere(empty := lo > hi):
        no_lo, no_hi = _crossed(dtype)
        lo, hi = pick(empty, no_lo, lo), pick(empty, no_hi, hi)
    return lo, hi


def _common_bounds(a: Range, b: Range) -> tuple[Array, Array]:
    lo, hi = greatest(a.lo, b.lo), least(a.hi, b.hi)
    return _tightened(a.dtype, lo, hi, a.nonzero or b.nonzero, a.whole or b.whole)


def _merged(fields: Sequence[Array], axes: Iterable[int], rank: int) -> list[Array]:
    along = tuple(axes)
    merges: tuple[Any, ...] = (np.min, np.max, np.any, np.any, np.any)
    return [
        merge(arrays.with_rank(field, rank), axis=along, keepdims=True) if arrays.varies(field) else field
        for merge, field in zip(merges, fields, strict=True)
    ]


def aligned(*ranges: Range) -> Sequence[Range]:
    """The ranges, merged just enough that combining them by position stays under the cap."""
    layouts = [each.layout for each in ranges if each.layout]
    if len(layouts) < 2:
        return ranges
    excess = arrays.excess_axes(np.broadcast_shapes(*layouts))
    if not excess:
        return ranges
    return [each.merged(axis for axis in excess if -axis <= len(each.layout)) for each in ranges]


def union(first: Range, *others: Range) -> Range:
    """The values that are in any of the ranges, position by position."""
    for other in others:
        a, b = aligned(first, other)
        first = Range(
            a.dtype, least(a.lo, b.lo), greatest(a.hi, b.hi),
            nan=a.nan | b.nan, pinf=a.pinf | b.pinf, ninf=a.ninf | b.ninf,
            nonzero=not (anywhere(a.has_zero) or anywhere(b.has_zero)),
            whole=_all_whole(a) and _all_whole(b), symbolic=symbolic_union(a, b), shape=a.shape,
        )  # fmt: skip
    return first


def choose(condition: Array, if_true: Range, if_false: Range) -> Range:
    """One range where a known condition holds, and the other elsewhere."""
    if not arrays.varies(condition):
        return if_true if condition else if_false
    lo, hi, nan, pinf, ninf = (
        pick(condition, a, b) for a, b in zip(if_true._fields, if_false._fields, strict=True)
    )
    return Range(
        if_true.dtype, lo, hi, nan=nan, pinf=pinf, ninf=ninf,
        nonzero=not (anywhere(if_true.has_zero) or anywhere(if_false.has_zero)),
        whole=if_true.whole and if_false.whole,
        symbolic=symbolic_union(if_true, if_false), shape=if_true.shape,
    )  # fmt: skip


def intersection(a: Range, b: Range) -> Range:
    """The values that are in both ranges. A position where they share none is empty."""
    a, b = aligned(a, b)
    return Range(
        a.dtype, *_common_bounds(a, b), nan=a.nan & b.nan, pinf=a.pinf & b.pinf, ninf=a.ninf & b.ninf,
        nonzero=a.nonzero or b.nonzero, whole=a.whole or b.whole,
        symbolic=a.symbolic or b.symbolic, shape=a.shape,
    )  # fmt: skip


def intersection_or_nearest(a: Range, b: Range) -> Range:
    """The intersection, with a stand-in at each empty position of an integer or bool range.

    Such a position cannot occur, so any value is sound. It gets the value of `a` that is nearest to `b`,
    which keeps to the condition that `a` states: with `a` as `n > 0` and `b` as 0, it is 1.
    This is for code that reads bounds as numbers. It is no lattice operation.
    """
    both = intersection(a, b)
    if a.dtype.is_float or everywhere(both.has_finite):
        return both
    a, b = aligned(a, b)
    # Where `a` is empty itself, what `b` allows will have to do.
    start = arrays.clip(b.lo, pick(a.has_finite, a.lo, a.dtype.min), pick(a.has_finite, a.hi, a.dtype.max))
    if both.nonzero:
        start = pick(start == 0, pick(a.hi > 0, 1, pick(a.lo < 0, -1, 0)), start)
    lo, hi = pick(both.has_finite, both.lo, start), pick(both.has_finite, both.hi, start)
    return both.but(lo=lo, hi=hi, nonzero=both.nonzero and not anywhere((lo == 0) & (hi == 0)))


def overlap(a: Range, b: Range) -> Array:
    """Where the two ranges have a value in common, and so their intersection is not empty."""
    lo, hi = _common_bounds(a, b)
    return ((lo <= hi) & YES) | (a.nan & b.nan) | (a.pinf & b.pinf) | (a.ninf & b.ninf)


def is_within(inner: Range, outer: Range) -> bool:
    """Whether every value of `inner` is a value of `outer`. Only `whole` says that values are whole."""
    inner, outer = aligned(inner, outer)
    lo, hi = _tightened(inner.dtype, inner.lo, inner.hi, inner.nonzero, inner.whole)
    escapes = (
        ((lo <= hi) & ((lo < outer.lo) | (hi > outer.hi)))
        | (inner.nan & ~outer.nan)
        | (inner.pinf & ~outer.pinf)
        | (inner.ninf & ~outer.ninf)
        | (inner.has_zero & ~outer.has_zero)
    )
    return not anywhere(escapes) and (_all_whole(inner) or not outer.whole)


def symbolic_bounds(x: Range) -> Symbolic:
    """Bounds on an integer range in terms of sizes, or else its numbers."""
    return x.symbolic or (x.min, x.max)


def symbolic_union(a: Range, b: Range) -> Symbolic | None:
    if a.symbolic == b.symbolic:
        return a.symbolic
    if a.dtype.is_float:
        return None
    if a.is_empty or b.is_empty:
        return b.symbolic if a.is_empty else a.symbolic
    (a_lo, a_hi), (b_lo, b_hi) = symbolic_bounds(a), symbolic_bounds(b)
    hi = _larger(a_hi, b_hi)
    return None if hi is None else (a_lo if a_lo == b_lo else min(a.min, b.min), hi)


def _larger(a: Size, b: Size) -> Size | None:
    gap = a - b
    if isinstance(gap, int):
        return a if gap >= 0 else b
    return a if gap.is_nonnegative else b if gap.is_nonpositive else None
