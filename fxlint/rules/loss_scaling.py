"""Float16 gradients that are scaled when they should not be, or are not when they should.

## What it finds
In a training run: gradients that are clipped before `GradScaler.unscale_`, an optimizer that steps on
scaled gradients, and float16 gradients that underflow where no loss is scaled. Only `fxlint run` and
`fxlint.watch` see these.

## Why it matters
Scaled gradients are some 65,536 times too large, so clipping shrinks each step by that much, and the loss
stays flat with no error. Without scaling, float16 turns a gradient below 3e-8 into 0.

## Example
```python
def train_step(loss, optimizer, scaler, weights):
    scaler.scale(loss).backward()
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    scaler.step(optimizer)
```

## Use instead
```python
def train_step(loss, optimizer, scaler, weights):
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    scaler.step(optimizer)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.rules._rule import ALWAYS, Condition, Diagnosis, Rule
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.capture.live.observed import Observed


def observe(observed: Observed) -> Iterator[Diagnosis]:
    for each in observed.still_scaled.values():
        if each.is_clipping:
            message = f"these gradients still hold the loss scale of {number(each.scale)}, so this clips them"
            message += " that many times too hard"
            help = "call `scaler.unscale_(optimizer)` before clipping"
        else:
            message = f"this steps on gradients that still hold the loss scale of {number(each.scale)}"
            help = "call `scaler.step(optimizer)` in place of `optimizer.step()`, and then `scaler.update()`"
        yield Diagnosis(message, help, at=each.site, phase="update", condition=ALWAYS)
    if underflow := observed.underflow:
        lost = f"float16 turns {underflow.lost_share:.0%} of it into 0" if underflow.lost_share else None
        size = f"is at most {underflow.largest:.1g}" if underflow.largest else "is below 3e-08"
        yield Diagnosis(
            f"the gradient here {size}, and {lost or 'float16 has few bits or none left for that'}",
            "scale the loss with `torch.amp.GradScaler`, or use bfloat16",
            at=underflow.site,
            phase="backward",
            condition=Condition("example", "on the batches that ran"),
        )


RULE = Rule("loss-scaling", __doc__, observe=observe)
