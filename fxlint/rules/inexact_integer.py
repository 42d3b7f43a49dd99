"""Positions or ids in a float that cannot tell them apart.

## What it finds
Whole numbers that are cast, promoted or counted into a float dtype past its last exact integer: 2^24
in float32, 2,048 in float16 and 256 in bfloat16. Counts are exempt, since a rounded count does no harm.
Also digits that are added up in a float and then cast to an integer, and a 16-bit phase
for `sin` or `cos` that is so large that its neighbours are a radian apart.

## Why it matters
Neighbouring positions get the same embedding, ids name the wrong row, and 999 becomes 1000 in
bfloat16, one past the end of its table.

## Example
```python
def position_code(x):
    return x + torch.arange(len(x)).bfloat16().sin()
```

## Use instead
```python
def position_code(x):
    return x + torch.arange(len(x)).float().sin().bfloat16()
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.match import unmoved
from fxlint.domain.arrays import highest
from fxlint.domain.dtypes import FLOAT32
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._phases import coarse_phases
from fxlint.rules._rule import Condition, Diagnosis, Rule
from fxlint.rules._words import can, from_which_size
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm, Value
    from fxlint.analysis.result import Analysis


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.hazard is not Hazard.INEXACT:
        return None
    flag = alarm.flag
    when = from_which_size(alarm, analysis.options.dims)
    message = (
        f"whole numbers here {can(alarm, 'reach', plural=True)} {number(flag.reach)}, "
        f"but {alarm.value.dtype} skips some above {number(flag.limit)}"
    )
    wider = "float64" if flag.reach > FLOAT32.exact_integers else "float32"
    return Diagnosis(message + (f", {when}" if when else ""), f"keep them in an integer dtype, or in {wider}")


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    for cast in analysis.values:
        if cast.is_cast and cast.dtype.kind == "int" and _outgrows_its_dtype(total := unmoved(cast.args[0])):
            limit, reach = total.dtype.exact_integers, highest(total.fact.likely.magnitude)
            yield Diagnosis(
                f"whole numbers here can reach {number(reach)}, "
                f"but {total.dtype} skips some above {number(limit)}",
                "convert to an integer dtype before the arithmetic, not after it",
                at=total,
                effects=((cast, "the cast keeps the rounded number"),),
                condition=Condition("input", f"when the result passes {number(limit)}"),
            )
    for found in coarse_phases(analysis):
        if found.running_sum is None:
            yield found.diagnosis


def _outgrows_its_dtype(value: Value) -> bool:
    """Whether sums and products of whole numbers, such as the digits of a code, pass the last exact one."""
    fact = value.fact
    is_arithmetic = value.has(Trait.ADDITION, Trait.TOTAL, Trait.CONTRACTION) or value.name == "mul"
    if not (is_arithmetic and value.dtype.is_float and fact.likely.whole) or fact.is_constant:
        return False
    is_mask_count = all(highest(each.fact.likely.magnitude) <= 1 for each in value.inputs)
    is_evidence = not (
        fact.imprecision or fact.is_unconstrained or fact.finite_taint or fact.taint or is_mask_count
    )
    return is_evidence and bool(highest(fact.likely.magnitude) > value.dtype.exact_integers)


RULE = Rule("inexact-integer", __doc__, diagnose, search)
