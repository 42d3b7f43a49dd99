"""A count or moving average that stalls in 16 bits.

## What it finds
A scatter, a `cumsum` or a total in a loop that adds up more than 2,048 terms of one sign in float16,
or 256 in bfloat16. Also a 16-bit buffer or parameter that `forward` adds to on every step, or moves by
so small a share that the update rounds away. In a training run, an update, a weight decay, an average or a
step counter that 16 bits lose, with the share of the weights that do not move.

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

from fxlint.analysis import match
from fxlint.analysis.index_maps import reduced_axes
from fxlint.analysis.ir import Value
from fxlint.analysis.match import unmoved
from fxlint.domain.hazards import Hazard
from fxlint.domain.sizes import is_static
from fxlint.ops.traits import Trait
from fxlint.rules._phases import coarse_phases
from fxlint.rules._rule import Condition, Diagnosis, Rule
from fxlint.rules._words import can, result_name
from fxlint.spelling import number, quoted

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis
    from fxlint.capture.live.observed import LostUpdates, Observed


_MOST_WEIGHTS = 0.5
_HELP = "keep it in float32, and cast where it is read"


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
        kept = _share_of(old, new, match.DEPTH) if new.dtype.is_low_precision else None
        name, dtype = result_name(old, "this state"), new.dtype
        is_signed = old.fact.likely.min < 0 or new.fact.likely.min < 0
        if analysis.recording.is_update and (old.is_weight or (kept == 1 and is_signed)):
            continue  # How much of these rounds away is measured as the program runs.
        if kept == 1 and (unmoved(new).has(Trait.ADDITION) or _adds_to_first(unmoved(new))):
            stall = number(dtype.exact_integers)
            yield Diagnosis(
                f"{name} is a running total in {dtype}, which stalls at {stall} times its step", _HELP, at=new
            )
        # Changes below half the spacing are lost: at this rate, any gap under a quarter of the value.
        elif kept is not None and 0 < 1 - kept <= 2 * dtype.eps:
            message = f"{name} moves by {1 - kept:.2g} of the gap on each step, which {dtype} rounds away"
            yield Diagnosis(message, _HELP, at=new)
    yield from _long_loops(analysis)
    yield from (each.diagnosis for each in coarse_phases(analysis) if each.running_sum)
    for value in analysis.values:
        is_new = (
            value.dtype.is_low_precision
            and value.info.phase == "forward"
            and not (value.alarm and value.alarm.has_cause)
        )
        if is_new and (terms := _terms_in_a_total(value)) > value.dtype.exact_integers:
            message = (
                f"this adds up {number(terms)} terms of one sign in {value.dtype}, which loses the later ones"
            )
            yield Diagnosis(message, "accumulate in float32", at=value)


def observe(observed: Observed) -> Iterator[Diagnosis]:
    averages: dict[object, LostUpdates] = {}
    # The last is kept where a line has both, and a lost update matters more than a lost decay.
    for each in sorted(observed.lost_updates.values(), key=lambda each: not each.is_decay):
        if not each.is_weight:
            averages[each.site.frames] = min(
                each, averages.get(each.site.frames, each), key=lambda one: one.share
            )
        elif each.share >= _MOST_WEIGHTS:
            what = "the weight decay" if each.is_decay else "this update"
            notes = [f"this concerns {quoted(each.names, limit=4)}"] * bool(each.names)
            notes += [
                "the learning rate was still rising, so later steps may be large enough"
            ] * observed.is_warming_up
            yield Diagnosis(
                f"{what} rounds away in {each.dtype} for {each.share:.0%} of the weights, which do not move",
                "keep the weights in float32, and compute under `torch.autocast`",
                at=each.site,
                severity="note" if observed.is_warming_up else "warning",
                phase="update",
                notes=tuple(notes),
                condition=Condition("example", "on each step that was measured"),
            )
    for each in averages.values():
        if each.share >= _MOST_WEIGHTS:
            note = f"{each.share:.0%} of its elements did not move on the steps that were measured"
            yield Diagnosis("", "", at=each.site, notes=(note,))


def _terms_in_a_total(value: Value) -> int:
    """How many terms of one sign a running sum has, or a slot of a scatter on average."""
    if value.name == "cumsum":
        terms, sizes, slots = value.args[0], [value.shape[axis] for axis in reduced_axes(value)], []
    elif value.has(Trait.SCATTER) and (scatter := match.scatter_of(value)) and scatter.reduce == "sum":
        terms, sizes, slots = scatter.source, list(scatter.shape), list(value.shape)
    else:
        return 0
    is_signed = isinstance(terms, Value) and terms.fact.likely.min < 0 < terms.fact.likely.max
    if is_signed or not is_static((*sizes, *slots)):
        return 0
    return int(math.prod(sizes) // max(math.prod(slots), 1))


def _share_of(old: Value, new: object, depth: int) -> float | None:
    """The factor on `old`, if `new` is that times `old` plus other terms; None if it is not linear in it."""
    if new is old:
        return 1.0
    if not isinstance(new, Value) or new.index < old.index or not depth:
        return 0.0
    step = [(new.first, 1.0)] if new.is_copy or _adds_to_first(new) else match.linear_step(new)
    shares = [
        (_share_of(old, part, depth - 1), weight)
        for part, weight in step or ((each, 0) for each in new.inputs)
    ]
    if any(share is None for share, _ in shares):
        return None
    if step is None:
        is_mixed = new.has(Trait.SELECTION, Trait.CLAMP) or new.name == "mul"
        return None if is_mixed and any(share for share, _ in shares) else 0.0
    return float(sum((share or 0) * weight for share, weight in shares))


def _adds_to_first(value: Value) -> bool:
    scatter = match.scatter_of(value) if value.has(Trait.SCATTER) else None
    return (scatter is not None and scatter.reduce == "sum") or value.name in (
        "addcmul",
        "fxlint::add_square",
    )


def _long_loops(analysis: Analysis) -> Iterator[Diagnosis]:
    lengths: dict[Value, int] = {}
    for value in analysis.values:
        if value.name == "add" and value.dtype.is_low_precision and value.info.phase == "forward":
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


RULE = Rule(
    "lossy-accumulation",
    __doc__,
    diagnose,
    search,
    condition=Condition("size", "once there have been enough terms or steps"),
    observe=observe,
)
