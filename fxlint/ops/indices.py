"""The check that an index stays on its axis."""

from __future__ import annotations

from fxlint.domain.arrays import NO, YES, anywhere
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Size
from fxlint.ops.call import Call


def check_index(op: Call, index: Range, length: Size, operand: int, *, negative_ok: bool) -> None:
    """Flag an index that can leave an axis of this length.

    A proof must hold for the shortest that the axis can be. Otherwise only passing the longest is
    evidence. The flag's limit is the last valid index on the side passed, in terms of sizes if need be.
    """
    if 0 in index.shape:
        return
    shortest, longest = op.span(length)
    first, last = -length if negative_ok else 0, length - 1
    assumed = shortest if op.proving else longest
    over = (index.hi >= assumed) & YES
    under = (index.lo < (-assumed if negative_ok else 0)) & YES
    certain = ((index.lo >= longest) | (index.hi < (-longest if negative_ok else 0))) & YES
    if index.symbolic:
        low, high = index.symbolic
        if op.is_at_most(high, last):
            over = NO
        elif op.is_at_most(length, high):
            over = (index.hi >= shortest) & YES
        if op.is_at_most(first, low):
            under = NO
        if op.is_at_most(length, low):
            certain = YES
    upward = anywhere(over)
    op.flag(
        Hazard.BAD_INDEX, over | under, certain, operand, raises=True,
        reach=index.max if upward else index.min, limit=last if upward else first,
        symbolic_reach=index.symbolic[upward] if index.symbolic else None,
    )  # fmt: skip
