"""When a likely range overstates what occurs, so that its passing a limit is no evidence."""

from __future__ import annotations

from fxlint.analysis import index_maps, match
from fxlint.analysis.context import Run
from fxlint.analysis.ir import Alarm, Fact, Imprecision, Value, number_in
from fxlint.analysis.match import unmoved
from fxlint.analysis.relations.identity import difference_in_order
from fxlint.analysis.relations.normalization import quotient_parts
from fxlint.analysis.relations.registry import Known, RangeOf
from fxlint.domain.arrays import highest
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.ops.traits import Trait

_STRETCHING = {Hazard.ZERO_DIVISOR, Hazard.OVERFLOW, Hazard.STALL}
_SCRAMBLING = {Hazard.WRAP, Hazard.BAD_CAST, Hazard.UNINITIALIZED}
_SMALL_ENOUGH_TO_BE_MEANT = 2.0**62
_ROUNDS_THAT_COMPOUND = 8
_NUDGE = 0.01


def imprecision_from(value: Value, range_of: RangeOf, has_relation: bool) -> Imprecision:
    """How an op overstates its likely range by taking related operands to be independent."""
    if value.info.is_derivative:
        return Imprecision.NONE
    if value.has(Trait.FACTORIZATION):
        return Imprecision.ALL  # A factor has structure, such as a positive diagonal, that a range lacks.
    if value.name == "bincount" or (value.name == "cumsum" and _holds_counts(range_of(value.args[0]))):
        return Imprecision.ENDS  # Counts share out one total, so they cannot all be at their largest.
    scatter = match.scatter_of(value) if value.has(Trait.SCATTER) else None
    if scatter and scatter.reduce == "sum" and not scatter.index.fact.is_constant:
        # Terms of both signs would have to be at their largest, agree in sign, and all land in one slot.
        is_signed = value.dtype.is_float and Known(range_of).range_in(scatter.source).min < 0
        return Imprecision.ENDS | Imprecision.SIZE if is_signed else Imprecision.NONE
    operands = match.factors_of(value) if match.bias_of(value) else value.inputs
    if len(operands) != 2:
        return Imprecision.NONE
    a, b = operands
    is_signed = match.factors_of(value) and all(range_of(each).min < 0 for each in (a, b))
    if is_signed and value.round and not value.is_pointwise and a.origins & b.origins:
        return Imprecision.ALL  # A matrix's powers grow with its spectrum, of which a range knows nothing.
    if is_signed and (_leads_to(a, b) or _leads_to(b, a)):
        return Imprecision.SIGN  # A quadratic form, perhaps, such as `x @ x` or `x * (x @ precision)`.
    if not a.origins & b.origins:
        return Imprecision.NONE
    if value.round >= _ROUNDS_THAT_COMPOUND and value.dtype.is_float:
        return Imprecision.SIZE  # What a product of related factors overstates grows with each round.
    if value.has(Trait.ADDITION):
        if _is_covariance(value):
            return Imprecision.ENDS
        cancels = _can_cancel(value, range_of, has_relation)
        return Imprecision.SIGN | Imprecision.ENDS if cancels else Imprecision.NONE
    divides = value.has(Trait.DIVISION) or quotient_parts(value, index_maps.identity_map(value))
    return Imprecision.ENDS | Imprecision.SIZE if divides and not has_relation else Imprecision.NONE


def _holds_counts(terms: Range) -> bool:
    return bool(terms.whole and terms.max > 1)


def _leads_to(factor: Value, other: Value, depth: int = match.NEAR - 1) -> bool:
    """Whether a factor is the other one, or goes into it by products."""
    factor, other = match.unviewed(factor), match.unviewed(other)
    earlier = match.factors_of(other) or (other.inputs if match.multiple_of(other) else ())
    return factor is other or (bool(depth) and any(_leads_to(factor, each, depth - 1) for each in earlier))


def _is_covariance(value: Value) -> bool:
    """Whether this is `E[ab] - E[a]E[b]` of unrelated `a` and `b`, which does take both signs."""
    if value.name != "sub":
        return False
    moment, means = value.inputs
    products = (
        match.through(moment, lambda each: each.is_copy or each.has(Trait.LINEAR) or _filters(each)),
        means,
    )
    pairs = [match.factors_of(each) for each in products if each.is_pointwise]
    is_unrelated = all(
        len(pair) == 2 and pair[0].origins and pair[1].origins and not pair[0].origins & pair[1].origins
        for pair in pairs
    )
    return len(pairs) == 2 and is_unrelated and products[0] is not moment


def _filters(value: Value) -> bool:
    """Whether an op is a convolution with a fixed window."""
    return value.name == "convolution" and not value.args[1].origins


def _can_cancel(value: Value, range_of: RangeOf, has_relation: bool) -> bool:
    """Whether the related terms of a sum pull against each other in a way that no relation describes."""
    sides = match.difference_of(value)
    a, b = (sides[0][0], sides[1][0]) if sides else value.inputs
    is_difference = sides is not None or value.name == "sub"
    if unmoved(a) is unmoved(b):
        # Two elements of one tensor are as good as independent, unless it is in order.
        is_ordered = is_difference and unmoved(a).has(Trait.ORDERED)
        return is_ordered and not difference_in_order(value, Known(range_of))
    if has_relation:
        return False
    if is_difference:
        return match.averaged_by(unmoved(b)) is not a
    return any(range_of(x).max <= 0 < range_of(y).max for x, y in ((a, b), (b, a)))


def stretched_by(likely: Run, alarm: Alarm | None) -> Imprecision:
    """The imprecision of a likely range that a hazard, such as a division by 0, has stretched."""
    hazards = {flag.hazard for flag in likely.call.flags}
    if hazards & _SCRAMBLING:
        return Imprecision.ALL
    is_stretched = hazards & _STRETCHING or (
        alarm is not None and alarm.hazard in (Hazard.POLE, Hazard.INEXACT)
    )
    return Imprecision.ENDS | Imprecision.SIZE if is_stretched else Imprecision.NONE


def imprecision_of(
    value: Value, given: list[Fact], likely: Range, proven: Range, own: Imprecision, is_anchored: bool
) -> tuple[Imprecision, bool]:
    """A result's imprecision, and whether it is unconstrained. An anchored range comes from a relation."""
    sources = [fact for each, fact in zip(value.inputs, given, strict=True) if _sets_the_range(each, value)]
    if kept := match.passed_straight_through(value):
        return kept.fact.imprecision, kept.fact.is_unconstrained
    imprecision, is_unconstrained = Imprecision.NONE, any(each.is_unconstrained for each in sources)
    for each in sources:
        if each.imprecision is not imprecision:  # Operators on flags are slow.
            imprecision |= each.imprecision
    if _has_sentinel(value):
        imprecision |= Imprecision.SIGN | Imprecision.ENDS
    if not (imprecision or is_unconstrained):
        return own, False
    if (
        likely.dtype.kind == "bool"
        or (is_anchored and not value.has(Trait.ADDITION, Trait.TOTAL))
        or _levels_off(value, proven)
    ):
        return own, False
    if value.name == "div" and len(given) == 2 and _takes_both_signs(given[0]):
        imprecision &= ~Imprecision.SIGN  # So does the quotient, whatever the divisor's sign is.
    if (
        imprecision & (Imprecision.ENDS | Imprecision.SIZE)
        and _shifts(value)
        and not _only_nudges(value, given)
    ):
        imprecision |= Imprecision.SIGN  # `1 - ratio` is negative only if the ratio gets as far as 1.
    if imprecision & Imprecision.SIGN and _turns_round(value):
        imprecision |= Imprecision.ENDS  # `exp(-form)` overflows only if the form gets negative.
    return imprecision | own, is_unconstrained


def _sets_the_range(operand: Value, value: Value) -> bool:
    """False for an index or a label, which only says where the other operands go."""
    if value.has(Trait.POSITIONS) or (value.position == 1 and value.dtype.kind == "int"):
        return False
    if value.is_movement:
        return operand is value.first
    return operand.dtype.is_float or value.is_pointwise or not value.dtype.is_float or operand is value.first


def _shifts(value: Value) -> bool:
    return value.has(Trait.ADDITION, Trait.LOGARITHM, Trait.PERIODIC) or value.name == "lerp"


def _takes_both_signs(fact: Fact) -> bool:
    return bool(fact.likely.min < 0 < fact.likely.max) and not fact.imprecision & Imprecision.SIGN


def _only_nudges(value: Value, given: list[Fact]) -> bool:
    """Whether an op adds a stabiliser that is too small to keep a value from either sign."""
    constant = number_in(value.args[1]) if value.name == "add" and _takes_both_signs(given[0]) else None
    reach = min(-given[0].likely.min, given[0].likely.max, 1)
    return constant is not None and bool(abs(constant) < _NUDGE * reach)


def _turns_round(value: Value) -> bool:
    return any(weight < 0 for _, weight in match.linear_step(value) or ())


def _levels_off(value: Value, proven: Range) -> bool:
    """Whether the op sets both ends of its range itself, whatever it is given."""
    saturates = value.saturates and value.is_pointwise and not value.has(Trait.SELECTION)
    if not (saturates or value.has(Trait.PERIODIC, Trait.SOFTMAX)):
        return False
    dtype = proven.dtype
    return bool(
        highest(proven.magnitude) < min(dtype.max, _SMALL_ENOUGH_TO_BE_MEANT if dtype.is_float else dtype.max)
    )


def _has_sentinel(value: Value) -> bool:
    """Whether a marker such as -100 joins ordinary integers, leaving a stretch between that never occurs."""
    selection = match.selection_of(value)
    if value.dtype.kind != "int" or not (selection or value.name == "constant_pad_nd"):
        return False
    parts = selection[1:] if selection else (value.args[0], value.argument(2, "value", 0))
    markers = [marker for part in parts if (marker := number_in(part)) is not None]
    others = [part.fact.likely for part in parts if isinstance(part, Value) and number_in(part) is None]
    return any(marker < other.min - 1 or marker > other.max + 1 for marker in markers for other in others)
