"""The special values that start at an op."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from fxlint.analysis.context import Run
from fxlint.analysis.relations import COMPARISONS, coincidence, crossed_axes, peak_axes
from fxlint.analysis.scenarios import gaps_of
from fxlint.analysis.segments import index_identity, leaves_no_slot_empty
from fxlint.analysis.values import FactOf, Value, key_of, number_in, unmoved
from fxlint.domain.arrays import anywhere
from fxlint.domain.ranges import Range
from fxlint.domain.specials import Cause, Special
from fxlint.ops.logic import MIRRORED, OPPOSITE
from fxlint.spelling import number

_TESTS = {"isnan", "isinf", "isin", "isfinite", "isposinf", "isneginf"}


def special(
    value: Value,
    taken: float,
    text: str,
    gaps: Iterable[int] = (),
    subject: Hashable = None,
    outcome: Hashable = None,
) -> Special:
    text = text.replace("{value}", number(taken))
    cause = Cause(
        value if subject is None else subject, taken if outcome is None else outcome, text, value.index
    )
    return Special(
        Range.exactly(value.dtype, taken).but(shape=value.shape), frozenset({cause}), gaps_of(value, gaps)
    )


def fresh_specials(value: Value, run: Run, fact_of: FactOf, derived: Sequence[Special]) -> Iterator[Special]:
    """Those that the op's model proposes, and those that depend on where its arguments come from."""
    for proposal in run.call.proposals:
        gaps: Iterable[int] = proposal.gaps
        index = run.operand_with(proposal.segments_of) if proposal.segments_of is not None else None
        if index is not None and leaves_no_slot_empty(value):
            continue
        if value.name == "exp" and value.first:
            gaps = peak_axes(value.first, lambda each: fact_of(each).likely) or gaps
        if value.dtype.is_float or float(proposal.value).is_integer():
            yield special(value, proposal.value, proposal.text, gaps, index and index_identity(index))
    if value.name in COMPARISONS:
        yield from _outcomes_of_comparison(value, fact_of, derived)
    elif value.name in _TESTS:
        yield from (special(value, outcome, _all_or_none(outcome)) for outcome in (0, 1))
    elif value.name == "sub":
        yield from _equal_operands(value)


def _all_or_none(outcome: int) -> str:
    return "this can be true everywhere" if outcome else "this can be false everywhere"


def _outcomes_of_comparison(value: Value, fact_of: FactOf, derived: Sequence[Special]) -> Iterator[Special]:
    a, b = value.args[:2]
    relation, flipped = value.name, False
    if relation in ("gt", "le"):
        a, b, relation = b, a, MIRRORED[relation]
    if relation in ("ge", "ne"):
        relation, flipped = OPPOSITE[relation], True
    related = isinstance(a, Value) and isinstance(b, Value) and a.origins & b.origins
    is_mask = any(_is_mask(fact_of(operand).likely) for operand in value.inputs if number_in(operand) is None)
    for outcome in (0, 1):
        if is_mask and any(each.range.value == outcome and not each.gaps for each in derived):
            continue  # The mask's own causes already say when this happens.
        # `x == x.max()` holds somewhere and fails somewhere, but labels can all be equal, or all differ.
        same = coincidence(value) if related else None
        gaps: Iterable[int] = range(len(value.shape)) if related and same is None else ()
        if same is not None and not anywhere(same) and outcome != (value.name in ("eq", "le", "ge")):
            gaps = crossed_axes(value)  # The diagonal is there, though too large for the bounds to show.
        yield special(
            value, outcome, _all_or_none(outcome), gaps, (relation, key_of([a, b])), outcome ^ flipped
        )


def _is_mask(r: Range) -> bool:
    return r.whole and r.min >= 0 and r.max <= 1


def _equal_operands(value: Value) -> Iterator[Special]:
    if len(value.inputs) != 2 or any(each.fact.is_constant or each.is_weight for each in value.inputs):
        return
    a, b = value.inputs
    if crossed_axes(value):
        yield special(value, 0, "each element minus itself is 0, and so is the difference of two equal ones")
    elif not a.origins & b.origins or unmoved(a) is unmoved(b):
        yield special(value, 0, "this is 0 where the two sides are equal")
