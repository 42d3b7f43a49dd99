"""A witness: an input on which a finding happens, and the sentence that reports it."""

from __future__ import annotations

from dataclasses import dataclass

from fxlint.finding import Finding, Trigger
from fxlint.spelling import number, quoted
from fxlint.witness.edits import Edit, joined
from fxlint.witness.proof import Symptom
from fxlint.witness.suspects import Sign
from fxlint.witness.trial import Runner, Tensors

_MAX_WEIGHTS_NAMED = 2


@dataclass(frozen=True)
class Witness:
    finding: Finding
    runner: Runner
    """Runs the example, which may have other sizes than the one that was given."""
    changed: Tensors
    edits: tuple[Edit, ...] | None
    """What makes `changed` of the example, or None if gradients led there."""
    symptom: Symptom
    setting: str = ""
    """How the sizes differ, as in "the batch has 49 rows"."""

    @property
    def trigger(self) -> Trigger | None:
        if self.symptom.sign is Sign.STALE_MEMORY:
            return None
        return (
            "weights"
            if self.changed.keys() - self.runner.inputs.keys()
            else "size"
            if self.setting
            else "input"
        )

    @property
    def sentence(self) -> str:
        """Such as "fails when `mask[0]` is all false: the output holds NaN"."""
        remark = " (weights had to change)" * (self.trigger == "weights")
        return f"fails {self.condition}{remark}: {self.symptom.text}"

    @property
    def condition(self) -> str:
        if self.symptom.sign is Sign.STALE_MEMORY:
            return "when that memory happens to hold NaN"
        weights = [name for name in self.changed if name not in self.runner.inputs]
        draws = f"the random seed is {self.runner.seed}" if self.runner.seed else ""
        parts = [*filter(None, [self.setting, draws]), *self._changes(weights)]
        return f"when {joined(parts)}" if parts else "on the example input"

    def _changes(self, weights: list[str]) -> list[str]:
        if self.edits is None:
            inputs = [name for name in self.changed if name not in weights]
            return [self._certain_values(names) for names in (inputs, weights) if names]
        if len(weights) <= _MAX_WEIGHTS_NAMED:
            return [edit.text for edit in self.edits]
        of_inputs = [edit.text for edit in self.edits if edit.names[0] not in weights]
        return [*of_inputs, f"{quoted(weights, limit=3)} are larger"]

    def _certain_values(self, names: list[str]) -> str:
        size = max(self.changed[name].nan_to_num(0, 0, 0).abs().max().item() for name in names)
        verb = "takes" if len(names) == 1 else "take"
        return f"{quoted(names, limit=3)} {verb} certain values of up to {number(float(f'{size:.3g}'))}"
