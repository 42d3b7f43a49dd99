"""Revising findings after the search: one with a failing input becomes a confirmed error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fxlint.analysis.engine.paths import Exploration
from fxlint.capture.core.program import Program, is_weightless
from fxlint.config import Options
from fxlint.finding import Finding
from fxlint.policy import Policy
from fxlint.torch_compat.wrappers import is_opaque
from fxlint.witness.result import Witness
from fxlint.witness.search import find_witnesses, key_of

OnConfirmed = Callable[[Witness], str]
"""Does something with a failing input, and returns a note that says what."""

_MOST_BYTES = 2 << 30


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
        return lambda finding: replace(finding, notes=(*finding.notes, note))
    policy = Policy(options)
    witnesses = find_witnesses(program, found, options, lambda finding: bool(policy.apply([finding])))
    notes = {key: (on_confirmed(each),) if on_confirmed else () for key, each in witnesses.items()}

    def revised(finding: Finding) -> Finding:
        witness = witnesses.get(key := key_of(finding))
        # Several findings can share a line and a rule, and the story must be that of the one that failed.
        if witness is None or (finding.location, finding.stack) != (
            witness.finding.location,
            witness.finding.stack,
        ):
            return finding
        all_notes = (*finding.notes, *notes[key])
        return replace(finding, severity="error", confirmed=True, failure=witness.sentence, notes=all_notes)

    return revised
