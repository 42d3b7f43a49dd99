"""A float16 value past 65,504, or a float8 value past the end of its format.

## What it finds
A cast, sum, square, product or fill constant in float16 whose likely range does not fit. A gradient
that overflows only under loss scaling is a note, since `GradScaler` is there to absorb it. Also a
cast to float8, or a `_scaled_mm` into it, of values that are not scaled or clamped to fit.
A sum over all pixels is reported with the size from which it overflows, however small the example is.

## Why it matters
256 squared is already too large. The inf does not always show: after `rsqrt` it is a plain 0, which
silently blanks a token. A fill such as -1e9 raises. `float8_e5m2` overflows to inf, and the `fnuz` formats
to NaN. `float8_e4m3fn` saturates at ±448 in torch 2.13, and gives NaN in 2.11.

## Example
```python
def rms_normalise(x):
    x = x.half()
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()
```

## Use instead
```python
def rms_normalise(x):
    x = x.half().float()
    return (x * (x.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()).half()
```
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.index_maps import reduced_axes
from fxlint.analysis.priors.measured import measured_size
from fxlint.domain.dtypes import FLOAT16
from fxlint.domain.hazards import Hazard
from fxlint.domain.sizes import is_static
from fxlint.ops.float8 import saturates
from fxlint.ops.scaled_products import SCALED_PRODUCTS
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Condition, Diagnosis, Rule
from fxlint.rules._words import can, op_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm, Value
    from fxlint.analysis.result import Analysis
    from fxlint.domain.dtypes import DType

_SMALLEST_IMAGE = 64


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    value, flag, dtype = alarm.value, alarm.flag, alarm.value.dtype
    largest = number(dtype.max)
    if alarm.hazard is Hazard.INVALID and value.is_cast and not dtype.has_inf:
        return Diagnosis(
            f"this {can(alarm, 'cast')} inf to {dtype}, which has no inf and holds NaN in its place",
            f"clamp to ±{largest} before the cast, or mask after it",
        )
    if alarm.hazard is not Hazard.OVERFLOW or not dtype.is_narrow or value.has(Trait.EXPONENTIAL):
        return None
    if value.info.is_derivative and dtype.is_float8:
        return Diagnosis(
            f"the gradient is cast to {dtype} here, and past ±{largest} it {_outcome(dtype)}",
            "pass the gradient around the cast, as in `x + (quantized - x).detach()`, "
            "or scale it in a custom `backward`",
            severity="note",
        )
    if value.info.is_derivative:
        return Diagnosis(
            f"the gradient is cast to {dtype} here, and under loss scaling it can pass {largest}",
            "train with a `GradScaler`, which skips such steps, or use bfloat16",
            severity="note",
        )
    if flag.raises:
        constant = "" if dtype.is_float8 else ", or a constant such as -1e4"
        return Diagnosis(
            f"{number(flag.reach)} does not fit {dtype}, which ends at ±{largest}, so this raises",
            f"fill with `torch.finfo(x.dtype).min`{constant}",
        )
    message = (
        f"this {op_name(value)} {can(alarm, 'reach')} {number(flag.reach)}, but {dtype} ends at ±{largest}"
    )
    if (size := analysis.context and measured_size(value, analysis.context)) and alarm.has_cause:
        end = f"but {dtype} ends at" if size > dtype.max else f"which is close to {dtype}'s end at"
        message = f"this {op_name(value)} reaches {number(round(size))} on the example, {end} ±{largest}"
        help = "keep this layer in float32; `fxlint precision` finds all that must be, and tries it"
        when = "on the example" if size > dtype.max else "on a batch with somewhat larger values"
        return Diagnosis(message, help, condition=Condition("example" if size > dtype.max else "input", when))
    if not alarm.has_cause:
        message = f"this {op_name(value)} is not proven to stay within ±{largest}, where {dtype} ends"
    if dtype.is_float8:
        message += f"; a larger value {_outcome(dtype)}"
        help = _float8_help(value)
    elif value.is_cast:
        help = "keep it in float32, or scale it down before the cast"
    elif value.name in SCALED_PRODUCTS:
        help = "pass `out_dtype=torch.bfloat16`"
    elif value.name == "add" and any(each.fact.likely.min == value.dtype.min for each in value.inputs):
        help = "put the mask's value in with `masked_fill` or `torch.where`, instead of adding it"
    elif value.model and value.model.factors:
        help = "compute this in float32, with `.float()` operands and any autocast turned off"
    else:
        help = "compute this in float32, with `.float()` before it"
    return Diagnosis(message, help)


def _outcome(dtype: DType) -> str:
    if dtype.has_inf:
        return "becomes inf"
    return "is clipped, or is NaN in older releases of torch" if saturates(dtype) else "becomes NaN"


def _float8_help(value: Value) -> str:
    if value.name in SCALED_PRODUCTS:
        return "pass `out_dtype=torch.bfloat16`, and scale the result before it is cast"
    if not value.is_cast:
        return "compute this in float32, with `.float()` before it"
    end = f"{value.dtype.max:.0f}"
    return f"scale by `{end} / x.abs().amax().clamp(min=1e-12)`, or `.clamp(-{end}, {end})` before the cast"


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    """A sum over the pixels of a toy image fits float16, and that over a real one does not."""
    images = (each for each in analysis.values if each.info.source and each.info.source.kind == "input")
    areas = {math.prod(each.shape[2:]) for each in images if len(each.shape) > 3 and is_static(each.shape)}
    for total in analysis.values if areas else ():
        if (
            total.name != "sum"
            or total.dtype is not FLOAT16
            or total.info.phase != "forward"
            or total.info.is_derivative
        ):
            continue
        terms = total.args[0].fact
        count = math.prod(total.args[0].shape[axis] for axis in reduced_axes(total))
        is_over_pixels = isinstance(count, int) and any(
            area >= _SMALLEST_IMAGE and count % area == 0 for area in areas
        )
        is_flagged = terms.taint or (total.alarm and total.alarm.has_cause)
        if (
            is_over_pixels
            and not (is_flagged or terms.imprecision)
            and terms.likely.min >= 0
            and terms.likely.max >= 1
        ):
            if total.fact.likely.max * 2 < count * terms.likely.max:
                continue  # Its terms share out one total, as those of a softmax do.
            first = math.floor(FLOAT16.max / terms.likely.max) + 1
            yield Diagnosis(
                "this sum over all pixels passes 65,504, where float16 ends, on a larger image",
                "compute this in float32, with `.float()` before it",
                at=total,
                condition=Condition(
                    "size", f"from {number(first)} elements; the example has {number(count)}"
                ),
            )


RULE = Rule("half-overflow", __doc__, diagnose, search)
