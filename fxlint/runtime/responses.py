"""What is done about a fault: saving its batch, and raising, warning or calling the user's function."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from fxlint.errors import NumericalError
from fxlint.finding import Finding, HazardWarning
from fxlint.report.text import format_finding
from fxlint.runtime import batches, ranks
from fxlint.runtime.guarded_call import GuardedCall
from fxlint.runtime.settings import GuardOptions
from fxlint.runtime.verdict import Certainty, Fault
from fxlint.torch_compat.training import mesh_of


class News(NamedTuple):
    """A fault, as ranks tell each other of it."""

    error: NumericalError
    certainty: Certainty

    @property
    def order(self) -> tuple[Any, ...]:
        return self.certainty, self.error.step, self.error.rank


class Responder:
    def __init__(self, guard: GuardOptions, model: nn.Module | None) -> None:
        self._guard, self._model = guard, model
        self._told: set[object] = set()

    def news(self, step: GuardedCall, fault: Fault) -> News:
        rank, finding, saved = ranks.own_rank(), fault.finding, None
        if self._guard.save_to is not None and step.batch is not None and self._is_first("saved", finding):
            try:
                saved = batches.save(self._guard.save_to, step.batch, self._state(step), step.number, rank)
                note = f"the batch is saved in {saved}"
            except Exception as error:  # The fault matters more than its copy.
                note = f"the batch could not be saved: {type(error).__name__}: {error}"
            finding = replace(finding, notes=(*finding.notes, note))
        when = f"step {step.number:,}{f', rank {rank}' * ranks.is_distributed()}, {finding.phase} pass"
        message = f"{when}: {fault.headline}\n\n{format_finding(finding)}"
        return News(NumericalError(message, finding, step.number, rank, saved), fault.certainty)

    def _state(self, step: GuardedCall) -> dict[str, Any] | None:
        """The `state_dict` from before a call. No one rank has that of a sharded model."""
        model = self._model if self._guard.every == 1 else None
        if model is None or any(mesh_of(each) is not None for each in model.parameters()):
            return None
        state, before = model.state_dict(), step.buffers_before()
        state.update({name: before[name].clone() for name in state.keys() & before.keys()})
        return state

    def act(self, news: Sequence[News], cause: Exception | None = None) -> None:
        error, policy = min(news, key=lambda each: each.order).error, self._guard.on_fault
        if callable(policy):
            policy(error)
        elif policy == "raise":
            self._told.clear()
            raise error from cause
        elif self._is_first("warned", error.finding):
            file, line = error.finding.file or "<unknown>", error.finding.line or 0
            warnings.warn_explicit(str(error), HazardWarning, file, line)

    def _is_first(self, action: str, finding: Finding) -> bool:
        """A run that goes on after a fault may meet it at every step."""
        key = action, finding.rule, finding.location, finding.phase
        is_first = key not in self._told
        self._told.add(key)
        return is_first
