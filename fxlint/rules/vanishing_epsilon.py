"""A guard that rounds away.

## What it finds
An epsilon or a clamp bound that its dtype turns into the very value it should keep out, where that
value then reaches a division, a log or an infinite slope.

## Why it matters
The code looks guarded. But `1 - 1e-8` is exactly 1 in float32, `1e-8` is 0 in float16, and so is the
default epsilon of `F.normalize`.

## Example
```python
def log_complement(logits):
    return (1 - logits.sigmoid().clamp(max=1 - 1e-8)).log()
```

## Use instead
```python
def log_complement(logits):
    return (1 - logits.sigmoid().clamp(max=1 - 1e-6)).log()
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import epsilon, margin, op_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    guard = alarm.lost_guard
    if guard is None:
        return None
    dtype, rounded = guard.value.dtype, number(guard.rounded)
    gap = guard.written - guard.rounded
    written = f"{rounded} {'+' if gap > 0 else '-'} {abs(gap):.2g}" if guard.rounded else f"{gap:.2g}"
    at_risk = (
        f"the slope of this {op_name(alarm.slope_of)}" if alarm.slope_of else f"this {op_name(alarm.value)}"
    )
    if dtype.is_float8:
        help = f"apply the guard after the cast to {dtype}, or keep this value in float32"
    elif guard.rounded:
        help = f"use a margin of {margin(dtype)} or `torch.finfo(x.dtype).eps`, or add the epsilon last"
    else:
        help = f"use an epsilon of {epsilon(dtype)}, or compute this in float32"
    return Diagnosis(
        f"{written} is exactly {rounded} in {dtype}, so {at_risk} can still be inf or NaN",
        help,
        causes=((guard.value, f"this guard rounds to {rounded}"),),
    )


RULE = Rule("vanishing-epsilon", __doc__, diagnose, precedence=4)
