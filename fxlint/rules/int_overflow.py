"""Integer arithmetic or a cast that wraps around.

## What it finds
A sum, product, shift or cast whose likely range does not fit its integer dtype. With `--dim`, or for ids
that index an input, the finding gives the size from which it wraps; past 10 million rows, that is a note.
An integer input that nothing bounds is taken to reach
2^40 in int64, 2^28 in int32 and the end of a narrower dtype; `--input` or `fxlint.assume` says otherwise.
A wrapped value that goes into `^` or `&` counts as a hash, and is not reported.

## Why it matters
Torch wraps without a word. Packed keys collide, sort orders break, and a flat index goes negative and
reads from the other end, so the results are wrong but finite.

## Example
```python
def confusion_cell(label, guess):
    return label.clamp(0, 18).to(torch.uint8) * 19 + guess.clamp(0, 18)
```

## Use instead
```python
def confusion_cell(label, guess):
    return label.clamp(0, 18).long() * 19 + guess.clamp(0, 18)
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.analysis.relations.wrapping import symbolic_reach
from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, from_which_size, op_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    value, flag = alarm.value, alarm.flag
    if alarm.hazard is not Hazard.WRAP or value.dtype.name == "int":
        return None
    dtype = value.dtype
    if when := from_which_size(alarm, analysis.options.dims):
        message = f"this {dtype} arithmetic reaches {symbolic_reach(alarm)}, and wraps {when}"
    else:
        end = "ends" if flag.limit > 0 else "starts"
        message = f"this {op_name(value)} {can(alarm, 'reach')} {number(flag.reach)}"
        message += f", but {dtype} {end} at {number(flag.limit)}"
    if value.is_cast:
        help = f"keep the wider dtype, or if the values fit {dtype}, say so with `fxlint.assume`"
    elif dtype.name == "int64" and value.name != "mul" and "shift" not in value.name:
        help = "compute it in float64, or state the operands' ranges with `fxlint.assume`"
    elif dtype.name == "int64":
        help = "use fewer bits for each part, renumber ids with `unique`, or sort by one key after the other"
    else:
        help = "convert with `.long()` before the arithmetic, not after it"
    return Diagnosis(message, help)


RULE = Rule("int-overflow", __doc__, diagnose)
