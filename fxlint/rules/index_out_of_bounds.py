"""A computed index that can leave its axis.

## What it finds
An index that the program works out, from coordinates, offsets or a search, whose likely range passes
the end of the axis. An index that is simply an input is taken to be valid.

## Why it matters
It takes one value exactly on the border. On a GPU the result is a device-side assert, which ends the
process and blames a later line.

## Example
```python
def cell_of(grid, position):
    return grid[(position.clamp(0, 1) * len(grid)).long()]
```

## Use instead
```python
def cell_of(grid, position):
    return grid[(position.clamp(0, 1) * len(grid)).long().clamp(max=len(grid) - 1)]
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, from_which_size
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.hazard is not Hazard.BAD_INDEX:
        return None
    reach, limit = alarm.flag.reach, alarm.flag.limit
    if not alarm.has_evidence or reach is None or not isinstance(limit, int):
        return Diagnosis(f"this index {can(alarm, 'leave')} its axis", "clamp the index to the axis")
    when = from_which_size(alarm, analysis.options.dims)
    side, bound = ("first", "min") if reach < limit else ("last", "max")
    message = f"this index {can(alarm, 'reach')} {number(reach)}, but the {side} valid one is {number(limit)}"
    help = f"clamp the index with `.clamp({bound}={max(limit, 0)})`, or mask out the ones that fall outside"
    return Diagnosis(message + (f"; it fails {when}" if when else ""), help)


RULE = Rule("index-out-of-bounds", __doc__, diagnose)
