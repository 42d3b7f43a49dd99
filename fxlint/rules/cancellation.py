"""A variance or squared distance that rounding makes negative.

## What it finds
`E[x²] - E[x]²` or `x² + y² - 2xy` going into a root, a log or a division, with no clamp, and no epsilon
larger than the rounding error at the likely size of the squares.

## Why it matters
When the true value is near 0, the two large terms cancel and leave only their rounding errors, which
are as often negative as not. Bright flat regions and duplicate points do it.

## Example
```python
def deviation(x):
    return (x.pow(2).mean(-1) - x.mean(-1).pow(2) + 1e-8).sqrt()
```

## Use instead
```python
def deviation(x):
    return (x.var(-1, correction=0) + 1e-8).sqrt()
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import op_name

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    difference = alarm.cancellation
    if difference is None:
        return None
    if alarm.hazard is Hazard.ZERO_DIVISOR and alarm.value.name != "rsqrt":
        outcome = "this divisor can be 0 or have the wrong sign"
    else:
        outcome = f"this {op_name(alarm.slope_of or alarm.value)} can be NaN"
    return Diagnosis(
        f"a difference of squares can round to below 0 in {difference.dtype}, so {outcome}",
        "subtract before squaring, as `var` does, or clamp the difference at 0 and then add the epsilon",
        causes=((difference, "two large, nearly equal terms cancel here"),),
    )


RULE = Rule("cancellation", __doc__, diagnose, precedence=3)
