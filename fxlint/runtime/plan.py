"""From an analysis to the calls that are worth watching, and what to watch each for."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from fxlint.analysis import match
from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.match import unmoved
from fxlint.analysis.result import Analysis
from fxlint.config import Options
from fxlint.domain.hazards import Hazard
from fxlint.finding import Finding
from fxlint.linter import selected
from fxlint.ops.traits import Trait
from fxlint.repairs.choosing import with_advice
from fxlint.rules._findings import Flagged, flagged_in
from fxlint.rules._places import is_absorbed, places_of
from fxlint.rules._words import op_name
from fxlint.source.sites import Site

_SHOWS_IN_NO_VALUE = {Hazard.INEXACT, Hazard.STALL, Hazard.UNINITIALIZED}


class Kind(Enum):
    """What a check looks for. The value is the rule of a fault that the analysis has no finding for."""

    NON_FINITE = "non-finite"
    WRAP = "int-overflow"
    CAST = "float-to-int"
    DIVISOR = "div-by-zero"
    INDEX = "index-out-of-bounds"
    RANGE = "declared-range"


_KINDS = {Hazard.WRAP: Kind.WRAP, Hazard.BAD_CAST: Kind.CAST, Hazard.BAD_INDEX: Kind.INDEX}


@dataclass(frozen=True)
class Watch:
    finding: Finding
    is_decisive: bool = False
    """Whether a failed check is a fault even though every output and gradient is finite."""
    is_explained: bool = True
    """Whether the analysis knows why it can fail, or has only failed to prove that it cannot."""
    may_reach_output: bool = True
    leads_to_fault: bool = False
    """Whether its bad value can go on to a cast or an index that fails."""
    raises_at: tuple[str, int] | None = None
    """The line at which its bad value makes the program raise."""
    is_discarded: bool = False
    """The analysis of the whole run has found no harm in it."""
    hazard: Hazard | None = None
    operation: str = "operation"
    is_pointwise: bool = False
    is_cast: bool = False
    in_backward: bool = False
    is_overflow: bool = False
    """Whether it fails by size, as a scaled gradient is meant to now and then."""


Place = tuple[Hashable, Kind]
"""The `Origin` of a call, which is None outside any graph, and a check of it."""


def watches_in(
    analysis: Analysis, options: Options, widened: Collection[Hashable]
) -> Iterator[tuple[Place, Watch]]:
    """The best explained come first. At the origins in `widened`, all that is unproven is watched."""
    flagged = [
        each._replace(finding=kept[0])
        for each in flagged_in(analysis)
        if (kept := selected([with_advice(each, analysis)], options))
    ]
    shown = [each for each in flagged if each.finding.severity != "note"]
    found = [pair for each in shown for pair in _of_finding(each)]
    found += [pair for each in shown for pair in _of_consequences(each, analysis)]
    found += _where_missing_values_enter(analysis)
    if widened:
        notes = [pair for each in flagged if each.finding.severity == "note" for pair in _of_finding(each)]
        found += [pair for pair in (*notes, *_unproven(analysis)) if pair[0].info.site.origin in widened]
    pointwise = _pointwise_origins(analysis.values)
    for value, kind, watch in found:
        origin = value.info.site.origin
        watch = replace(
            watch, is_pointwise=origin in pointwise, is_cast=value.is_cast, operation=op_name(value)
        )
        if (kind is Kind.CAST or (kind is Kind.WRAP and not watch.is_explained)) and _may_be_discarded(value):
            watch = replace(watch, is_decisive=False)
        yield (origin, kind), watch


def _of_finding(flagged: Flagged) -> Iterator[tuple[Value, Kind, Watch]]:
    finding, _, alarm = flagged
    kind = Kind.NON_FINITE if alarm is None else _kind_of(alarm)
    if kind is None:
        return
    is_explained = finding.severity != "note"
    watch = Watch(
        finding,
        is_decisive=kind is not Kind.NON_FINITE,
        is_explained=is_explained,
        in_backward=finding.phase == "backward" or not is_explained,
        is_overflow=finding.rule == "fp16-attention",
    )
    if alarm is not None:
        is_overflow, raising = alarm.hazard is Hazard.OVERFLOW, alarm.raises_at and alarm.raises_at.location
        watch = replace(
            watch,
            is_decisive=watch.is_decisive or (is_overflow and is_absorbed(flagged)),
            may_reach_output=alarm.slope_of is None and (alarm.reaches_output or not alarm.reaches_gradient),
            leads_to_fault=any(hazard in _KINDS for _, hazard in alarm.consequences),
            raises_at=(raising.file, raising.line) if raising else None,
            is_overflow=is_overflow,
            hazard=alarm.hazard if is_explained else None,
        )
    yield from ((value, kind, watch) for value in places_of(flagged))


def _kind_of(alarm: Alarm) -> Kind | None:
    if alarm.hazard in _SHOWS_IN_NO_VALUE or alarm.value.dtype.name == "int":
        return None
    if alarm.hazard is Hazard.ZERO_DIVISOR and alarm.flag.raises:
        return Kind.DIVISOR
    return _KINDS.get(alarm.hazard, None if alarm.flag.raises else Kind.NON_FINITE)


def _of_consequences(flagged: Flagged, analysis: Analysis) -> Iterator[tuple[Value, Kind, Watch]]:
    """The casts and indices that a fault leads to, which must be caught before they assert."""
    if (alarm := flagged.alarm) is None:
        return
    for value, hazard in alarm.consequences:
        if hazard in _KINDS:
            yield value, _KINDS[hazard], unexplained(value, _KINDS[hazard])
    if alarm.hazard is Hazard.BAD_INDEX and alarm.operand:
        for other in analysis.alarms:
            if (
                other.hazard is Hazard.BAD_INDEX
                and other.operand
                and unmoved(other.operand) is unmoved(alarm.operand)
            ):
                yield other.value, Kind.INDEX, unexplained(other.value, Kind.INDEX)


def _where_missing_values_enter(analysis: Analysis) -> Iterator[tuple[Value, Kind, Watch]]:
    """Whether the output is masked, which makes this a finding, may show only in a later graph."""
    for alarm in analysis.alarms:
        is_open = alarm.hazard is Hazard.NAN_INPUT and alarm.reaches_output and alarm.reaches_gradient
        if is_open and (value := alarm.enters_gradient_at):
            yield value, Kind.NON_FINITE, unexplained(value, Kind.NON_FINITE)


def _unproven(analysis: Analysis) -> Iterator[tuple[Value, Kind, Watch]]:
    for alarm in analysis.alarms:
        value, kind = alarm.slope_of or alarm.value, _kind_of(alarm)
        is_discarded = alarm.has_evidence and not (
            alarm.reaches_output or alarm.reaches_gradient or alarm.raises_at
        )
        if kind is not None and value.info.source is None and not is_discarded:
            yield value, kind, unexplained(value, kind)
    for value in analysis.values:
        if value.info.source is not None or value.info.phase != "forward":
            continue
        if value.model is None:
            yield value, Kind.NON_FINITE, unexplained(value, Kind.NON_FINITE)
        # That an input is a valid index is assumed, and so is not proven.
        if any(each.dtype.kind == "int" and not each.fact.is_constant for each in value.inputs):
            yield value, Kind.INDEX, unexplained(value, Kind.INDEX)


def unexplained(value: Value, kind: Kind) -> Watch:
    site = value.info.site
    finding = Finding(
        kind.value,
        "note",
        f"this {op_name(value)} is not proven safe",
        "`fxlint ranges` shows what is known of its arguments",
        site.location,
        stack=site.stack[1:],
        module=site.module,
        dtype=value.dtype.name,
    )
    is_float = kind is Kind.NON_FINITE
    return Watch(
        finding, not is_float, is_explained=False, leads_to_fault=True, in_backward=True, is_overflow=is_float
    )


def declared_in_code(low: Any, high: Any, site: Site) -> Watch:
    return _declared("this tensor", low, high, site)


def declared_input(name: str, low: Any, high: Any, first_use: Site) -> Watch:
    return _declared(f"the input `{name}`", low, high, first_use, "`[tool.fxlint]`")


def _declared(subject: str, low: Any, high: Any, site: Site, by: str = "`fxlint.assume`") -> Watch:
    span = (
        ""
        if low is None and high is None
        else f" in {'' if low is None else low}..{'' if high is None else high}"
    )
    finding = Finding(
        Kind.RANGE.value,
        "error",
        f"{subject} is not what {by} declares it to be: finite{' and' * bool(span)}{span}",
        "mend the data or widen the range: what was proven from it does not hold",
        site.location,
        stack=site.stack[1:],
        module=site.module,
    )
    return Watch(finding, is_decisive=True)


def _may_be_discarded(value: Value) -> bool:
    return any(
        each.has(Trait.SELECTION, Trait.HASHING)
        for each in match.consumers([value], lambda each: each.is_pointwise)
    )


def _pointwise_origins(values: Iterable[Value]) -> set[Hashable]:
    """The calls in which each element of the result depends on that of each argument alone."""
    forward = [each for each in values if each.info.phase == "forward" and each.inputs]
    others = {each.info.site.origin for each in forward if not each.is_pointwise}
    return {each.info.site.origin for each in forward} - others
