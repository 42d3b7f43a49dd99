"""What an op model is told about one call, and what it reports back besides its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import sympy

from fxlint.domain import sizes
from fxlint.domain.arrays import NO, Array, anywhere, clip, floats, greatest, least, pick
from fxlint.domain.dtypes import DType
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, Symbolic
from fxlint.domain.sizes import Shape, Size, Span

AxisMap = tuple[tuple[int, ...] | None, ...]
"""For each axis of an argument, the axes of the result that it lands in; None if it is mixed away."""


class Result(NamedTuple):
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Flag:
    """A hazard that a call can run into."""

    hazard: Hazard
    certain: Array
    """The positions at which it happens for every value in the arguments' ranges."""
    operand: int
    """The position of the argument at fault."""
    raises: bool = False
    reach: Any = None
    """The value that passes the limit, as a number and, if known, in terms of sizes."""
    limit: Any = None
    symbolic_reach: Size | None = None


@dataclass(frozen=True)
class Proposal:
    """A special value that an op gives for a reason of its own."""

    value: float
    text: str
    unfillable: tuple[int, ...]
    segments_of: Range | None = None
    is_underflow: bool = False
    onset: float | None = None


@dataclass
class Call:
    """One evaluation of an op model: over proven ranges, likely ranges, or special values."""

    name: str
    results: Sequence[Result | None]
    span_of_symbol: Callable[[sympy.Symbol], Span]
    proving: bool
    """Whether the result must hold whatever the kernel's rounding errors are."""
    may_overflow: bool = True
    """False where wide sums and products are assumed to stay finite."""
    relational_bound: tuple[Array, Array] | None = None
    """Bounds on the first result that follow from a relation between the arguments."""
    matmul_precision: str = "ieee"
    """What a float32 matrix product may round its factors to."""
    flags: list[Flag] = field(default_factory=list)
    checks: list[Hazard] = field(default_factory=list)
    """The hazards that the model looked for, found or not."""
    axis_maps: dict[int, AxisMap] = field(default_factory=dict)
    proposals: list[Proposal] = field(default_factory=list)
    spills: list[Array] = field(default_factory=list)
    """Where a step inside the kernel can overflow on likely ranges."""

    @property
    def dtype(self) -> DType:
        return next(result for result in self.results if result).dtype

    @property
    def shape(self) -> Shape:
        return next(result for result in self.results if result).shape

    def step(self, dtype: DType | None = None, *, quiet: bool = False) -> Call:
        """A call for one step inside a fused op, by default in the dtype that kernels compute in.

        Its hazards count as this call's unless it is `quiet`. Its axis maps and special values never do.
        """
        inner = replace(
            self,
            results=[Result(dtype or self.dtype.opmath, self.shape)],
            relational_bound=None,
            axis_maps={},
            proposals=[],
        )
        if quiet:
            inner.flags, inner.checks = [], []
        return inner

    # Sizes.

    def span(self, size: Size) -> Span:
        """The least and the greatest value of a size."""
        if isinstance(size, int):
            return size, size
        low, high = sizes.span_of(size, self.span_of_symbol)
        return max(low, 0), min(high, sizes.MAX_SIZE)

    def count(self, x: Range, axes: Iterable[int] | None = None) -> Span:
        """How many elements `x` has along some axes, or along all."""
        lengths = x.shape if axes is None else [x.shape[axis] for axis in axes]
        spans = [self.span(length) for length in lengths]
        return math.prod(low for low, _ in spans), min(math.prod(high for _, high in spans), sizes.MAX_SIZE)

    def is_at_most(self, small: Size, large: Size) -> bool:
        return sizes.is_at_most(small, large, self.span_of_symbol)

    # What the op does with axes. A special value that cannot fill an axis needs this to get through.

    def map_axes(self, x: Range, axis_map: Iterable[tuple[int, ...] | None]) -> None:
        self.axis_maps[id(x)] = tuple(axis_map)

    def reduces(self, x: Range, dim: int | Sequence[int] | None, keepdim: bool = False) -> tuple[int, ...]:
        """Declare a reduction of `x`, and get its axes counted from the left. No `dim` means all."""
        rank = len(x.shape)
        dims = [dim] if isinstance(dim, int) else dim
        axes = tuple(sorted({axis % rank for axis in dims} if dims and rank else range(rank)))
        kept = [axis for axis in range(rank) if keepdim or axis not in axes]
        self.map_axes(x, (None if axis in axes else (kept.index(axis),) for axis in range(rank)))
        return axes

    def mixes(self, x: Range, dim: int | Sequence[int] | None) -> tuple[int, ...]:
        """Declare that each result depends on all of `x` along some axes, which stay in place."""
        return self.reduces(x, dim, keepdim=True)

    # Hazards and special values.

    def flag(
        self, hazard: Hazard, possible: Array, certain: Array = NO, operand: int = 0, **more: Any
    ) -> None:
        self.checks.append(hazard)
        if anywhere(possible):
            self.flags.append(Flag(hazard, certain & possible, operand, **more))

    def spill(self, where: Array) -> Array:
        """Declare where a step inside the kernel overflows, and get where the result must allow for it.

        Such bounds are too coarse for a warning, so on likely ranges they only lift the overflow assumption.
        """
        if not self.proving and anywhere(where):
            self.spills.append(where)
        return where & (self.proving and self.may_overflow)

    def propose(
        self, value: float, text: str, unfillable: Iterable[int] = (), segments_of: Range | None = None
    ) -> None:
        """Name a value that the result takes for a reason, and the axes that it cannot fill.

        It is dropped if it lies outside the likely range. `segments_of` is the index of a scatter,
        for the value of a slot that the index never points to.
        """
        self.proposals.append(Proposal(value, text, tuple(unfillable), segments_of))

    def propose_saturation(
        self, value: float, onset: float, text: str, unfillable: Iterable[int] = ()
    ) -> None:
        """Name the value once the argument, or for a softmax its spread, has passed `onset`."""
        self.proposals.append(Proposal(value, text, tuple(unfillable), onset=onset))

    def propose_underflow(
        self, text: str, unfillable: Iterable[int] = (), onset: float | None = None
    ) -> None:
        """Name a 0 that stands for a number too small for the dtype."""
        self.proposals.append(Proposal(0, text, tuple(unfillable), is_underflow=True, onset=onset))

    # Building results.

    def floats(
        self,
        lo: Array,
        hi: Array,
        *,
        nan: Array = NO,
        pinf: Array = NO,
        ninf: Array = NO,
        ulps: float = 0,
        error: Array = 0.0,
        limits: tuple[float, float] | None = None,
        whole: bool = False,
        nonzero: bool = False,
        explosive: bool = False,
    ) -> Range:
        """Round real bounds on what the finite arguments give, and flag any overflow.

        `lo > hi` marks a position without a finite result. `ulps` (relative, in the dtype that the
        kernel computes in) and `error` (absolute) bound the kernel's error; they widen proofs only.
        `limits` are bounds that hold in spite of that error. An `explosive` op, such as exp, is never
        assumed to stay finite. The flags are for the NaN and inf that do not come from overflow.
        """
        dtype = self.dtype
        lo, hi = floats(lo), floats(hi)
        empty = lo > hi
        lo, hi = pick(lo != lo, -INF, lo), pick(hi != hi, INF, hi)
        if self.proving:
            if ulps:
                lo, hi = -_raised(-lo, ulps, dtype.opmath), _raised(hi, ulps, dtype.opmath)
            lo, hi = greatest(lo - error, -INF), least(hi + error, INF)
        for bounds in (limits, self.relational_bound):
            if bounds:
                lo, hi = clip(lo, *bounds), clip(hi, *bounds)
        reach = (lo, hi)
        lo, hi = dtype.round(lo), dtype.round(hi)
        over, under = (hi > dtype.max) & ~empty, (lo < dtype.min) & ~empty
        if self.may_overflow or explosive or dtype.is_narrow:
            beyond = (lo > dtype.max) | (hi < dtype.min)
            if anywhere(over | under):
                farthest = np.max(reach[1]) if anywhere(over) else np.min(reach[0])
                self.flag(Hazard.OVERFLOW, over | under, beyond, reach=farthest, limit=dtype.max)
            elif explosive or dtype.is_narrow:
                self.checks.append(Hazard.OVERFLOW)
            pinf, ninf, empty = pinf | over, ninf | under, empty | beyond
        lo, hi = clip(lo, dtype.min, dtype.max), clip(hi, dtype.min, dtype.max)
        if anywhere(empty):
            lo, hi = pick(empty, INF, lo), pick(empty, -INF, hi)
        return Range(dtype, lo, hi, nan=nan, pinf=pinf, ninf=ninf, whole=whole, nonzero=nonzero)

    def integers(self, lo: Array, hi: Array, symbolic: Symbolic | None = None) -> Range:
        """Exact bounds on an integer result, with any wrap-around flagged."""
        dtype = self.dtype
        if dtype.kind == "bool":
            return Range(dtype, ((lo > 0) | (hi < 0)) * 1, ((lo != 0) | (hi != 0)) * 1)
        if symbolic and all(isinstance(end, int) or end.is_number for end in symbolic):
            symbolic = None
        if symbolic:
            lo = greatest(lo, sizes.span_of(symbolic[0], self.span_of_symbol)[0])
            hi = least(hi, sizes.span_of(symbolic[1], self.span_of_symbol)[1])
        if self.relational_bound:
            floor, roof = self.relational_bound
            lo = greatest(lo, math.ceil(np.min(floor))) if np.isfinite(floor).all() else lo
            hi = least(hi, math.floor(np.max(roof))) if np.isfinite(roof).all() else hi
        hi = greatest(hi, lo)
        over, under = hi > dtype.max, lo < dtype.min
        wraps = over | under
        if not anywhere(wraps):
            self.checks.append(Hazard.WRAP)
            return Range(dtype, lo, hi, symbolic=symbolic)
        upward = anywhere(over)
        self.flag(
            Hazard.WRAP, wraps, (lo > dtype.max) | (hi < dtype.min),
            reach=int(np.max(hi) if upward else np.min(lo)), limit=dtype.max if upward else dtype.min,
            symbolic_reach=symbolic[1] if symbolic and upward else None,
        )  # fmt: skip
        return Range(dtype, pick(wraps, dtype.min, lo), pick(wraps, dtype.max, hi))

    def truth(self, can_be_true: Array, can_be_false: Array) -> Range:
        """The result of a test, in the call's dtype."""
        lo = pick(can_be_false, 0, 1)
        return Range(self.dtype, lo, greatest(pick(can_be_true, 1, 0), lo), whole=True)

    def positions(self, length: Size, dtype: DType | None = None) -> Range:
        """Any index into an axis of this length."""
        symbolic = None if isinstance(length, int) else (0, length - 1)
        return Range(dtype or self.dtype, 0, max(self.span(length)[1] - 1, 0), symbolic=symbolic)

    def anything(self) -> Any:
        """The result of which nothing is known, for each output."""
        ranges = [Range.anything(result.dtype) if result else None for result in self.results]
        return ranges[0] if len(ranges) == 1 else ranges


def _raised(bound: Array, ulps: float, dtype: DType) -> Array:
    """An upper bound moved up by a relative error. It keeps its sign, and 0 stays exact."""
    share = ulps * dtype.eps
    grown = bound * (1 + share) + ulps * dtype.smallest
    # Some kernels flush subnormal results to 0.
    shrunk = pick(bound > -dtype.smallest_normal, 0.0, least(bound * (1 - share), 0.0))
    return pick(bound > 0, grown, shrunk)
