"""The image of a range under a real function of one argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fxlint.domain.arrays import NO, Array, anywhere, clip, greatest, least, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range
from fxlint.ops.call import Call


def image(
    op: Call,
    x: Range,
    function: Callable[[Array], Array],
    *,
    turns: Sequence[float] = (),
    domain: tuple[float, float] = (-np.inf, np.inf),
    poles: Sequence[float] = (),
    pole_hazard: Hazard = Hazard.POLE,
    at_infinity: tuple[float, float] | None = None,
    ulps: float = 8,
    error: Array = 0.0,
    limits: tuple[float, float] | None = None,
    whole: bool = False,
    explosive: bool = False,
) -> Range:
    """Apply a function that is monotonic between its `turns`, and NaN outside its closed `domain`.

    `poles` are the ends of the domain at which it is infinite. `at_infinity` has its values at -inf
    and +inf, where the formula does not give them. The other options are those of `Call.floats`.
    """
    start, end = domain
    nan, pinf, ninf = x.nan, NO, NO
    if start > -np.inf or end < np.inf:
        below, above = x.bottom < start, x.top > end
        reach, limit = (np.min(x.bottom), start) if anywhere(below) else (np.max(x.top), end)
        op.flag(Hazard.OUT_OF_DOMAIN, below | above, (x.top < start) | (x.bottom > end), reach=reach, limit=limit)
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
    values = [function(first), function(last), *(function(clip(np.float64(turn), first, last)) for turn in turns)]
    lo, hi = pick(first <= last, least(*values), INF), pick(first <= last, greatest(*values), -INF)

    for side, (reached, infinity) in enumerate(((x.ninf, -INF), (x.pinf, INF))):
        if anywhere(reached) and domain[0] <= infinity <= domain[1]:
            value = np.float64(at_infinity[side]) if at_infinity else function(infinity)
            nan, pinf, ninf = (
                nan | (reached & (value != value)), pinf | (reached & (value == INF)), ninf | (reached & (value == -INF)),
            )  # fmt: skip
            if np.isfinite(value):
                lo, hi = least(lo, pick(reached, value, INF)), greatest(hi, pick(reached, value, -INF))
            elif value != value:
                op.flag(Hazard.INVALID, reached, x.is_only(infinity))
    return op.floats(
        lo, hi, nan=nan, pinf=pinf, ninf=ninf, ulps=ulps, error=error, limits=limits, whole=whole, explosive=explosive
    )
