"""Memory from `empty` that is read before it is written.

## What it finds
A tensor from `torch.empty`, `new_empty` or `torch.Tensor(3, 4)` of which some part is used without
being written, in `forward` or as a parameter made in `__init__`. Constructors are watched only when
fxlint builds the model, as `fxlint check` does.

## Why it matters
Fresh memory is often 0, so the model works on most runs and is NaN from the first step on others.

## Example
```python
def shifted(x):
    out = torch.empty_like(x)
    out[1:] = x[:-1]
    return out
```

## Use instead
```python
def shifted(x):
    out = torch.zeros_like(x)
    out[1:] = x[:-1]
    return out
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.analysis.ir import Value
from fxlint.analysis.match import unmoved
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import result_name

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.hazard is not Hazard.UNINITIALIZED:
        return None
    value = alarm.value
    name = result_name(value, "this tensor")
    outputs = {analysis.by_node[node] for node in analysis.recording.outputs}
    reader = _first_reader(alarm, outputs)
    effects = ((reader, "it is used here"),) if reader and reader is not value else ()
    if value.info.source:
        help = "initialise it, as with `nn.init.zeros_`, or create it with `torch.zeros`"
        return Diagnosis(f"{name} is allocated but never given values", help, effects=effects)
    help = "create it with `zeros`, or write every element before reading"
    if reader is None:
        return Diagnosis(
            f"{name} is not proven to be written in full before it is read", help, severity="note"
        )
    return Diagnosis(
        f"part of {name} is read before it is written", help, severity="warning", effects=effects
    )


def _first_reader(alarm: Alarm, outputs: set[Value]) -> Value | None:
    """The first op or output that gets an element which is certainly unwritten."""
    holders, seen = [alarm.value], set()
    while holders:
        holder = holders.pop(0)
        if holder in outputs:
            return holder
        for user in holder.users:
            if user in seen or alarm not in user.fact.taint | user.fact.finite_taint:
                continue
            seen.add(user)
            if not _passes_on(user):
                return user
            if _holds_unwritten(user):
                holders.append(user)
    return None


def _passes_on(value: Value) -> bool:
    """Whether an op only moves or overwrites elements."""
    return (value.saturates and not value.is_pointwise) or value.has(Trait.CAST, Trait.SELECTION)


def _holds_unwritten(value: Value) -> bool:
    marker, fact = value.dtype.unwritten, value.fact
    if marker is None or unmoved(value).info.source:
        return value.is_movement or value.is_cast
    return any(anywhere(r.is_only(marker)) for r in (fact.likely, *(each.range for each in fact.specials)))


RULE = Rule("uninitialized-read", __doc__, diagnose, precedence=5)
