"""The special values that start at an op."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from fxlint.analysis import match
from fxlint.analysis.context import Run
from fxlint.analysis.ir import FactOf, Imprecision, Value, key_of, number_in
from fxlint.analysis.match import is_histogram, unmoved
from fxlint.analysis.relations.identity import coincidence, crossed_axes
from fxlint.analysis.relations.registry import Known
from fxlint.analysis.relations.segments import index_identity, leaves_no_slot_empty, reaches_every_slot
from fxlint.analysis.relations.softmax import peak_axes
from fxlint.analysis.specials.scenarios import unfillable_of
from fxlint.domain.arrays import anywhere
from fxlint.domain.ranges import Range
from fxlint.domain.specials import Cause, Special
from fxlint.ops.logic import MIRRORED, OPPOSITE, OUTCOMES
from fxlint.ops.traits import Trait
from fxlint.spelling import number

TESTED = "tested"
"""The outcome of a cause for which the only evidence is that the program tests for it."""
_TINY = 1e-3


def special(
    value: Value,
    taken: float,
    text: str,
    unfillable: Iterable[int] = (),
    subject: Hashable = None,
    outcome: Hashable = None,
    *,
    is_underflow: bool = False,
    onset: float | None = None,
    condition: str | None = None,
    rivals: tuple[frozenset[Cause], ...] = (),
) -> Special:
    text = text.replace("{value}", number(taken))
    subject, outcome = value if subject is None else subject, taken if outcome is None else outcome
    cause = Cause(
        subject,
        outcome,
        text,
        value.index,
        rivals,
        is_underflow=is_underflow,
        onset=onset,
        condition=condition,
    )
    return Special(
        Range.exactly(value.dtype, taken).but(shape=value.shape),
        frozenset({cause}),
        unfillable_of(value, unfillable),
    )


def fresh_specials(value: Value, run: Run, fact_of: FactOf, derived: Sequence[Special]) -> Iterator[Special]:
    """An op's new special values: those that its model proposes, and those from its operands' origins."""
    for proposal in run.call.proposals:
        unfillable: Iterable[int] = proposal.unfillable
        index = run.operand_with(proposal.segments_of) if proposal.segments_of is not None else None
        if index is not None and leaves_no_slot_empty(value):
            continue
        if value.name == "linalg_cross" and value.args[0].origins & value.args[1].origins:
            continue  # Related vectors, such as the columns of a rotation, need not be able to line up.
        if (gather := match.gather_of(value)) and _picks_every_entry(value, *gather):
            unfillable = range(len(value.shape))
        if value.has(Trait.EXPONENTIAL) and value.first:
            unfillable = peak_axes(value.first, Known(lambda each: fact_of(each).likely)) or unfillable
        if value.dtype.is_float or float(proposal.value).is_integer():
            if index is None:
                yield special(
                    value,
                    proposal.value,
                    proposal.text,
                    unfillable,
                    is_underflow=proposal.is_underflow,
                    onset=proposal.onset,
                    rivals=_rivals(value, proposal.value, derived),
                )
            else:
                # A slot is empty for its total and its maximum alike. With two indices, a row can be.
                empty = special(
                    value, proposal.value, proposal.text, unfillable, index_identity(index), "empty"
                )
                yield replace(empty, shared=empty.unfillable) if len(empty.unfillable) > 1 else empty
    if value.has(Trait.COMPARISON):
        yield from _outcomes_of_comparison(value, fact_of, derived)
    elif value.is_cast and value.dtype.kind == "bool" and unmoved(value).info.source:
        # An example of all 0, such as a padding mask without padding, does not show that it is a mask.
        if not any(each.value == 1 for each in derived):
            yield special(value, 1, _all_or_none(1))
    elif value.has(Trait.PREDICATE):
        yield from (special(value, outcome, _all_or_none(outcome)) for outcome in (0, 1))
    elif value.has(Trait.DISTANCE):
        yield from _equal_operands(value)
    if value.has(Trait.ADDITION) and _is_offset_whole_number(value, fact_of):
        yield special(value, 0, "this is 0 for one of the whole numbers that it is made from")
    if (spread := _spread_of(value)) is not None and not (
        spread.is_weight or unmoved(spread).has(Trait.RANDOM)
    ):
        when = "all the elements are equal"
        yield special(value, 0, f"this is 0 when {when}", subject=("all equal", spread), condition=when)


def _rivals(value: Value, taken: float, derived: Sequence[Special]) -> tuple[frozenset[Cause], ...]:
    """The causes that give this very element another value, and so cannot hold along with this one."""
    others = (each for each in derived if value.is_pointwise and each.range.value not in (None, taken))
    return tuple(each.causes for each in others)


def flat_gradient(step: Value) -> Iterator[Special]:
    """The 0 in a gradient that the program goes on to compute with, as a gradient penalty does."""
    readers = (each.meta.get("fxlint") for each in step.node.users)
    if step.dtype.is_float and any(
        info and info.phase == "forward" and not info.is_derivative for info in readers
    ):
        when = "the function is flat there, as behind dead units"
        yield special(step, 0, f"this gradient is exactly 0 if {when}", condition=when)


def tested_zero(value: Value, likely: Range, thresholds: Iterable[float]) -> Iterator[Special]:
    """A size that the program compares with 0 or a tiny number, and so expects to vanish."""
    is_size = value.dtype.is_float and likely.min == 0 and not (likely.whole or unmoved(value).info.source)
    if is_size and any(0 <= each <= _TINY for each in thresholds):
        yield special(
            value, 0, "the program tests this for being about 0", range(len(value.shape)), outcome=TESTED
        )


def _is_offset_whole_number(value: Value, fact_of: FactOf) -> bool:
    """Whether this is like `n - 1`, which is 0 for some `n`: a whole number takes each value in its range."""
    if value.first is None or not number_in(value.args[1]):
        return False
    whole = fact_of(value.first)
    is_whole = whole.likely.whole and float(number_in(value.args[1]) or 0).is_integer()
    return is_whole and not (whole.imprecision or _is_mask(whole.likely) or is_histogram(value.first))


def _spread_of(value: Value) -> Value | None:
    """The tensor whose spread an op measures, as `x.std()`, `x - x.mean()` and `max - min` do."""
    if value.has(Trait.DEVIATION):
        return value.first
    if value.name != "sub" or len(value.inputs) != 2:
        return None
    sides = [unmoved(each) for each in value.inputs]
    summarised = [
        each.first if each.has(Trait.ORDER_STATISTIC) else match.averaged_by(each) for each in sides
    ]
    first = summarised[0] or value.inputs[0]
    return first if first is summarised[1] else None


def _picks_every_entry(value: Value, axis: int, index: Value) -> bool:
    along = axis if value.name == "gather" else len(index.shape) - 1
    return along >= 0 and reaches_every_slot(index, along, value.args[0].shape[axis])


def _all_or_none(outcome: int) -> str:
    return "this can be true everywhere" if outcome else "this can be false everywhere"


def _outcomes_of_comparison(value: Value, fact_of: FactOf, derived: Sequence[Special]) -> Iterator[Special]:
    a, b = value.args[:2]
    relation, flipped = value.name, False
    if relation in ("gt", "le"):
        a, b, relation = b, a, MIRRORED[relation]
    if relation in ("ge", "ne"):
        relation, flipped = OPPOSITE[relation], True
    is_mask = any(_is_mask(fact_of(each).likely) for each in value.inputs if number_in(each) is None)
    for outcome in (0, 1):
        known = [each for each in derived if each.range.value == outcome]
        if is_mask and any(not each.unfillable for each in known):
            continue  # The mask's own causes already say when this happens.
        has_reason = any(each.value == outcome for each in derived)
        if _needs_one_value(value, outcome, fact_of) and (has_reason or _is_computed_float(value)):
            continue  # A single value occurs only for a reason, and the operand's causes give those.
        subject = (relation, key_of([a, b]))
        rivals = tuple(each.causes for each in derived if each.range.value == 1 - outcome)
        cause = Cause(subject, outcome ^ flipped, _all_or_none(outcome), value.index, rivals)
        yield replace(
            special(value, outcome, cause.text, _unfillable(value, outcome)), causes=frozenset({cause})
        )


def _needs_one_value(value: Value, outcome: int, fact_of: FactOf) -> bool:
    """Whether an outcome leaves the operand a single value, as `count > 0` being false does."""
    operand, constant = value.args[0], number_in(value.args[1])
    if constant is None or not isinstance(operand, Value) or unmoved(operand).info.source:
        return False
    relation, likely = value.name if outcome else OPPOSITE[value.name], fact_of(operand).likely
    if relation == "le" and constant == 0 and fact_of(operand).imprecision & Imprecision.SIGN:
        return True  # It is a size, such as a union, that only its range takes below 0.
    return relation == "eq" or bool(constant == {"le": likely.min, "ge": likely.max}.get(relation))


def _is_computed_float(value: Value) -> bool:
    return not value.args[0].fact.likely.whole


def _unfillable(value: Value, outcome: int) -> Iterable[int]:
    """The axes along which a comparison cannot have one outcome throughout."""
    a, b = value.args[:2]
    every_axis = range(len(value.shape))
    if isinstance(a, Value) and isinstance(b, Value) and a.origins & b.origins:
        # `x == x.max()` holds somewhere and fails somewhere, but labels can all be equal, or all differ.
        same = coincidence(value)
        if same is None:
            return every_axis
        # The diagonal is there even where it is too large for the bounds to show.
        return () if anywhere(same) or outcome == OUTCOMES[value.name][1] else crossed_axes(value)
    if value.name in ("eq", "ne"):
        for classes in value.inputs:
            if classes.fact.is_constant and (layout := classes.fact.proven.layout):
                # `labels[:, None] == arange(classes)` is a one-hot code.
                return [axis - len(layout) for axis, length in enumerate(layout) if length > 1]
    return every_axis if any(map(is_histogram, value.inputs)) else ()


def _is_mask(r: Range) -> bool:
    return r.whole and r.min >= 0 and r.max <= 1


def _equal_operands(value: Value) -> Iterator[Special]:
    if len(value.inputs) != 2 or any(each.fact.is_constant or each.is_weight for each in value.inputs):
        return
    a, b = value.inputs
    if value.is_pointwise and crossed_axes(value):
        yield special(value, 0, "each element minus itself is 0, and so is the difference of two equal ones")
    elif not a.origins & b.origins or unmoved(a) is unmoved(b):
        yield special(value, 0, "this is 0 where the two sides are equal")
