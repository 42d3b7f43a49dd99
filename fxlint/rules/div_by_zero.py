"""A divisor that can be 0.

## What it finds
A division, `reciprocal`, `rsqrt` or remainder whose divisor is 0 for a reason: a slot that no index
points to, an empty mask, the norm of a blank input, a softmax that underflows, a span whose ends meet.

## Why it matters
0/0 is NaN, and one NaN in a loss reaches every weight in one step. The batch that does it may be
rare enough to arrive days into a run. An integer `//` or `%` by 0 raises on a CPU; on CUDA it gives 0
or an arbitrary number, and the run goes on.

## Example
```python
def slot_means(values, slot):
    totals = values.new_zeros(16).index_add(0, slot, values)
    counts = values.new_zeros(16).index_add(0, slot, torch.ones_like(values))
    return totals / counts
```

## Use instead
```python
def slot_means(values, slot):
    totals = values.new_zeros(16).index_add(0, slot, values)
    counts = values.new_zeros(16).index_add(0, slot, torch.ones_like(values))
    return totals / counts.clamp(min=1)
```
"""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from fxlint.analysis import match
from fxlint.analysis.relations.segments import is_empty_slot
from fxlint.domain.arrays import anywhere
from fxlint.domain.dtypes import PYTHON_INT
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, operand_code, subject
from fxlint.source.syntax import expression_at

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.hazard is not Hazard.ZERO_DIVISOR or alarm.value.has(Trait.NEEDS_FULL_RANK):
        return None
    value, divisor = alarm.value, alarm.operand
    code = operand_code(value, alarm.flag.operand)
    who = subject(code, "the argument of this rsqrt" if value.name == "rsqrt" else "a divisor")
    in_slots = any(is_empty_slot(cause) for cause_set in alarm.cause_sets for cause in cause_set.causes)
    problem = f"{who} is 0 for a slot that no index points to" if in_slots else f"{who} {can(alarm)} 0"
    likely = value.fact.likely
    if alarm.flag.raises:
        outcome = "and integer division by 0 raises"
        if value.dtype is not PYTHON_INT:
            outcome += " on a CPU, and gives a wrong number on CUDA"
    elif alarm.has_evidence and not anywhere(likely.inf):
        outcome = "and 0/0 is NaN"
    else:
        outcome = (
            "which gives inf"
            if match.exponent_of(value) is not None or value.name == "pow"
            else "which gives inf or NaN"
        )
    return Diagnosis(
        f"{problem}, {outcome}", _help(alarm, code) if divisor else "divide by `max(n, 1)`, not by `n` itself"
    )


def _help(alarm: Alarm, code: str | None) -> str:
    divisor = alarm.operand
    assert divisor is not None
    if any(all(cause.is_underflow for cause in each.causes) for each in alarm.cause_sets):
        return "no epsilon mends an underflow: subtract the maximum first, or use `softmax`"
    if code is None and isinstance(expression_at(alarm.value.location), ast.Call):
        return "the division is inside this call; leave out the rows that have nothing to divide by"
    code = code or "divisor"
    if divisor.dtype.name == "int" or divisor.info.symbol is not None:
        return f"divide by `max({code}, 1)`"
    if divisor.fact.likely.whole and divisor.fact.likely.min >= 0:
        return f"use `{code}.clamp(min=1)`"
    return f"replace the zeros first, as in `torch.where({code} == 0, 1, {code})`"


RULE = Rule("div-by-zero", __doc__, diagnose)
