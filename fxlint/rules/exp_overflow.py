"""An exponential, power or product that passes the dtype's largest value.

## What it finds
`exp`, `sinh`, `pow`, `prod` and other ops whose likely range overflows. A learned layer's output is
taken to reach ±1000 (`--scale`). Subtracting the maximum, also per segment, or a `clamp` clears it.
A complex `exp` grows with the real part of its argument, and `sin` and `cos` with the imaginary part.

## Why it matters
`exp` is inf from 88.7 in float32 and bfloat16, and from 11.1 in float16. The next division or
subtraction makes that NaN. Scores that start small grow in training, so the fault comes late.

## Example
```python
def weights(scores):
    raw = scores.exp()
    return raw / (raw.sum(-1, keepdim=True) + 1e-8)
```

## Use instead
```python
def weights(scores):
    raw = (scores - scores.amax(-1, keepdim=True)).exp()
    return raw / raw.sum(-1, keepdim=True)
```
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from fxlint.domain.hazards import Hazard
from fxlint.ops.complex_functions import GROWING_PART
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, op_name, operand_code, subject
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    value = alarm.value
    if alarm.hazard is not Hazard.OVERFLOW or (value.dtype.is_narrow and not value.has(Trait.EXPONENTIAL)):
        return None
    name, dtype = op_name(value), value.dtype
    if dtype.kind == "complex" and (diagnosis := _complex_overflow(alarm)):
        return diagnosis
    if not value.has(Trait.EXPONENTIAL) or value.first is None:
        help = "work with logarithms, or bound the factors with `clamp`"
        return Diagnosis(f"this {name} {can(alarm, 'pass')} {number(dtype.max)}, the largest {dtype}", help)
    limit = math.log2(dtype.max) if value.name == "exp2" else math.log(dtype.max)
    who = subject(operand_code(value), f"the argument of this {name}")
    message = f"{who} {can(alarm, 'pass')} {limit:.1f}, where {name} overflows {dtype}"
    if not (alarm.reaches_output or alarm.raises_at) and alarm.reaches_gradient:
        message += "; the output stays finite, but the gradient is NaN"
    help = "subtract the maximum first, work with logarithms, or keep the argument well below that limit"
    users = [user for user in value.users if user.info.phase == "forward"]
    if any(user.has(Trait.LINEAR, Trait.SCATTER) and user.name != "mean" for user in users):
        help = "subtract the maximum first, or use `softmax` or `logsumexp`"
    elif any(user.name in ("add", "log1p") for user in users):
        help = "use a stable form such as `sigmoid`, `softplus` or `logaddexp`"
    return Diagnosis(message, help)


def _complex_overflow(alarm: Alarm) -> Diagnosis | None:
    value = alarm.value
    name, dtype = op_name(value), value.dtype
    who = subject(operand_code(value), f"the argument of this {name}")
    if value.name == "sgn":
        return Diagnosis(
            f"{who} {can(alarm)} subnormal, and dividing by its modulus then overflows {dtype}",
            "divide by `z.abs().clamp(min=1e-12)` instead",
        )
    part = "real" if value.name == "sigmoid" else GROWING_PART.get(value.name)
    if part is None:
        return None
    limit = math.log2(dtype.max) if value.name == "exp2" else math.log(dtype.max)
    side = "-" if value.name == "sigmoid" else "" if value.name.startswith("exp") else "±"
    return Diagnosis(
        f"the {part} part of {who} {can(alarm, 'pass')} {side}{limit:.1f}, where {name} overflows {dtype}",
        f"clamp the {part} part first; for a pure rotation, use `torch.polar`",
    )


RULE = Rule("exp-overflow", __doc__, diagnose)
