"""A mean, extreme or deviation of too few elements.

## What it finds
A mean, max or min of a selection that can be empty; a `std` or `var` of one element, also with
one more row in the batch (with a batch of one, it is a note); a mean loss whose labels can all be
ignored. The last is a warning only if something points to the ignore value: the program writes it, the
example holds it, or `ignore_index` is set.

## Why it matters
The mean of nothing and the deviation of one value are NaN, and the max of nothing raises. An epsilon
added afterwards does not help.

## Example
```python
def foreground_error(error, foreground):
    return error[foreground].mean()
```

## Use instead
```python
def foreground_error(error, foreground):
    return error[foreground].sum() / foreground.sum().clamp(min=1)
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, op_name

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.hazard is not Hazard.EMPTY:
        return None
    name = op_name(alarm.value)
    if name.startswith("nll_loss"):
        return Diagnosis(
            f"every label {can(alarm)} ignored, and the mean loss over no labels is NaN",
            'use `reduction="sum"`, and divide by the number of kept labels with `.clamp(min=1)`',
        )
    if name == "pack_padded_sequence":
        help = "pass `lengths.clamp(min=1)`, and mask those rows of the result"
        return Diagnosis(f"a length {can(alarm)} 0, for which packing raises", help)
    if name in ("topk", "kthvalue"):
        help = "bound `k` by the size, as in `min(k, len(x))`"
        return Diagnosis(f"this {name} {can(alarm)} over fewer than k elements, which raises", help)
    if (alarm.flag.limit or 1) > 1:
        return Diagnosis(
            f"this {name} {can(alarm)} over a single element, which gives NaN",
            "skip it when there are fewer than 2 elements, or pass `correction=0`",
        )
    if alarm.flag.raises:
        return Diagnosis(
            f"this {name} {can(alarm)} over no elements, which raises",
            "test for an empty selection first, or keep the shape and mask with `masked_fill`",
        )
    return Diagnosis(
        f"this {name} {can(alarm)} over no elements, which gives NaN",
        "take the sum and divide by `max(count, 1)`, or return early when nothing is selected",
    )


RULE = Rule("empty-reduction", __doc__, diagnose)
