"""What really went wrong in a training run, as an error at the line where it started."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from fxlint.capture.live.observed import BadRate, Fault, NonFinite, Origin, Raised
from fxlint.finding import Finding
from fxlint.ops.table import traits_of
from fxlint.ops.traits import Trait
from fxlint.rules._findings import finding_of
from fxlint.rules._rule import Diagnosis
from fxlint.spelling import counted, excerpt, number

_NEVER_NON_FINITE = ("lossy-accumulation", "loss-scaling", "nonzero-in-grad-path", "blocked-gradient")
_OUT_OF_DOMAIN = r"math domain error|expected a \w+ input"
_ROOTS = ("sqrt", "pow")


def with_fault(findings: Sequence[Finding], fault: Fault | None) -> list[Finding]:
    """A warning that foretold the fault becomes the error, since it knows the cause."""
    if fault is None or (told := _told(fault)) is None:
        return list(findings)
    rule, diagnosis, symptom = told
    own = finding_of(rule, diagnosis)
    if isinstance(fault.what, NonFinite):
        own = replace(own, dtype=fault.what.origin.dtype)
    foretold = [
        each
        for each in findings
        if isinstance(fault.what, NonFinite)
        and (each.file, each.line) == (own.file, own.line)
        and each.severity != "note"
        and each.rule not in _NEVER_NON_FINITE
    ]
    best = min(
        foretold,
        key=lambda each: (each.rule == "half-overflow" != rule, each.column != own.column),
        default=own,
    )
    when = f"in iteration {fault.iteration:,}"
    if fault.last_batch is not None:
        when = f"with a batch of {counted(fault.last_batch, 'row')}, as the last one of an epoch is"
    error = replace(
        best,
        severity="error",
        confirmed=True,
        failure=f"fails {when}: {symptom}",
        trigger="example",
        condition=when,
    )
    return [error, *(each for each in findings if each is not best)]


def _told(fault: Fault) -> tuple[str, Diagnosis, str] | None:
    """The rule, what it says, and the symptom."""
    match fault.what:
        case NonFinite(origin, outlet):
            rule, message, help = _of_origin(origin)
            return rule, Diagnosis(message, help, at=origin.site, phase=origin.phase), outlet
        case BadRate(site, value):
            kind = "complex" if value.imag else "negative" if value.real < 0 else "not finite"
            help = "keep the schedule within its range, as with `max(0.0, 1 - step / total)`"
            shown = f"{value:.3g}" if value.imag else number(value.real)
            diagnosis = Diagnosis(f"the learning rate becomes {kind}", help, at=site, phase="update")
            return "domain", diagnosis, f"the optimizer is given a learning rate of {shown}"
        case Raised(site, error):
            symptom = f"the script raises {type(error).__name__}: {excerpt(error)}"
            if isinstance(error, ZeroDivisionError):
                return (
                    "div-by-zero",
                    Diagnosis("this divides by 0", "divide by `max(n, 1)`", site, phase="update"),
                    symptom,
                )
            if isinstance(error, OverflowError) or re.match(_OUT_OF_DOMAIN, str(error)):
                rule = "exp-overflow" if isinstance(error, OverflowError) else "domain"
                return (
                    rule,
                    Diagnosis("this number is out of range", "bound it first", site, phase="update"),
                    symptom,
                )
            if fault.last_batch is not None:
                message = "the last batch of an epoch has too few rows for this"
                return (
                    "empty-reduction",
                    Diagnosis(message, "pass `drop_last=True` to the DataLoader", site),
                    symptom,
                )
    return None


def _of_origin(origin: Origin) -> tuple[str, str, str]:
    traits, gives = traits_of(origin.op), "NaN" if origin.has_nan else "inf"
    what = f"this `{origin.op.strip('_').removeprefix('linalg_')}`" if origin.op else "this line"
    if origin.kind == "from outside":
        return (
            "non-finite-input",
            f"{what} is given a tensor that holds {gives}",
            "clean the data, or skip such rows",
        )
    if origin.kind == "written":
        return "non-finite-weight", f"this line writes {gives} into a weight", "write a finite value"
    if origin.kind == "from a mask":
        rule = "masked-softmax" if traits & {Trait.SOFTMAX, Trait.ATTENTION} else "inf-arithmetic"
        return (
            rule,
            f"{what} turns a mask's infinity into {gives}",
            "mask with a finite value, or with `torch.where`",
        )
    if origin.phase == "backward" and not (origin.dtype == "float16" and not origin.has_nan):
        return (
            "singular-gradient",
            f"the gradient of {what} is {gives}",
            "keep its argument away from that point",
        )
    if Trait.DIVISION in traits or origin.op.endswith(("div", "rsqrt")):
        return "div-by-zero", f"this divides by 0, or by too little, and gives {gives}", _guard(origin)
    if traits & {Trait.LOGARITHM, Trait.ENDS_AT_ONE} or (origin.op in _ROOTS and origin.has_nan):
        return (
            "domain",
            f"the argument of {what} is outside its domain, which gives {gives}",
            "clamp the argument",
        )
    if Trait.EXPONENTIAL in traits:
        return "exp-overflow", f"{what} overflows", "subtract the maximum first, or work with logarithms"
    if origin.has_nan and traits & {Trait.REDUCTION, Trait.LOSS}:
        return (
            "empty-reduction",
            f"{what} is over too few elements, and gives NaN",
            "skip it when there are too few",
        )
    if origin.dtype == "float16":
        return "half-overflow", f"{what} passes 65,504, where float16 ends", "compute this in float32"
    return (
        "non-finite-result",
        f"{what} gives {gives}",
        "if the weights have been growing, lower the learning rate",
    )


def _guard(origin: Origin) -> str:
    if origin.dtype == "float16":
        return "keep this in float32, or add an epsilon that float16 can hold, such as 1e-4"
    return "add an epsilon to the divisor, or skip the case in which it is 0"
