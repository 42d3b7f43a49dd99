"""The search: edits that the cause points to, then other edits, then gradients, and weights last."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from fxlint.analysis.engine.paths import Exploration
from fxlint.capture.core.compiling import without_compiling
from fxlint.capture.core.program import Program, at_sizes
from fxlint.config import Options
from fxlint.finding import SEVERITY_RANK, Finding
from fxlint.ops.traits import Trait
from fxlint.rules._findings import Flagged, flagged_alarms, flagged_in
from fxlint.sandbox.isolation import sandboxed
from fxlint.torch_compat.dispatch import without_modes
from fxlint.witness import proposals, sizes
from fxlint.witness.budgets import Budget
from fxlint.witness.descent import descend, goals_of
from fxlint.witness.edits import Edit, applied, weight_edits
from fxlint.witness.observer import LayerOutputs
from fxlint.witness.proof import is_sole_cause, stale_memory, symptom_of
from fxlint.witness.result import Witness
from fxlint.witness.space import Variable, variables_of
from fxlint.witness.suspects import Sign, Suspect, suspect_of, upstream
from fxlint.witness.trial import BrokenAssumption, Runner, Tensors

Key = tuple[str, str | None, int | None]

_COMBINATIONS = 300
_SEEDS = 40
_SHARE_FOR_INPUTS = 0.6
"""Of the budget for one finding. The rest is kept for the weights, which a slow model would never come to."""


class _Candidate(NamedTuple):
    changed: Tensors
    edits: tuple[Edit, ...] | None


def key_of(finding: Finding) -> Key:
    return finding.rule, finding.file, finding.line


def suspects_in(found: Exploration, is_wanted: Callable[[Flagged], bool]) -> list[tuple[int | None, Suspect]]:
    """The findings that a run could show, the gravest first, each with the batch size that it needs."""
    # One row fails any deviation over the batch, and says nothing about the program.
    analyses = [(None, path) for path in found.paths] + [
        each for each in found.other_batches.items() if each[0] > 1
    ]
    suspects = [
        (rows, suspect)
        for rows, path in analyses
        for each in (flagged_in(path) if rows is None else flagged_alarms(path))
        if is_wanted(each) and (suspect := suspect_of(each, path))
    ]
    return sorted(suspects, key=lambda each: -SEVERITY_RANK[each[1].finding.severity])


def find_witnesses(
    program: Program,
    found: Exploration,
    options: Options,
    suspects: Sequence[tuple[int | None, Suspect]],
    budget: Budget,
) -> dict[Key, Witness]:
    """By rule, file and line, an input for each suspect that the search could bring about."""
    witnesses: dict[Key, Witness] = {}
    spent: dict[Key, float] = {}
    with really_running():
        recordings = [path.recording for path in found.paths]
        example = Runner(program, options, recordings)
        for rows, suspect in suspects:
            key, is_note = key_of(suspect.finding), suspect.finding.severity == "note"
            left = (budget.for_a_note if is_note else budget.for_a_warning) - spent.get(key, 0)
            if key in witnesses or left <= 0 or sum(spent.values()) >= budget.in_all:
                continue
            if rows is not None:
                settings = [(f"the batch has {rows} rows", sizes.with_batch_of(program, rows))]
            else:
                settings = [
                    ("", program),
                    *(() if budget.is_short else sizes.at_other_sizes(program, options)),
                ]
            for setting, resized in settings:
                runner = example if resized is program else Runner(resized, options, recordings)
                search = _Search(suspect, runner, setting, options, budget, left / len(settings))
                witness = search.run()
                spent[key] = spent.get(key, 0) + search.spent
                if witness:
                    witnesses[key] = witness
                    break
    return witnesses


@contextmanager
def really_running() -> Iterator[None]:
    """Around the use of a `Runner`: no op is skipped, compiled or sent to a GPU that is not there."""
    with without_modes(), sandboxed(as_gpu=True), without_compiling():
        yield


class _Search:
    def __init__(
        self, suspect: Suspect, runner: Runner, setting: str, options: Options, budget: Budget, allowed: float
    ) -> None:
        self._suspect, self._runner, self._setting, self._options = suspect, runner, setting, options
        self._tensors = {**runner.weights, **runner.inputs}
        self._variables = [self._at_these_sizes(each) for each in variables_of(suspect, self._tensors)]
        self._budget, self._start, self._allowed = budget, budget.clock(runner), allowed

    @property
    def spent(self) -> float:
        return self._budget.clock(self._runner) - self._start

    def run(self) -> Witness | None:
        inputs = [each for each in self._variables if not each.is_weight]
        weights = [each for each in self._variables if each.is_weight]
        edits = proposals.single_edits(inputs)
        edits = proposals.most_telling(edits) if self._budget.is_short else edits
        guided = list(dict.fromkeys(proposals.guided(self._suspect, edits)))
        stale = stale_memory(self._suspect, self._runner)
        if witness := self._tried(_Candidate(stale, ())):
            return witness
        if self._suspect.sign in (Sign.NO_GRADIENT, Sign.STALE_MEMORY):
            return None
        if witness := self._with_other_draws():
            return witness
        stages = [(self._of_inputs(inputs, edits, guided), _SHARE_FOR_INPUTS if weights else 1)]
        if weights:
            stages.append((self._of_weights(weights, guided), 1))
        for candidates, share in stages:
            for candidate in candidates:
                if candidate is not None and (witness := self._tried(candidate)):
                    return self._simplified(witness)
                if self.spent > share * self._allowed:
                    break
        return None

    def _with_other_draws(self) -> Witness | None:
        draws = (each for each in upstream(self._suspect.values) if each.has(Trait.RANDOM))
        # Nearly everything has a dropout before it, which decides nothing for a tensor of any size.
        is_random = any("dropout" not in (each.info.called_as or each.name) for each in draws)
        for seed in range(1, _SEEDS + 1) if is_random else ():
            self._runner.runs += 1  # The copy counts its own, and the budget reads this one.
            if witness := self._tried(_Candidate({}, ()), self._runner.with_seed(seed)):
                return witness
        return None

    def _of_inputs(
        self, inputs: Sequence[Variable], edits: Sequence[Edit], guided: Sequence[proposals.Proposal]
    ) -> Iterator[_Candidate | None]:
        yield from map(self._edited, dict.fromkeys([*guided, *((edit,) for edit in edits)]))
        # Gradients can tune an input onto a single bad point, which data would hardly ever hit.
        if not self._budget.is_short or (self._suspect.alarm and self._suspect.alarm.hazard.is_a_limit):
            yield from self._descents([each for each in inputs if _is_smooth(each)], [{}])
        favoured = [edit for proposal in guided for edit in proposal]
        yield from map(self._edited, proposals.combined(edits, favoured, _COMBINATIONS))

    def _of_weights(
        self, weights: Sequence[Variable], guided: Sequence[proposals.Proposal]
    ) -> Iterator[_Candidate | None]:
        changes = list(weight_edits(weights))
        if self._budget.is_short:  # Weights grow in training, but do not land on 0.
            yield from (self._edited(each) for each in changes if each[:1] and each[0].value != 0)
            return
        yield from map(self._edited, changes)
        bases = [found.changed for proposal in guided[:8] if (found := self._edited(proposal))]
        yield from self._descents(weights, [{}, *bases[:2]])
        yield from (self._edited((*proposal, *change)) for proposal in guided[:8] for change in changes)

    def _descents(self, variables: Sequence[Variable], starts: Sequence[Tensors]) -> Iterator[_Candidate]:
        for start, goal in itertools.product(starts, goals_of(self._suspect) if variables else ()):
            try:
                yield from (
                    _Candidate(point, None) for point in descend(goal, self._runner, start, variables)
                )
            except BrokenAssumption:
                continue

    def _edited(self, edits: tuple[Edit, ...]) -> _Candidate | None:
        changed = applied(edits, self._tensors, self._variables)
        return None if changed is None else _Candidate(changed, edits)

    def _tried(self, candidate: _Candidate, runner: Runner | None = None) -> Witness | None:
        runner, changed = runner or self._runner, candidate.changed
        try:
            symptom = symptom_of(self._suspect, runner, changed, runner.run(changed))
            if symptom is None or not self._are_layers_in_range(changed):
                return None
            if self._budget.wants_sole_cause and not is_sole_cause(self._suspect, runner, changed):
                return None
        except BrokenAssumption:
            return None
        return Witness(self._suspect.finding, runner, changed, candidate.edits, symptom, self._setting)

    def _are_layers_in_range(self, changed: Tensors) -> bool:
        names = [each.name for each in self._variables if each.is_weight and each.name in changed]
        if not names or self._suspect.sign is Sign.STALE_MEMORY:
            return True
        self._runner.run(changed, layers := LayerOutputs([self._runner.weights[name] for name in names]))
        return layers.largest <= self._options.scale

    def _simplified(self, witness: Witness) -> Witness:
        """Without the changes that the failure does not need."""
        if witness.edits is None:
            for name in list(witness.changed)[:8]:
                fewer = {key: each for key, each in witness.changed.items() if key != name}
                witness = self._tried(_Candidate(fewer, None)) or witness
            return witness
        for edit in witness.edits[:8] if len(witness.edits) > 1 else ():
            candidate = self._edited(tuple(each for each in witness.edits or () if each is not edit))
            witness = (candidate and self._tried(candidate)) or witness
        for edit in witness.edits or ():
            others = witness.edits or ()
            milder = (
                self._edited(tuple(less if each is edit else each for each in others)) for less in edit.milder
            )
            witness = next(filter(None, map(self._tried, filter(None, milder))), witness)
        return witness

    def _at_these_sizes(self, variable: Variable) -> Variable:
        """A range such as `0..N-1` spans every N in the analysis, and here N has one value."""
        program = self._runner.program
        declared = program.declared.get(variable.name)
        if declared is None or variable.is_weight:
            return variable
        ends: list[Any] = [at_sizes(end, program.example_sizes) for end in (declared.low, declared.high)]
        low = variable.low if ends[0] is None else max(variable.low, ends[0])
        return replace(
            variable, low=low, high=variable.high if ends[1] is None else min(variable.high, ends[1])
        )


def _is_smooth(variable: Variable) -> bool:
    return variable.example.is_floating_point() and not (variable.is_whole or variable.classes)
