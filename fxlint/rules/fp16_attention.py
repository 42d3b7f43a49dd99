"""Attention on queries and keys in float16.

## What it finds
An explicit cast to float16 of a query or key that is not proven small, before fused or hand-written
attention; or a float16 product of queries and keys that likely overflows. Fused attention in a model
that is float16 throughout, or under autocast, is a note.

## Why it matters
Fused kernels compute scores in float32, so the output stays finite. Their gradients leave in float16,
though, and grow with the keys and with the loss scale until they pass 65,504. A hand-written product
overflows already in the forward pass, before it is scaled. bfloat16 has float32's range.

## Example
```python
def attend(q, k, v):
    return F.scaled_dot_product_attention(q.half(), k.half(), v.half()).float()
```

## Use instead
```python
def attend(q, k, v):
    return F.scaled_dot_product_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()).float()
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.softmax import is_shifted_exp
from fxlint.domain.arrays import highest
from fxlint.domain.dtypes import FLOAT16
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Condition, Diagnosis, Rule
from fxlint.rules._words import can
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis


_EXPLICIT_CASTS = {"half", "to", "type", "type_as", None}
_DEPTH = match.DEPTH + match.NEAR
_SMALL = 16
"""Queries and keys within this cannot overflow a score, in heads of up to 255 channels."""


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    value = alarm.value
    if alarm.hazard is not Hazard.OVERFLOW or not _is_score_product(value):
        return None
    casts = _narrowing_casts(value)
    return Diagnosis(
        f"this query-key product {can(alarm, 'reach')} {number(alarm.flag.reach)}, "
        "but float16 ends at 65,504",
        "use `F.scaled_dot_product_attention` or bfloat16, or make the scores in float32 with autocast off",
        causes=tuple((cast, "cast to float16 here") for cast in casts[:1]),
        effects=((_softmax_after(value) or value, "a softmax over inf is NaN"),),
    )


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    for value in analysis.values:
        is_fused = value.has(Trait.ATTENTION)
        if value.dtype is not FLOAT16 or value.position or value.info.phase != "forward":
            continue
        if not (is_fused or (_is_score_product(value) and not (value.alarm and value.alarm.has_evidence))):
            continue
        if casts := _narrowing_casts(value):
            yield _at_cast(casts[0], value, analysis)
        elif is_fused and not all(map(_is_small, value.args[:2])):
            yield Diagnosis(
                "this attention runs in float16, so its gradient can overflow while its output is finite",
                "train with a `GradScaler`, or use bfloat16",
                at=value,
                severity="note",
            )


def _at_cast(cast: Value, attention: Value, analysis: Analysis) -> Diagnosis:
    is_trained = attention.node in analysis.gradient_flow.carrying
    if is_trained:
        risk = "the backward pass can overflow while the forward pass stays finite"
        notes: tuple[str, ...] = (
            "gradients grow with the keys and with the loss scale, and float16 ends at 65,504",
        )
    else:
        risk, notes = "any value past 65,504 becomes inf", ()
    return Diagnosis(
        f"unbounded queries and keys are cast to float16 before attention, where {risk}",
        "use `.bfloat16()`, which has float32's range, or normalise the queries and keys first",
        at=cast,
        phase="backward" if is_trained else "forward",
        effects=((attention, "attention runs in float16 here"),),
        notes=notes,
    )


def _is_small(value: Value) -> bool:
    """Proven small, or normalised and then scaled by gains that are likely to stay small."""
    if highest(value.fact.proven.magnitude) <= _SMALL:
        return True
    steps = _upstream(tuple(_upstream((value,), narrow=True)), narrow=False)
    is_normalised = any(each.has(Trait.NORMALIZATION, Trait.NORM) or _is_root(each) for each in steps)
    return is_normalised and bool(highest(value.fact.likely.magnitude) <= 4 * _SMALL)


def _is_root(value: Value) -> bool:
    return abs(match.exponent_of(value) or 0) == 0.5


def _queries_and_keys(attention: Value) -> tuple[Value, ...]:
    return tuple(match.factors_of(attention) or attention.args[:2])


def _is_score_product(value: Value) -> bool:
    if not value.has(Trait.CONTRACTION) or value.dtype is not FLOAT16 or value.info.phase != "forward":
        return False
    return not any(each.is_weight for each in _queries_and_keys(value)) and _softmax_after(value) is not None


def _softmax_after(value: Value) -> Value | None:
    """A fused softmax, or the `exp` of one that is written out."""
    steps = match.consumers(
        [value], lambda each: (each.is_pointwise or each.is_movement) and each.dtype.is_float, _DEPTH
    )
    return next((each for each in steps if each.has(Trait.SOFTMAX) or is_shifted_exp(each)), None)


def _upstream(starts: tuple[Value, ...], narrow: bool) -> list[Value]:
    """The values behind these that reshaping, scaling and rotating lead to, within one width of dtype."""

    def is_inside(value: Value) -> bool:
        return value in starts or (value.dtype.is_float and value.dtype.is_narrow == narrow)

    def is_on_the_way(value: Value) -> bool:
        return is_inside(value) and (value.is_pointwise or value.has(Trait.MOVEMENT, Trait.JOIN))

    return list(filter(is_inside, match.producers(starts, is_on_the_way, _DEPTH)))


def _narrowing_casts(attention: Value) -> list[Value]:
    """The casts by which the program itself takes large, wide queries or keys down to float16."""
    operands = _queries_and_keys(attention)
    if all(map(_is_small, operands)):
        return []
    casts = _explicit_casts(operands)
    casts += _explicit_casts(tuple(earlier for each in casts for earlier in _narrow_before(each.args[0])))
    return [each for each in casts if not _narrow_before(each.args[0])]


def _explicit_casts(values: tuple[Value, ...]) -> list[Value]:
    casts = (each for each in _upstream(values, narrow=True) if each.is_cast and not each.is_weight)
    explicit = (each for each in casts if each.dtype is FLOAT16 and each.info.called_as in _EXPLICIT_CASTS)
    return [each for each in explicit if not _is_small(each)]


def _narrow_before(value: Value) -> list[Value]:
    """What a value was in float16, if it only went up to float32 for a moment, as for a rotary embedding."""
    upcasts = (each for each in _upstream((value,), narrow=False) if each.is_cast and each.origins)
    return [each for each in (value, *(cast.args[0] for cast in upcasts)) if each.dtype.is_narrow]


RULE = Rule(
    "fp16-attention",
    __doc__,
    diagnose,
    search,
    precedence=1,
    condition=Condition("weights", "if the queries, the keys or their gradients pass 65,504"),
)
