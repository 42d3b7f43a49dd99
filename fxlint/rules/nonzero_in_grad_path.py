"""`nonzero` of a value that carries gradient, feeding a differentiable result.

## What it finds
`nonzero`, `argwhere` or `where(condition)` of a tensor that carries gradient, or of a comparison of
one, whose result goes into a differentiable output. Boolean indexing, and choices made from integers
such as labels or top-k routing, are notes. `.detach()` says that the choice is meant to be fixed.

## Why it matters
The choice gets no gradient, so nothing teaches the model what to select. It may also select nothing,
and its size makes the host wait for the device on every step.

## Example
```python
def mean_iou(overlap, union):
    present = union.nonzero()
    return (overlap[present] / union[present]).mean()
```

## Use instead
```python
def mean_iou(overlap, union):
    return (overlap / union.clamp(min=1e-6)).mean()
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.ir import Value
from fxlint.rules._rule import ALWAYS, Diagnosis, Rule
from fxlint.rules._words import operand_code, subject

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis


_HELP = "keep the shape fixed: weight by a mask or a soft score, and clamp the divisor"


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    for node, value in analysis.by_node.items():
        is_selection = value.name == "masked_select" or (value.name == "index" and _has_varying_mask(value))
        if not (is_selection or value.name == "nonzero") or value.fact.is_constant:
            continue
        flow = analysis.gradient_flow
        info = flow.info(node)
        if (
            info.decomposed_from
            or info.site.in_custom_function
            or node not in flow.feeding_differentiable_output
        ):
            continue
        if value.name == "nonzero" and flow.is_chosen_by_trainable(node):
            who = subject(operand_code(value), "a value")
            yield Diagnosis(
                f"`nonzero` picks by {who}, which carries gradient: the choice gets none, and may be empty",
                _HELP,
                at=info.site,
                notes=("the size of its result also makes the host wait for the device",),
            )
        else:
            message = (
                "this selection has a size that depends on data: it may be empty, and it stalls the device"
            )
            yield Diagnosis(message, _HELP, at=info.site, severity="note")


def _has_varying_mask(value: Value) -> bool:
    return any(each and each.dtype.kind == "bool" and not each.fact.is_constant for each in value.args[1])


RULE = Rule("nonzero-in-grad-path", __doc__, search=search, condition=ALWAYS)
