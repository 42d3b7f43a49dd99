"""Arithmetic that turns an intended inf into NaN, or adds it to a total.

## What it finds
`inf - inf`, `0 * inf` and `inf / inf`, where the inf is meant: a mask's fill, or the maximum of an
empty group. A sum, mean or loss that takes in such an inf, as label smoothing does over masked logits.
Also an input's NaN that is multiplied by a mask, which does not remove it. An inf that comes from
another fault is reported there instead.
Also a masked score that is then scaled by a learned factor, and the maximum of a row that is all masked.

## Why it matters
A masked entry has probability 0 and log-probability -inf, so an entropy over it is NaN, though its
limit is 0.

## Example
```python
def entropy(logits, illegal):
    allowed = torch.cat([logits.masked_fill(illegal, -torch.inf), logits[:, :1]], 1)
    log_p = allowed.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)
```

## Use instead
```python
def entropy(logits, illegal):
    allowed = torch.cat([logits.masked_fill(illegal, -torch.inf), logits[:, :1]], 1)
    log_p = allowed.log_softmax(-1)
    return -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
```
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.ir import Value
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Condition, Diagnosis, Rule
from fxlint.rules._words import can, op_name, result_name

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if (
        alarm.hazard is Hazard.NAN_INPUT
        and alarm.reaches_output
        and (product := _masking_product(alarm, analysis))
    ):
        return Diagnosis(
            f"{result_name(alarm.value, 'an input')} can hold NaN, and multiplying by a mask keeps it",
            "replace the NaN first, with `nan_to_num` or `torch.where`",
            at=product,
        )
    if alarm.hazard is Hazard.INFINITE_TERM:
        name = "loss" if alarm.value.has(Trait.LOSS, Trait.ELEMENTWISE_LOSS) else op_name(alarm.value)
        return Diagnosis(
            f"this {name} {can(alarm, 'take')} in an infinity such as a mask's, and is then infinite too",
            "leave the masked entries out, as with `masked_fill(mask, 0)`, or mask with a finite value",
        )
    if alarm.hazard is not Hazard.INVALID:
        return None
    name = alarm.value.name
    if name == "mul":
        what, help = "0 * inf", "select with `torch.where` or `masked_fill`, or clamp the infinite factor"
    elif alarm.value.has(Trait.ADDITION, Trait.TOTAL):
        what, help = (
            "inf - inf",
            "replace the inf first, as with `nan_to_num(neginf=0.0)`, or mask with a finite value",
        )
    else:
        what, help = (
            "inf / inf" if name == "div" else "given inf",
            "mask with a large finite value instead of inf",
        )
    return Diagnosis(f"this {op_name(alarm.value)} {can(alarm)} {what}, which is NaN", help)


def _masking_product(alarm: Alarm, analysis: Analysis) -> Value | None:
    """A product of the NaN with a mask that was made from the same input."""
    for value in analysis.values:
        if value.name == "mul" and alarm in value.fact.taint and value.info.phase == "forward":
            masks = (
                each
                for each in value.inputs
                if alarm not in each.fact.taint and each.fact.likely.contains(0).any()
            )
            if any(each.origins & alarm.value.origins for each in masks):
                return value
    return None


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    """A mask's inf passes through a product unharmed, but it is also the slope for the other factor."""
    for value in analysis.values:
        is_product = value.name in ("mul", "div") and len(value.inputs) == 2 and value.info.phase == "forward"
        if not is_product or value.info.is_derivative or value.fact.likely.is_finite:
            continue
        if (
            value.alarm
            and value.alarm.has_cause
            and (value.alarm.reaches_output or value.alarm.reaches_gradient)
        ):
            continue
        flow = analysis.gradient_flow
        for masked, factor in (value.inputs, value.inputs[::-1])[: 1 if value.name == "div" else 2]:
            infinite = [each for each in masked.fact.specials if math.isinf(each.value)]
            is_masked = bool(infinite) or anywhere(masked.fact.likely.inf & ~masked.fact.likely.has_finite)
            is_learned = any(
                analysis.by_node[each] is factor and each in flow.carrying
                for each in value.info.gradient_inputs
            )
            if masked.fact.taint or not (is_masked and is_learned and value.node in flow.receiving):
                continue
            causes = sorted(infinite[0].causes, key=lambda each: each.origin) if infinite else []
            yield Diagnosis(
                f"this {op_name(value)} takes a mask's inf, "
                f"which makes the gradient of {result_name(factor, 'its other operand')} NaN",
                "scale first and mask afterwards, or mask with a finite value",
                at=value,
                phase="backward",
                causes=tuple((analysis.values[each.origin], each.text) for each in causes),
                condition=Condition("input", "when any element is masked"),
            )


RULE = Rule("inf-arithmetic", __doc__, diagnose, search)
