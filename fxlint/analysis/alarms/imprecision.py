"""When a likely range overstates what occurs, so that its passing a limit is no evidence."""

from __future__ import annotations

from fxlint.analysis import index_maps
from fxlint.analysis.context import Run
from fxlint.analysis.ir import Alarm, Fact, Imprecision, Value, number_in, unmoved
from fxlint.analysis.relations.expectations import ordered_difference
from fxlint.analysis.relations.order import RangeOf, quotient_parts
from fxlint.analysis.relations.segments import segments_of
from fxlint.domain.arrays import highest
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range

_STRETCHING = {Hazard.ZERO_DIVISOR, Hazard.OVERFLOW, Hazard.STALL}
_SCRAMBLING = {Hazard.WRAP, Hazard.BAD_CAST, Hazard.UNINITIALIZED}
_GIVE_POSITIONS = {"fxlint::one_hot", "nonzero", "argmax", "argmin", "bincount"}
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot"}
_SHIFTS = {"add", "sub", "rsub", "log", "log2", "log10", "cos", "sin", "lerp"}
_BOUNDED = {"sin", "cos", "remainder", "_softmax", "_safe_softmax"}


_SMALL_ENOUGH_TO_BE_MEANT = 2.0**62
_ROUNDS_THAT_COMPOUND = 8


_ORDERED = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk"}


def imprecision_from(value: Value, range_of: RangeOf, has_relation: bool) -> Imprecision:
    """How an op overstates its likely range by taking related operands to be independent."""
    name = value.name
    if value.info.is_derivative:
        return Imprecision.NONE
    if (scatter := segments_of(value)) and scatter.reduce == "sum" and not scatter.index.fact.is_constant:
        # Terms of both signs would have to be at their largest, agree in sign, and all land in one slot.
        is_signed = value.dtype.is_float and range_of(scatter.source).min < 0
        return Imprecision.ENDS | Imprecision.SIZE if is_signed else Imprecision.NONE
    if name.lstrip("_").startswith("linalg_") and name not in ("linalg_vector_norm", "linalg_cross"):
        return Imprecision.ALL  # A factor has structure, such as a positive diagonal, that a range lacks.
    if name == "bincount" or (
        name == "cumsum" and range_of(value.args[0]).whole and range_of(value.args[0]).max > 1
    ):
        return Imprecision.ENDS  # Counts share out one total, so they cannot all be at their largest.
    if len(value.inputs) != 2:
        return Imprecision.NONE
    a, b = value.inputs
    if (
        name in _PRODUCTS
        and all(range_of(each).min < 0 for each in (a, b))
        and (_leads_to(a, b) or _leads_to(b, a))
    ):
        return Imprecision.SIGN  # A quadratic form, perhaps, such as `x @ x` or `x * (x @ precision)`.
    if not a.origins & b.origins:
        return Imprecision.NONE
    if value.round >= _ROUNDS_THAT_COMPOUND and value.dtype.is_float:
        return (
            Imprecision.SIZE
        )  # What a product of related factors overstates grows with each round of a loop.
    if name in ("add", "sub"):
        return (
            Imprecision.SIGN | Imprecision.ENDS
            if _can_cancel(value, range_of, has_relation)
            else Imprecision.NONE
        )
    divides = name in ("div", "remainder", "floor_divide") or quotient_parts(
        value, index_maps.identity_map(value)
    )
    return Imprecision.ENDS | Imprecision.SIZE if divides and not has_relation else Imprecision.NONE


def _leads_to(factor: Value, other: Value, depth: int = 3) -> bool:
    """Whether a factor is the other one, or goes into it by matrix products."""
    factor, other = _whole(factor), _whole(other)
    is_linear = other.name in _PRODUCTS and bool(depth)
    return factor is other or (is_linear and any(_leads_to(factor, each, depth - 1) for each in other.inputs))


def _whole(value: Value) -> Value:
    """The value that this one is a view of in full. Two slices of one tensor are different things."""
    while value.first and (value.name in index_maps.VIEWS or value.is_cast):
        value = value.first
    return value


def _can_cancel(value: Value, range_of: RangeOf, has_relation: bool) -> bool:
    """Whether the related terms of a sum pull against each other in a way that no relation describes."""
    a, b = value.inputs
    if unmoved(a) is unmoved(b):
        # Two elements of one tensor are as good as independent, unless it is in order.
        return unmoved(a).name in _ORDERED and value.name == "sub" and not ordered_difference(value, range_of)
    if has_relation:
        return False
    if value.name == "sub":
        return not (unmoved(b).name == "mean" and unmoved(b).first is a)
    return any(range_of(x).max <= 0 < range_of(y).max for x, y in ((a, b), (b, a)))


def stretched_by(likely: Run, alarm: Alarm | None) -> Imprecision:
    """A range that a hazard has stretched says nothing new by passing further limits."""
    hazards = {flag.hazard for flag in likely.call.flags}
    if hazards & _SCRAMBLING:
        return Imprecision.ALL
    is_stretched = hazards & _STRETCHING or (
        alarm is not None and alarm.hazard in (Hazard.POLE, Hazard.INEXACT)
    )
    return Imprecision.ENDS | Imprecision.SIZE if is_stretched else Imprecision.NONE


def confidence(
    value: Value, given: list[Fact], likely: Range, proven: Range, own: Imprecision, is_anchored: bool
) -> tuple[Imprecision, bool]:
    """The doubt about a result, and whether it is vague. An anchored one owes its range to a relation."""
    sources = [fact for each, fact in zip(value.inputs, given, strict=True) if _sets_the_range(each, value)]
    imprecision, is_unconstrained = Imprecision.NONE, any(each.is_unconstrained for each in sources)
    for each in sources:
        imprecision |= each.imprecision
    if value.name in ("where", "masked_fill", "constant_pad_nd") and _has_sentinel(value):
        imprecision |= Imprecision.SIGN | Imprecision.ENDS
    if not (imprecision or is_unconstrained):
        return own, False
    if (
        likely.dtype.kind == "bool"
        or (is_anchored and value.name not in ("sub", "sum"))
        or _levels_off(value, proven)
    ):
        return own, False
    if imprecision & (Imprecision.ENDS | Imprecision.SIZE) and value.name in _SHIFTS:
        imprecision |= Imprecision.SIGN  # `1 - ratio` is negative only if the ratio gets as far as 1.
    if imprecision & Imprecision.SIGN and _turns_round(value):
        imprecision |= Imprecision.ENDS  # `exp(-form)` overflows only if the form gets negative.
    return imprecision | own, is_unconstrained


def _sets_the_range(operand: Value, value: Value) -> bool:
    """False for an index or a label, which only says where the other operands go."""
    if value.name in _GIVE_POSITIONS or (value.position == 1 and value.dtype.kind == "int"):
        return False
    if value.is_movement:
        return operand is value.first
    return operand.dtype.is_float or value.is_pointwise or not value.dtype.is_float or operand is value.first


def _turns_round(value: Value) -> bool:
    scales = value.name in ("mul", "div") and any((number_in(arg) or 0) < 0 for arg in value.args[:2])
    return scales or value.name in ("neg", "sub", "rsub")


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
