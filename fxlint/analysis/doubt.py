"""When a likely range overstates what occurs, so that its passing a limit is no evidence."""

from __future__ import annotations

from fxlint.analysis import lanes
from fxlint.analysis.context import Run
from fxlint.analysis.dominance import RangeOf, quotient_parts
from fxlint.analysis.segments import segments_of
from fxlint.analysis.values import Doubt, Event, Fact, Value, number_in, unmoved
from fxlint.domain.arrays import highest
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range

_STRETCHING = {
    Hazard.ZERO_DIVISOR,
    Hazard.OVERFLOW,
    Hazard.WRAP,
    Hazard.BAD_CAST,
    Hazard.STALL,
    Hazard.UNINITIALIZED,
}


_BOUNDED = {"sin", "cos", "remainder", "argmax", "argmin", "_softmax", "_safe_softmax"}


_SMALL_ENOUGH_TO_BE_MEANT = 2.0**62


_ORDERED = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk"}


def doubt_from(value: Value, range_of: RangeOf) -> Doubt:
    """How much an op overstates its likely range by taking related operands to be independent."""
    name = value.name
    if (scatter := segments_of(value)) and scatter.reduce == "sum" and not scatter.index.fact.is_constant:
        # Terms of both signs would have to be at their largest, agree in sign, and all land in one slot.
        return Doubt.SIZE if value.dtype.is_float and range_of(scatter.source).min < 0 else Doubt.NONE
    if name.lstrip("_").startswith("linalg_") and name not in ("linalg_vector_norm", "linalg_cross"):
        return (
            Doubt.SIZE
        )  # A factor's entries have structure, such as a positive diagonal, that a range lacks.
    if name == "cumsum" and range_of(value.args[0]).whole and range_of(value.args[0]).max > 1:
        return Doubt.EDGES  # Offsets made from counts, which share out one total.
    if name not in ("add", "sub", "div", "mul", "remainder", "floor_divide") or len(value.inputs) != 2:
        return Doubt.NONE
    a, b = value.inputs
    # Two elements of one tensor are as good as independent, unless it is in order.
    are_peers = unmoved(a) is unmoved(b) and unmoved(a).name not in _ORDERED and name in ("add", "sub")
    if not a.origins & b.origins or are_peers:
        return Doubt.NONE
    if name == "sub":
        centre = unmoved(b)
        return Doubt.NONE if centre.name == "mean" and centre.first is a else Doubt.EDGES
    if name == "add":
        pulls_back = any(
            number_in(x) is None and range_of(x).max <= 0 < range_of(y).max for x, y in ((a, b), (b, a))
        )
        return Doubt.EDGES if pulls_back else Doubt.NONE
    if name == "mul" and quotient_parts(value, lanes.own_lane(value)) is None:
        return Doubt.NONE
    return Doubt.SIZE


def is_blown_up(likely: Run, event: Event | None) -> bool:
    """Whether the range was stretched by a hazard, so that passing further limits would say nothing new."""
    hazards = {flag.hazard for flag in likely.call.flags}
    return bool(hazards & _STRETCHING) or (
        event is not None and event.hazard in (Hazard.POLE, Hazard.INEXACT)
    )


def confidence(
    value: Value, given: list[Fact], likely: Range, proven: Range, own: Doubt, is_anchored: bool
) -> tuple[Doubt, bool]:
    sources = given[:1] if value.is_movement else given
    doubt, vague = max([own, *(each.doubt for each in sources)]), any(each.vague for each in sources)
    if value.name in ("where", "masked_fill", "constant_pad_nd") and _has_sentinel(value):
        doubt = max(doubt, Doubt.EDGES)
    if not (doubt or vague):
        return doubt, vague
    if (
        likely.dtype.kind == "bool"
        or (is_anchored and value.name not in ("sub", "sum"))
        or _levels_off(value, proven)
    ):
        return Doubt.NONE, False
    return doubt, vague


def _levels_off(value: Value, proven: Range) -> bool:
    """Whether the op sets both ends of its range itself, whatever it is given."""
    saturates = value.model is not None and value.model.saturates and value.is_pointwise
    if value.name not in _BOUNDED and not (saturates and value.name not in ("where", "masked_fill")):
        return False
    dtype = proven.dtype
    return bool(
        highest(proven.magnitude) < min(dtype.max, _SMALL_ENOUGH_TO_BE_MEANT if dtype.is_float else dtype.max)
    )


def _has_sentinel(value: Value) -> bool:
    """Whether a marker such as -100 joins ordinary integers, leaving a stretch between that never occurs."""
    if value.dtype.kind != "int":
        return False
    parts = value.args[1:3] if value.name == "where" else (value.args[0], value.argument(2, "value", 0))
    markers = [marker for part in parts if (marker := number_in(part)) is not None]
    others = [part.fact.likely for part in parts if isinstance(part, Value) and number_in(part) is None]
    return any(marker < other.min - 1 or marker > other.max + 1 for marker in markers for other in others)
