"""The ops at which a finding shows when the program runs."""

from __future__ import annotations

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.rules._findings import Flagged

_SEARCHES_FOR_NAN = {"fp16-attention", "singular-gradient"}


def places_of(flagged: Flagged) -> list[Value]:
    """None for a finding that shows in no value, such as a lost gradient."""
    finding, diagnosis, alarm = flagged
    places = [diagnosis.at] if isinstance(diagnosis.at, Value) else []
    if alarm is not None:
        places.insert(0, alarm.slope_of or alarm.value)
    elif finding.rule in _SEARCHES_FOR_NAN:
        places += _while_narrow([place for place, _ in diagnosis.effects if isinstance(place, Value)])
    else:
        return []
    return [each for each in dict.fromkeys(places) if each.info.source is None]


def is_absorbed(flagged: Flagged) -> bool:
    """Whether a 16-bit overflow turns into finite but wrong values, as on the way through `rsqrt`."""
    alarm = flagged.alarm
    if alarm is None or not alarm.reaches_output or alarm.masked_at or not alarm.value.dtype.is_narrow:
        return False
    return any(alarm in each.fact.finite_taint for each in match.consumers([alarm.value], lambda _: True))


def _while_narrow(starts: list[Value]) -> list[Value]:
    """The ops that follow in float16, with the cast back, whose derivative narrows the gradient."""

    def stays(value: Value) -> bool:
        return value.dtype.is_narrow and not any(each.is_weight for each in value.inputs)

    return [each for each in match.consumers(starts, stays) if each.dtype.is_float and not each.is_movement]
