"""NaN, inf or too large a float cast to an integer.

## What it finds
A cast to an integer dtype of a value that can be infinite, NaN, or beyond the dtype's range. When the
NaN comes from another fault, that one is reported, with the cast as part of its story.

## Why it matters
On an x86 CPU, NaN, inf and 1e19 all become -9223372036854775808 in int64, which then fails far away as
an index. On CUDA, inf becomes the largest integer, and NaN becomes 0 in int32: a valid index, so nothing
fails. `clamp` lets NaN through. A cast to `uint8` turns 256.0 into 0.

## Example
```python
def to_pixels(image):
    return (image.sigmoid() * 256).to(torch.uint8)
```

## Use instead
```python
def to_pixels(image):
    return (image.sigmoid() * 256).clamp(max=255).to(torch.uint8)
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, result_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    value = alarm.value
    if alarm.hazard is Hazard.NAN_INPUT:
        cast = next((each for each, hazard in alarm.consequences if hazard is Hazard.BAD_CAST), None)
        message = (
            f"{result_name(value, 'an input')} can hold NaN, which this cast turns into an arbitrary integer"
        )
        is_kept = any(
            alarm in analysis.by_node[node].fact.finite_taint for node in analysis.recording.outputs
        )
        is_felt = is_kept or alarm.raises_at
        return Diagnosis(message, "apply `nan_to_num` before the cast", at=cast) if cast and is_felt else None
    if alarm.hazard is not Hazard.BAD_CAST:
        return None
    dtype = value.dtype
    if alarm.flag.reach is None:
        message = f"this {can(alarm, 'cast')} NaN or inf to {dtype}, which gives an arbitrary integer"
        return Diagnosis(
            message, "apply `nan_to_num` with values in range before the cast; `clamp` lets NaN through"
        )
    span = f"{number(dtype.min)} to {number(dtype.max)}"
    message = f"this {can(alarm, 'cast')} {number(alarm.flag.reach)} to {dtype}, which holds {span}"
    return Diagnosis(message, "clamp to the dtype's range before the cast")


RULE = Rule("float-to-int", __doc__, diagnose)
