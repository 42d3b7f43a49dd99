"""A float16 value past 65,504.

## What it finds
A cast, sum, square, product or fill constant in float16 whose likely range does not fit. A gradient
that overflows only under loss scaling is a note, since `GradScaler` is there to absorb it.

## Why it matters
256 squared is already too large. The inf does not always show: after `rsqrt` it is a plain 0, which
silently blanks a token. A fill such as -1e9 raises.

## Example
```python
def rms_normalise(x):
    x = x.half()
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()
```

## Use instead
```python
def rms_normalise(x):
    x = x.half().float()
    return (x * (x.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()).half()
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.analysis.values import EXPONENTIALS
from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, op_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis
    from fxlint.analysis.values import Event


def diagnose(event: Event, analysis: Analysis) -> Diagnosis | None:
    value, flag = event.value, event.flag
    if event.hazard is not Hazard.OVERFLOW or not value.dtype.is_narrow or value.name in EXPONENTIALS:
        return None
    largest = number(value.dtype.max)
    if value.info.is_derivative:
        return Diagnosis(
            f"the gradient is cast to float16 here, and under loss scaling it can pass {largest}",
            "train with a `GradScaler`, which skips such steps, or use bfloat16",
            severity="note",
        )
    if flag.raises:
        return Diagnosis(
            f"{number(flag.reach)} does not fit float16, which ends at ±{largest}, so this raises",
            "fill with `torch.finfo(x.dtype).min`, or a constant such as -1e4",
        )
    message = (
        f"this {op_name(value)} {can(event, 'reach')} {number(flag.reach)}, but float16 ends at ±{largest}"
    )
    if not event.has_cause:
        message = f"this {op_name(value)} is not proven to stay within ±{largest}, where float16 ends"
    if value.is_cast:
        help = "use bfloat16, or clamp before the cast"
    elif value.name == "add" and any(each.fact.likely.min == value.dtype.min for each in value.inputs):
        help = "put the mask's value in with `masked_fill` or `torch.where`, instead of adding it"
    elif value.model and value.model.factors:
        help = (
            "compute this in float32, with `.float()` operands and any autocast turned off, or use bfloat16"
        )
    else:
        help = "compute this in float32, with `.float()` before it, or use bfloat16"
    return Diagnosis(message, help)


RULE = Rule("half-overflow", __doc__, diagnose)
