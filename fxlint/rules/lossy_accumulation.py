"""A count or moving average that stalls in 16 bits.

## What it finds
A scatter, a `cumsum` or a total in a loop that adds up more than 2,048 terms of one sign in float16,
or 256 in bfloat16. Also a 16-bit buffer or parameter that `forward` adds to on every step, or moves by
so small a share that the update rounds away.

## Why it matters
Once the update is below half the spacing of the floats, the value stops changing. Nothing is NaN, and a
teacher network or a running statistic just stays where it was.

## Example
```python
def histogram(values, slot):
    return values.new_zeros(4).bfloat16().index_add(0, slot, torch.ones_like(values).bfloat16())
```

## Use instead
```python
def histogram(values, slot):
    return values.new_zeros(4).float().index_add(0, slot, torch.ones_like(values).float())
```
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.index_maps import reduced_axes
from fxlint.analysis.ir import Value, number_in, unmoved
from fxlint.domain.dtypes import DType
from fxlint.domain.hazards import Hazard
from fxlint.domain.sizes import is_static
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import can, result_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


_HELP = "keep it in float32, and cast where it is read"
_ADDITIONS = {"add", "sub", "index_add", "scatter_add", "addcmul"}
_DEPTH = 12


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    if alarm.hazard is not Hazard.STALL:
        return None
    flag = alarm.flag
    message = f"this count {can(alarm, 'reach')} {number(flag.reach)}"
    message += f", but in {alarm.value.dtype} it stalls at {number(flag.limit)}"
    return Diagnosis(message, "count in float32 or an integer dtype")


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    for source, update in analysis.recording.updates.items():
        old, new = analysis.by_node[source], analysis.by_node[update]
        kept = _share_of(old, new, _DEPTH) if _is_16_bit(new.dtype) else None
        name, dtype = result_name(old, "this state"), new.dtype
        if kept == 1 and unmoved(new).name in _ADDITIONS:
            stall = number(dtype.exact_integers)
            yield Diagnosis(
                f"{name} is a running total in {dtype}, which stalls at {stall} times its step", _HELP, at=new
            )
        # Changes below half the spacing are lost: at this rate, any gap under a quarter of the value.
        elif kept is not None and 0 < 1 - kept <= 2 * dtype.eps:
            message = f"{name} moves by {1 - kept:.2g} of the gap on each step, which {dtype} rounds away"
            yield Diagnosis(message, _HELP, at=new)
    yield from _long_loops(analysis)
    for value in analysis.values:
        is_new = (
            _is_16_bit(value.dtype)
            and value.info.phase == "forward"
            and not (value.alarm and value.alarm.has_cause)
        )
        if is_new and (terms := _terms_in_a_total(value)) > value.dtype.exact_integers:
            message = (
                f"this adds up {number(terms)} terms of one sign in {value.dtype}, which loses the later ones"
            )
            yield Diagnosis(message, "accumulate in float32", at=value)


def _terms_in_a_total(value: Value) -> int:
    """How many terms of one sign a running sum has, or a slot of a scatter on average."""
    if value.name == "cumsum":
        terms, sizes, slots = value.args[0], [value.shape[axis] for axis in reduced_axes(value)], []
    elif value.name in ("index_add", "scatter_add") or (
        value.name == "index_put" and value.argument(3, "accumulate")
    ):
        terms = value.args[2 if value.name == "index_put" else 3]
        sizes, slots = list(terms.shape), list(value.shape)
    else:
        return 0
    if terms.fact.likely.min < 0 < terms.fact.likely.max or not is_static((*sizes, *slots)):
        return 0
    return int(math.prod(sizes) // max(math.prod(slots), 1))


def _is_16_bit(dtype: DType) -> bool:
    return dtype.is_float and dtype.opmath is not dtype


def _share_of(old: Value, new: object, depth: int) -> float | None:
    """The factor on `old`, if `new` is that times `old` plus other terms; None if it is not linear in it."""
    if new is old:
        return 1.0
    if not isinstance(new, Value) or new.index < old.index or not depth:
        return 0.0
    name = new.name
    shares = [_share_of(old, arg, depth - 1) for arg in new.args[:2]]
    first, second = (*shares, 0.0, 0.0)[:2]
    if first is None or second is None:
        return None
    if (
        new.is_movement
        or new.is_cast
        or name in ("fxlint::approximately", "index_add", "scatter_add", "addcmul")
    ):
        return first
    weight: float | None = number_in(new.argument(2, "alpha", 1))
    if name in ("add", "sub", "lerp") and weight is not None:
        return first * (1 - weight * (name == "lerp")) + second * weight * (-1 if name == "sub" else 1)
    constant = next((n for arg in new.args[:2] if (n := number_in(arg)) is not None), None)
    if name == "mul" and constant is not None:
        return float((first + second) * constant)
    return None if name in ("mul", "where", "maximum", "minimum") and (first or second) else 0.0


def _long_loops(analysis: Analysis) -> Iterator[Diagnosis]:
    lengths: dict[Value, int] = {}
    for value in analysis.values:
        if value.name == "add" and _is_16_bit(value.dtype) and value.info.phase == "forward":
            earlier = (
                lengths[each]
                for each in value.inputs
                if each in lengths and each.info.site == value.info.site
            )
            lengths[value] = 1 + max(earlier, default=0)
            if lengths[value] == value.dtype.exact_integers:
                message = (
                    f"this loop adds over {number(lengths[value])} terms, and in {value.dtype} that stalls"
                )
                yield Diagnosis(message, "accumulate in float32", at=value)


RULE = Rule("lossy-accumulation", __doc__, diagnose, search)
