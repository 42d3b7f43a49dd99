"""The story of an alarm: where its bad value comes from, and what it goes on to do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.ir import Alarm, CauseSet, Value
from fxlint.analysis.match import unmoved
from fxlint.analysis.priors.layers import is_trained
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._words import likely_span, op_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis
    from fxlint.rules._rule import Link

_MAX_TRAIL = 24
_BAD_CASTS = {
    "int64": "-9223372036854775808 on an x86 CPU; other devices may differ",
    "int32": "-2147483648 on an x86 CPU; on CUDA, NaN gives 0",
}


def causes_of(alarm: Alarm, analysis: Analysis) -> Iterator[Link]:
    if alarm.by_range and alarm.hazard.is_a_limit:
        yield from _wide_ranges(alarm, analysis)
    elif alarm.is_certain or alarm.by_range:
        yield from _fixed_values(alarm)
    elif alarm.cause_sets:
        causes = plainest_cause_set(alarm, analysis).causes
        for cause in sorted(causes, key=lambda each: (each.origin, each.text)):
            yield analysis.values[cause.origin], cause.text


def plainest_cause_set(alarm: Alarm, analysis: Analysis) -> CauseSet:
    """The fewest causes tell it best, and one inside the program says more than "the input can be 0"."""

    def length(cause_set: CauseSet) -> tuple[int, int]:
        origins = [analysis.values[cause.origin] for cause in cause_set.causes]
        return len(origins), sum(each.info.source is not None for each in origins)

    return min(alarm.cause_sets, key=length)


def _fixed_values(alarm: Alarm) -> Iterator[Link]:
    """The op that puts the bad value at some positions, whatever the input is."""
    operand = alarm.slope_of.first if alarm.slope_of else alarm.operand
    for bad in (-math.inf, math.inf, 0.0):

        def holds(value: Value, bad: float = bad) -> bool:
            return anywhere(value.fact.likely.is_only(bad))

        if operand is not None and holds(operand):
            while earlier := next(filter(holds, operand.inputs), None):
                operand = earlier
            if operand.name == "sub":
                yield operand, "each element minus itself is exactly 0"
            elif operand.info.source and operand.location is None:
                yield operand, f"`{operand.info.source.name}` holds {number(bad)}"
            else:
                yield operand, f"this puts {number(bad)} there for every input"
            return


def _wide_ranges(alarm: Alarm, analysis: Analysis) -> Iterator[Link]:
    is_about_result = alarm.hazard in (Hazard.OVERFLOW, Hazard.WRAP) and not alarm.flag.raises
    operands = alarm.value.inputs if is_about_result else [alarm.operand]
    origins = dict.fromkeys(origin_of_range(each) for each in operands if each and not each.fact.is_constant)
    yield from ((origin, _range_story(origin, analysis)) for origin in list(origins)[:2])


def origin_of_range(operand: Value) -> Value:
    """The source or layer that sets how large an operand gets, or else the operand itself."""
    value = operand
    for _ in range(_MAX_TRAIL):
        value = unmoved(value)
        if value.dtype.kind == "bool" or _sets_both_ends(value):
            break
        varying = [each for each in value.inputs if not each.fact.is_constant and each.dtype.kind != "bool"]
        if not (
            varying
            and (
                value.is_pointwise
                or (
                    value.has(Trait.JOIN, Trait.TOTAL, Trait.MAXIMUM)
                    and not value.has(Trait.CONTRACTION, Trait.LOSS)
                )
            )
        ):
            return value
        value = max(varying, key=lambda each: max(-each.fact.likely.min, each.fact.likely.max))
    return unmoved(operand) if operand.location else operand


def _sets_both_ends(value: Value) -> bool:
    proven = value.fact.proven
    saturates = value.is_pointwise and value.saturates
    return saturates and bool(value.dtype.min < proven.min and proven.max < value.dtype.max)


def _range_story(value: Value, analysis: Analysis) -> str:
    span = likely_span(value)
    if source := value.info.source:
        if value.fact.is_unconstrained:
            return f"nothing bounds `{source.name}`, so it is taken to span {span}"
        return f"`{source.name}` is taken to span {span}"
    if value.model and value.model.factors and any(each.is_weight for each in value.inputs):
        if is_trained(value) and not analysis.options.eval and value.node in analysis.gradient_flow.carrying:
            return f"a learned layer's output can grow to {span} in training"
        return f"a learned layer's output is taken to span {span}"
    return f"this {op_name(value)} spans {span}"


def effects_of(alarm: Alarm) -> Iterator[Link]:
    result = alarm.value.fact.likely
    told: set[Hazard] = set()
    for value, hazard in alarm.consequences:
        # What is NaN from the start needs no later step to make it so.
        if hazard in (Hazard.INVALID, Hazard.ALL_MASKED) and (
            anywhere(result.nan) or not anywhere(result.inf)
        ):
            continue
        if hazard not in told and (text := _effect(value, hazard, told)):
            told.add(hazard)
            yield value, text


def _effect(value: Value, hazard: Hazard, told: set[Hazard]) -> str | None:
    if hazard is Hazard.BAD_CAST:
        result = _BAD_CASTS.get(value.dtype.name, "an arbitrary number")
        return f"the cast to {value.dtype} turns it into {result}"
    if hazard is Hazard.BAD_INDEX:
        if Hazard.BAD_CAST in told:
            return "indexing with that fails, or reads the wrong element"
        return "this index can then be out of range"
    if hazard is Hazard.ALL_MASKED:
        return "a softmax over a row of -inf is NaN"
    if hazard is Hazard.INVALID and not told:
        return f"this {op_name(value)} turns the inf into NaN"
    return None
