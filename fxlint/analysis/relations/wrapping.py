"""How large an integer expression would get if it did not wrap."""

from __future__ import annotations

from collections.abc import Mapping

import sympy

from fxlint.analysis.ir import Alarm, Value
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import symbolic_bounds
from fxlint.domain.sizes import Size, first_size_past


def symbolic_reach(alarm: Alarm) -> Size | None:
    """The bound, in terms of sizes, that passes a limit.

    In `row * N + col` the product is the first op that can wrap, but the sum wraps at a smaller N.
    """
    reach, value = alarm.flag.symbolic_reach, alarm.value
    while (
        alarm.hazard is Hazard.WRAP
        and reach is not None
        and len(value.users) == 1
        and _is_plain_sum(total := value.users[0], value)
    ):
        other = total.args[1] if total.args[0] is value else total.args[0]
        reach = sympy.expand(
            reach + (symbolic_bounds(other.fact.likely)[1] if isinstance(other, Value) else other)
        )
        value = total
    return reach


def _is_plain_sum(total: Value, term: Value) -> bool:
    is_sum = total.name == "add" and not total.kwargs and total.args[0] is not total.args[1]
    return is_sum and total.dtype is term.dtype


def first_sizes(alarm: Alarm, dims: Mapping[str, tuple[int, int]]) -> dict[str, int] | None:
    """The values of the named sizes from which an alarm's limit is passed."""
    reach, limit = symbolic_reach(alarm), alarm.flag.limit
    return first_size_past(reach, limit, dims) if reach is not None and isinstance(limit, int) else None
