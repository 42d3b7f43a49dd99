"""A function outside its domain, or at the very edge of it.

## What it finds
`log`, `sqrt`, `acos`, `atanh`, a fractional power and the like, where the likely range leaves the
domain, or where a special value lands on a pole: the log of a probability that underflows, `atanh` of
a value clamped to 1. Also the inverse, Cholesky factor or `logdet` of a covariance or kernel matrix
that equal samples make singular, and the `logdet` of a learned matrix.

## Why it matters
Outside the domain the result is NaN, and at a pole it is inf. Probabilities do reach exactly 0 and 1:
in float32, sigmoid is 1 from 17, and softmax is 0 once a logit trails the largest by 104.

## Example
```python
def surprise(logits):
    return -logits.softmax(-1).log()
```

## Use instead
```python
def surprise(logits):
    return -logits.log_softmax(-1)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.match import unmoved
from fxlint.analysis.priors.layers import is_trained
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Condition, Diagnosis, Rule
from fxlint.rules._words import (
    can,
    epsilon,
    margin,
    off_the_pole,
    op_name,
    operand_code,
    result_name,
    subject,
)
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


_STABLE_FORMS = {"_softmax": "`log_softmax`", "sigmoid": "`F.logsigmoid`"}


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.value.has(Trait.NEEDS_FULL_RANK) and alarm.hazard is not Hazard.OVERFLOW:
        outcome = "its log-determinant is -inf" if "det" in alarm.value.name else "this raises"
        help = "add a small multiple of the identity, as in `a + 1e-4 * torch.eye(n)`"
        return Diagnosis(f"this matrix {can(alarm)} singular, and then {outcome}", help)
    if alarm.hazard not in (Hazard.POLE, Hazard.OUT_OF_DOMAIN):
        return None
    value, flag = alarm.value, alarm.flag
    name, limit = op_name(value), flag.limit or 0
    if value.name == "_ctc_loss":
        message = f"a target {can(alarm)} too long for its input, and the CTC loss is then inf"
        return Diagnosis(message, "pass `zero_infinity=True`, or drop such samples")
    code = operand_code(value, flag.operand)
    who = subject(code, f"the argument of this {name}")
    if alarm.hazard is Hazard.POLE:
        reached = next(
            (cause_set.value for cause_set in alarm.cause_sets if cause_set.value is not None), limit
        )
        message = f"{who} {can(alarm)} {number(reached)}, where {name} is infinite"
    else:
        side = (
            f"above {number(limit)}"
            if (flag.reach or 0) > limit
            else f"below {number(limit)}"
            if limit
            else "negative"
        )
        message = f"{who} {can(alarm)} {side}, where {name} {'raises' if flag.raises else 'is NaN'}"
    return Diagnosis(message, _help(alarm, name, code))


def _help(alarm: Alarm, name: str, code: str | None) -> str:
    dtype = alarm.value.dtype
    source = unmoved(alarm.operand).name if alarm.operand else ""
    if alarm.value.has(Trait.LOGARITHM) and source in _STABLE_FORMS:
        return f"use {_STABLE_FORMS[source]}, which stays finite"
    if alarm.value.has(Trait.LOGARITHM) and any(
        cause.is_underflow for each in alarm.cause_sets for cause in each.causes
    ):
        return "stay in log space: add log-probabilities, and combine them with `logsumexp`"
    if dtype.kind == "complex":
        return off_the_pole(code)
    if alarm.value.name == "binary_cross_entropy":
        return "pass logits to `binary_cross_entropy_with_logits`"
    bounds = {
        "acos": "-1 + {m}, 1 - {m}", "asin": "-1 + {m}, 1 - {m}", "atanh": "-1 + {m}, 1 - {m}",
        "erfinv": "-1 + {m}, 1 - {m}", "logit": "{m}, 1 - {m}", "acosh": "min=1 + {m}",
        "log1p": "min=-1 + {m}",
    }.get(name, "min={e}").format(m=margin(dtype), e=epsilon(dtype))  # fmt: skip
    return (
        f"use `{code}.clamp({bounds})`"
        if code
        else f"keep its argument inside the domain, as with `.clamp({bounds})`"
    )


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    for value in analysis.values:
        is_logdet = (
            value.name == "_linalg_slogdet" and value.info.called_as == "logdet" and not value.position
        )
        if is_logdet and is_trained(matrix := unmoved(value.args[0])) and matrix.info.source:
            yield Diagnosis(
                f"nothing keeps the determinant of {result_name(matrix, '')} positive, "
                "and `logdet` is NaN otherwise",
                "use `torch.linalg.slogdet(w).logabsdet`",
                at=value,
                condition=Condition("weights", "if an update takes the determinant past 0"),
            )


RULE = Rule("domain", __doc__, diagnose, search)
