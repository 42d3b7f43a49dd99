"""A parameter or buffer that holds NaN or inf already.

## What it finds
A weight or buffer whose NaN or inf can reach an output or a gradient, also where `--dtype float16` makes
inf of a large one. A mask of -inf is not reported, nor is a buffer that the program tests.

## Why it matters
The step that did the damage came earlier, and no line of this one is at fault. Batch norm's statistics
keep a NaN even if the optimizer skips the step.

## Example
```python
def scaled(x, gain=torch.tensor([1.0, 0.0]) / torch.tensor([2.0, 0.0])):
    return x * gain
```

## Use instead
```python
def scaled(x, gain=torch.tensor([1.0, 0.0]) / torch.tensor([2.0, 1.0])):
    return x * gain
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._sources import cast_note, first_use, holding

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    spoilt = [
        each for each in analysis.spoilt_sources if each.info.source and each.info.source.kind != "input"
    ]
    if alarm.hazard is not Hazard.NON_FINITE_SOURCE or alarm.value not in spoilt:
        return None
    return Diagnosis(
        f"{holding(spoilt)} before the model runs",
        "go back to the last finite checkpoint, and check it with the batches that followed",
        effects=first_use(alarm.value),
        notes=cast_note(alarm.value, analysis),
    )


RULE = Rule("non-finite-weight", __doc__, diagnose, precedence=7)
