"""A mask that hides a NaN from the output but not from the gradient.

## What it finds
A NaN, an inf or an infinite slope that `where`, `masked_fill`, indexing or `nan_to_num` removes after
the op that met it. This includes NaN labels that are masked after the loss is computed.

## Why it matters
The backward pass still goes through the hidden entries, with a gradient of 0, and 0 times NaN or inf is
NaN. The loss looks healthy while the weights are destroyed.

## Example
```python
def safe_log(x):
    return torch.where(x > 0, x.log(), 0.0)
```

## Use instead
```python
def safe_log(x):
    return torch.where(x > 0, torch.where(x > 0, x, 1.0).log(), 0.0)
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.analysis.match import unmoved
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import op_name, result_name

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


_MASKS = Trait.SELECTION, Trait.MOVEMENT, Trait.SCATTER, Trait.CLAMP, Trait.EXPECTS_NAN


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if not alarm.reaches_gradient or alarm.reaches_output or alarm.raises_at:
        return None
    mask = _selection_after(alarm.slope_of) if alarm.slope_of else alarm.masked_at
    if mask is None or not mask.has(*_MASKS):
        return None
    effects = ((mask, "this hides it from the output only"),)
    if alarm.hazard is Hazard.NAN_INPUT:
        at, name = alarm.enters_gradient_at or mask, result_name(alarm.value, "an input")
        return Diagnosis(
            f"{name} can hold NaN, which is masked only after this {op_name(at)} and so reaches the gradient",
            "replace the NaN before any arithmetic, with `nan_to_num` or by indexing, and then mask",
            at=at,
            effects=effects,
        )
    at = alarm.slope_of or alarm.value
    return Diagnosis(
        f"this {op_name(at)} is masked out of the output, but its gradient is still NaN there",
        "mask the argument as well as the result, as in `where(ok, f(where(ok, x, 1)), 0)`",
        # That the program masks the bad point is reason enough to expect it.
        severity="note" if alarm.on_unlikely_path else "warning",
        at=at,
        effects=effects,
    )


def _selection_after(op: Value) -> Value | None:
    """A `where` shortly after an op, which chooses by a test on the op's own argument."""
    for user in match.consumers([op], lambda each: each.is_pointwise, match.NEAR - 1)[1:]:
        if (selection := match.selection_of(user)) and _tests(selection[0], op, match.NEAR - 1):
            return user
    return None


def _tests(mask: Value, op: Value, depth: int) -> bool:
    if mask is op or not depth:
        return False
    return any(
        unmoved(each) is unmoved(op.args[0]) or _tests(unmoved(each), op, depth - 1) for each in mask.inputs
    )


RULE = Rule("masked-nan-gradient", __doc__, diagnose, precedence=2)
