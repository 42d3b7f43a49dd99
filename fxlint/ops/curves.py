"""The image of a range under a real function, in one piece or in several."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fxlint.domain.arrays import NO, Array, anywhere, clip, greatest, least, pick, varies
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range
from fxlint.ops.call import Call

Curve = Callable[[Array], Array]
Piece = tuple[Array, Sequence[Array]]
"""The positions at which a case can occur, and values among which are its extremes there."""


def image(
    op: Call,
    x: Range,
    function: Curve,
    *,
    turns: Sequence[float] = (),
    domain: tuple[float, float] = (-np.inf, np.inf),
    poles: Sequence[float] = (),
    pole_hazard: Hazard = Hazard.POLE,
    at_infinity: tuple[float, float] | None = None,
    ulps: float = 8,
    error: Array = 0.0,
    limits: tuple[Array, Array] | None = None,
    exact: Sequence[float] = (),
    whole: bool = False,
    explosive: bool = False,
) -> Range:
    """Apply a function that is monotonic between its `turns`, and NaN outside its closed `domain`.

    `poles` are the ends of the domain at which it is infinite. `at_infinity` has its values at -inf
    and +inf, where the formula does not give them. `exact` has the results that a kernel's error never
    crosses, such as the 1 of exp. The other options are those of `Call.floats`.
    """
    start, end = domain
    nan, pinf, ninf = x.nan, NO, NO
    if start > -np.inf or end < np.inf:
        below, above = x.bottom < start, x.top > end
        reach, limit = (np.min(x.bottom), start) if anywhere(below) else (np.max(x.top), end)
        always = (x.top < start) | (x.bottom > end)
        op.flag(Hazard.OUT_OF_DOMAIN, below | above, always, reach=reach, limit=limit)
        nan = nan | below | above
    for pole in poles:
        reached = x.contains(pole)
        op.flag(pole_hazard, reached, x.is_only(pole), limit=pole)
        upward = function(np.float64(pole)) > 0
        pinf, ninf = pinf | (reached & upward), ninf | (reached & ~upward)
        step_in = 1.0 if x.whole else 0.0
        if pole == start:
            start = max(x.dtype.above(pole), pole + step_in)
        else:
            end = min(x.dtype.below(pole), pole - step_in)

    first, last = greatest(x.lo, np.float64(start)), least(x.hi, np.float64(end))
    points = [first, last, *(clip(np.float64(turn), first, last) for turn in turns)]
    pieces: list[Piece] = [(first <= last, [function(point) for point in points])]

    for side, (reached, infinity) in enumerate(((x.ninf, -INF), (x.pinf, INF))):
        if anywhere(reached) and domain[0] <= infinity <= domain[1]:
            value = np.float64(at_infinity[side]) if at_infinity else function(infinity)
            pinf, ninf = pinf | (reached & (value == INF)), ninf | (reached & (value == -INF))
            if np.isfinite(value):
                pieces.append((reached, [value]))
            elif value != value:
                nan = nan | reached
                op.flag(Hazard.INVALID, reached, x.is_only(infinity))
    lo, hi = hull(*pieces)
    return op.floats(
        lo, hi, nan=nan, pinf=pinf, ninf=ninf, ulps=ulps, error=error,
        limits=not_crossing(lo, hi, exact, limits), whole=whole, explosive=explosive,
    )  # fmt: skip


def coarse_ulp(op: Call) -> float:
    """The `ulps` of one step that a 16-bit kernel rounds to its own dtype instead of to float32."""
    return op.dtype.eps / op.dtype.opmath.eps


def hull(*pieces: Piece) -> tuple[Array, Array]:
    """Bounds on the values of all cases together, with `lo > hi` where there is none."""
    lo, hi = INF, -INF
    for present, values in pieces:
        if anywhere(present):
            lo = least(lo, pick(present, least(*values), INF))
            hi = greatest(hi, pick(present, greatest(*values), -INF))
    return lo, hi


def not_crossing(
    lo: Array, hi: Array, levels: Sequence[float], limits: tuple[Array, Array] | None = None
) -> tuple[Array, Array] | None:
    """Limits that keep widened bounds on the side of each level on which the true bounds are."""
    for level in levels:
        floor, roof = limits or (-INF, INF)
        limits = greatest(floor, pick(lo >= level, level, -INF)), least(roof, pick(hi <= level, level, INF))
    return limits


def between(x: Range, low: Array = -INF, high: Array = INF) -> Range:
    """The part of a float range from `low` to `high`, both included. It keeps any NaN."""
    lo, hi = greatest(x.lo, low), least(x.hi, high)
    present = lo <= hi
    return Range(
        x.dtype, pick(present, lo, INF), pick(present, hi, -INF),
        nan=x.nan, pinf=x.pinf & (high == INF), ninf=x.ninf & (low == -INF), shape=x.shape,
    )  # fmt: skip


def or_anything(x: Range, condition: Array) -> Range:
    """`x`, except that nothing is known at some positions."""
    if not anywhere(condition):
        return x
    return Range(
        x.dtype, pick(condition, x.dtype.min, x.lo), pick(condition, x.dtype.max, x.hi),
        nan=x.nan | condition, pinf=x.pinf | condition, ninf=x.ninf | condition, shape=x.shape,
    )  # fmt: skip


def elementwise(function: Callable[[float], float]) -> Curve:
    """A function of one Python float as a function of bounds. It must take NaN and inf."""

    def apply(bound: Array) -> Array:
        if not varies(bound):
            return np.float64(function(float(bound)))
        distinct, places = np.unique(bound, return_inverse=True)
        return np.array([function(value) for value in distinct.tolist()])[places].reshape(bound.shape)

    return apply


def constant_options(tensors: int = 1) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a model that needs plain numbers after its first few tensors, where traced ones may arrive."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def apply(op: Call, *args: Any, **kwargs: Any) -> Any:
            options = [*args[tensors:], *kwargs.values()]
            if any(isinstance(option, Range) and option.value is None for option in options):
                return op.anything()
            named = {name: _plain(option) for name, option in kwargs.items()}
            return function(op, *args[:tensors], *map(_plain, args[tensors:]), **named)

        return apply

    return decorate


def _plain(option: Any) -> Any:
    return option.value if isinstance(option, Range) else option
