"""A NaN or inf that no other rule accounts for.

## What it finds
The op at which an output, a gradient or a buffer can turn non-finite, where nothing else is reported:
one of torch's own derivatives, a mask's -inf that wins a maximum, a combination of branches that was not
analysed. It is a note, and an error if it happens on the example.

## Why it matters
A report without findings says that nothing can be NaN or inf. This rule keeps that true. Torch's
derivatives divide too: that of `qr` by the diagonal of R, which is 0 for a matrix of low rank.

## Example
```python
def basis(vectors):
    return torch.linalg.qr(vectors).Q
```

## Use instead
```python
def basis(vectors):
    return torch.linalg.qr(vectors + 1e-3 * torch.eye(len(vectors))).Q
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.analysis.relations.derivatives import origin_of
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import op_name, result_name
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm
    from fxlint.analysis.result import Analysis
    from fxlint.source.sites import Site

_HELP = "`fxlint ranges` shows what is known of its arguments, and `fxlint.assume` can bound them"


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    value = alarm.value
    if alarm.hazard is Hazard.NON_FINITE_SOURCE:
        message = f"{result_name(value, 'a tensor')} is not proven to be finite on every step"
        return Diagnosis(message, "bound what is stored in it, or pass it through `fxlint.assume`")
    if alarm.hazard is not Hazard.NON_FINITE:
        return None
    at = alarm.slope_of or value
    written, order = origin_of(value)
    what = f"this {(written.name == 'where' and written.info.called_as) or op_name(written)}"
    given = [each.fact.proven for each in value.inputs if not each.fact.proven.is_finite]
    if given and not (value.info.is_derivative or written.name == "where"):
        return _passed_on(alarm, what, has_nan=any(anywhere(each.nan) for each in given))
    if value.info.is_derivative:
        what = f"the {'second derivative' if order > 1 else 'gradient'} of {what}"
    message = f"{what} {'is NaN or inf' if alarm.is_observed else 'is not proven finite'}"
    verb, help = "" if alarm.is_observed else "may ", _HELP
    if alarm.in_formula is Hazard.OVERFLOW:
        message += (
            f": it {verb}pass{'' if verb else 'es'} {number(value.dtype.max)}, where {value.dtype} ends"
        )
        help = "compute this in float32, or use bfloat16" if value.dtype.is_narrow else help
    elif alarm.in_formula is Hazard.ZERO_DIVISOR:
        message += f": its formula {verb}divide{'' if verb else 's'} by 0"
    return Diagnosis(message, help, at=at)


def _passed_on(alarm: Alarm, what: str, *, has_nan: bool) -> Diagnosis:
    """For an op that makes no NaN or inf of its own, and does harm with one that was expected."""
    verb = "takes" if alarm.is_observed else "may take"
    if has_nan and not anywhere(alarm.value.fact.likely.inf):
        help = "replace it before it is used, with `nan_to_num` or `torch.where`"
        return Diagnosis(f"{what} {verb} in a NaN, which then reaches a result", help)
    help = "leave the masked entries out, as with `torch.where`, or mask with a finite value"
    return Diagnosis(f"{what} {verb} in an infinity such as a mask's, which then reaches a result", help)


def untried_combinations(site: Site) -> Diagnosis:
    return Diagnosis(
        "both sides of this branch were analysed, but not with every outcome of the other branches",
        "where a branch only picks a value, `torch.where` needs no paths",
        at=site,
        severity="note",
    )


RULE = Rule("non-finite-result", __doc__, diagnose, precedence=6)
