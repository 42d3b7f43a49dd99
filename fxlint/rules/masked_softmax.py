"""A softmax over a row that can be all -inf.

## What it finds
A `softmax` or `log_softmax` whose mask can hide a whole row: a sample that is all padding, left
padding under a causal mask, a filter that drops every candidate. `scaled_dot_product_attention` keeps
such a row finite and is not reported; `nn.MultiheadAttention` with `need_weights=True` is.

## Why it matters
The row becomes NaN, and the next matrix product spreads it. Ignoring that position in the loss does
not help, because the gradient is NaN too.

## Example
```python
def attention_weights(scores, padding):
    return scores.masked_fill(padding, -torch.inf).softmax(-1)
```

## Use instead
```python
def attention_weights(scores, padding):
    return scores.masked_fill(padding, torch.finfo(scores.dtype).min).softmax(-1)
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.hazard is not Hazard.ALL_MASKED:
        return None
    if alarm.value.info.called_as == "multi_head_attention_forward":
        help = "leave each query one key, or pass `need_weights=False`, which keeps such a row finite"
    else:
        help = "keep one entry of each row unmasked, or fill with `torch.finfo(x.dtype).min` instead of -inf"
    return Diagnosis(f"a whole row of this softmax {can(alarm)} -inf, which makes it NaN", help)


RULE = Rule("masked-softmax", __doc__, diagnose)
