"""A NaN or inf that comes in with the batch.

## What it finds
An input of the example that holds NaN or inf, which then reaches an output or a gradient. An additive
mask of 0 and -inf is not reported, nor is an input that the program tests with `isnan`, `isfinite` or
`nan_to_num`.

## Why it matters
Every op after it gives NaN too, and none of them is at fault. The cause lies in the data or its loading.

## Example
```python
def total(readings):
    return readings.square().sum()
```

## Use instead
```python
def total(readings):
    return readings.nan_to_num(0.0, 0.0, 0.0).square().sum()
```
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._sources import cast_note, first_use, holding
from fxlint.spelling import quoted

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis
    from fxlint.source.sites import Site

_ON_ARRIVAL = "in the example, before the model has done anything"
_HELP = "look at the data and its loading; if such values are expected, replace them with `nan_to_num` first"


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    spoilt = [
        each for each in analysis.spoilt_sources if each.info.source and each.info.source.kind == "input"
    ]
    if alarm.hazard is not Hazard.NON_FINITE_SOURCE or alarm.value not in spoilt:
        return None
    is_computed = alarm.value.info.source is not None and alarm.value.info.source.is_built_in_python
    when = "as it comes from NumPy or Python" if is_computed else _ON_ARRIVAL
    return Diagnosis(
        f"{holding(spoilt)} {when}",
        "look at the code that computes it, which fxlint cannot follow" if is_computed else _HELP,
        effects=first_use(alarm.value),
        notes=cast_note(alarm.value, analysis),
    )


def in_arguments(names: Sequence[str], nowhere: Site) -> Diagnosis:
    """For arguments that are no plain tensors."""
    verb = "holds" if len(names) == 1 else "hold"
    return Diagnosis(f"{quoted(names, limit=4)} {verb} NaN {_ON_ARRIVAL}", _HELP, at=nowhere)


RULE = Rule("non-finite-input", __doc__, diagnose, precedence=7)
