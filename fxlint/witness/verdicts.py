"""Revising findings after the search: a failing input makes a warning, or with `--confirm` an error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fxlint.analysis.engine.paths import Exploration
from fxlint.capture.core.program import Program, is_weightless
from fxlint.config import Options
from fxlint.domain.hazards import Hazard
from fxlint.finding import Finding
from fxlint.policy import Policy
from fxlint.rules._findings import Flagged
from fxlint.torch_compat.wrappers import is_opaque
from fxlint.witness.budgets import short_budget, thorough_budget
from fxlint.witness.result import Witness
from fxlint.witness.search import find_witnesses, key_of, suspects_in
from fxlint.witness.suspects import sources_of

OnConfirmed = Callable[[Witness], str]
"""Does something with a failing input, and returns a note that says what."""

_MOST_BYTES = 2 << 30
_NOT_SOUGHT = (Hazard.INEXACT, Hazard.EMPTY, Hazard.UNINITIALIZED)
"""The short search leaves these notes alone: what it can try is harmless, or is known not to reach them."""


def is_worth_building_in_full(program: Program) -> bool:
    """Whether a program that was built without its values is small enough to run with them."""
    tensors = {id(each): each for each in program.tensors}.values()
    return is_weightless(program) and sum(each.numel() * each.itemsize for each in tensors) < _MOST_BYTES


def confirmer(
    program: Program, found: Exploration, options: Options, on_confirmed: OnConfirmed | None = None
) -> Callable[[Finding], Finding]:
    """Search, and return the function that revises each finding."""
    is_large = is_weightless(program)
    if is_large or any(map(is_opaque, program.inputs.values())):
        reason = "the model is too large to run" if is_large else "an input is not a plain tensor"
        note = f"no failing input was sought, since {reason}"
        return lambda finding: replace(finding, notes=(*finding.notes, note)) if options.confirm else finding
    policy = Policy(options)

    def is_wanted(flagged: Flagged) -> bool:
        return (options.confirm or _is_open_question(flagged)) and bool(policy.apply([flagged.finding]))

    suspects = suspects_in(found, is_wanted)
    places = {key_of(suspect.finding) for _, suspect in suspects}
    budget = thorough_budget(options) if options.confirm else short_budget(found, len(places))
    witnesses = find_witnesses(program, found, options, suspects, budget) if budget else {}
    notes = {key: (on_confirmed(each),) if on_confirmed else () for key, each in witnesses.items()}

    def revised(finding: Finding) -> Finding:
        witness = witnesses.get(key := key_of(finding))
        # Several findings can share a line and a rule, and the story must be that of the one that failed.
        if witness is None or (finding.location, finding.stack) != (
            witness.finding.location,
            witness.finding.stack,
        ):
            return finding
        if not options.confirm and finding.severity != "note":
            return finding
        if finding.trigger == "example":  # It has its failing input already.
            return replace(finding, notes=(*finding.notes, *notes[key]))
        return replace(
            finding,
            severity="error" if options.confirm else "warning",
            confirmed=True,
            failure=witness.sentence,
            trigger=witness.trigger,
            condition=witness.condition,
            notes=(*finding.notes, *notes[key]),
        )

    return revised


def _is_open_question(flagged: Flagged) -> bool:
    """Whether a finding is a note only for want of a cause, which a failing input would be."""
    finding, _, alarm = flagged
    if finding.severity != "note" or alarm is None or alarm.has_cause:
        return False
    # A gradient that only overflows is as large as the loss scale makes it.
    is_in_formula = alarm.hazard is Hazard.NON_FINITE or (
        alarm.value.info.is_derivative and alarm.value.is_cast
    )
    # What raises on other integers is most likely refusing them, as it should.
    refuses = alarm.flag.raises and any(
        each.dtype.kind == "int" and each.origins for each in sources_of([alarm.operand or alarm.value])
    )
    return not (is_in_formula or refuses or alarm.hazard in _NOT_SOUGHT or alarm.needs_optional_gradient)
