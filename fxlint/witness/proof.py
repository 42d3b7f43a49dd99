"""Deciding whether a run shows a finding: at its op, and in an output, a gradient or an exception."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fxlint.analysis.alarms.observed import non_finite_name
from fxlint.torch_compat.dispatch import storage_id
from fxlint.witness.observer import Incident, Observer
from fxlint.witness.suspects import Sign, Suspect
from fxlint.witness.trial import Outcome, Runner, Tensors, count_non_finite, dense


@dataclass(frozen=True)
class Symptom:
    """What the unmodified program shows."""

    sign: Sign
    text: str
    op: str | None = None
    """For a result that is finite but wrong, the op that goes wrong."""
    dtype: torch.dtype | None = None
    held: str | None = None
    """Which of NaN, inf and -inf an output holds."""
    is_in_gradient: bool = False
    parameter: str | None = None
    """The one that gets no gradient."""


def symptom_of(suspect: Suspect, runner: Runner, changed: Tensors, plain: Outcome) -> Symptom | None:
    """`plain` is the outcome of the run with nothing watching."""
    if suspect.sign is Sign.NO_GRADIENT:
        return _without_gradient(suspect, runner.run(changed, is_seed_random=True))
    if suspect.sign is Sign.STALE_MEMORY and not suspect.values:
        is_caused = plain.damage > runner.run({}).damage
        return _visible(plain, Sign.STALE_MEMORY) if is_caused else None
    may_look_fine = suspect.may_be_absorbed or suspect.sign in (Sign.WRAPS, Sign.ROUNDS, Sign.STALE_MEMORY)
    if not (may_look_fine or any(plain.damage)):
        return None

    def is_own(incident: Incident) -> bool:
        return incident.sign is suspect.sign and suspect.is_at(incident.place)

    def run(mends: Callable[[Incident], bool]) -> Outcome:
        return runner.run(changed, Observer(suspect, mends))

    watched = runner.run(changed, observer := Observer(suspect))
    incidents = observer.incidents
    if not (own := [each for each in incidents if is_own(each) and _is_in_its_pass(each, suspect)]):
        return None
    if suspect.sign is Sign.RAISES:
        # A NaN or a wrapped integer from further up would be the fault, and this only its effect.
        return _visible(plain, Sign.RAISES) if plain.error and incidents == own else None
    if suspect.sign is not Sign.STALE_MEMORY and watched.damage != plain.damage:
        return None
    mended = run(is_own)
    if mended.error is not None and watched.error is not None:  # It raises whatever this op gives.
        watched, mended = replace(watched, error=None), replace(mended, error=None)
    if mended.damage < watched.damage:
        return _visible(watched, suspect.sign)
    if may_look_fine and suspect.sign is not Sign.STALE_MEMORY:
        # A rounded count, or a number that stays a float, is off by no more than any float is.
        is_mild = suspect.sign is Sign.ROUNDS and suspect.finding.severity == "note"
        is_shown = (
            watched.error is None
            and mended.error is None
            and watched.differs_from(mended, in_integers=is_mild)
        )
        return (
            Symptom(suspect.sign, "the output is finite but wrong", own[0].place.op, own[0].dtype)
            if is_shown
            else None
        )

    def is_other(incident: Incident) -> bool:
        return incident.is_from_finite and not is_own(incident)

    # Another fault on the same input may be enough for the same damage.
    if (
        any(map(is_other, incidents))
        and run(lambda each: is_other(each) or is_own(each)).damage < run(is_other).damage
    ):
        return _visible(watched, suspect.sign)
    return None


def is_sole_cause(suspect: Suspect, runner: Runner, changed: Tensors) -> bool:
    """Whether mending the suspect's op leaves nothing wrong with a run."""
    return not any(runner.run(changed, Observer(suspect, lambda each: suspect.is_at(each.place))).damage)


def _is_in_its_pass(incident: Incident, suspect: Suspect) -> bool:
    """A forward finding is not shown by a gradient that overflows at the same op."""
    return suspect.alarm is None or suspect.finding.phase == "backward" or not incident.is_backward


def _visible(outcome: Outcome, sign: Sign) -> Symptom | None:
    if (error := outcome.error) is not None:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        return Symptom(sign, f"it raises {type(error).__name__}{f': {reason}' * bool(reason)}")
    spoilt = [(name, each) for name, each in outcome.outputs.items() if count_non_finite(each)]
    # A mask's -inf may stand in an earlier output than the fault does.
    spoilt.sort(key=lambda pair: _held(pair[1]) == "-inf")
    if spoilt and (_held(spoilt[0][1]) != "-inf" or not outcome.damage[2]):
        name, held = spoilt[0][0], _held(spoilt[0][1])
        return Symptom(sign, f"{f'`output{name}`' if name else 'the output'} holds {held}", held=held)
    for name, gradient in outcome.gradients.items():
        if gradient is not None and count_non_finite(gradient):
            return Symptom(sign, f"the gradient of `{name}` holds {_held(gradient)}", is_in_gradient=True)
    return None


def _held(tensor: torch.Tensor) -> str:
    return non_finite_name(dense(tensor))


def _without_gradient(suspect: Suspect, outcome: Outcome) -> Symptom | None:
    if outcome.error is not None or not outcome.leaves.keys() >= set(suspect.starved):
        return None
    if any(
        (found := outcome.gradients.get(name)) is not None and dense(found).any() for name in suspect.starved
    ):
        return None
    return Symptom(Sign.NO_GRADIENT, f"`{suspect.starved[0]}` gets no gradient", parameter=suspect.starved[0])


def stale_memory(suspect: Suspect, runner: Runner) -> dict[str, torch.Tensor]:
    """The model's tensor that a finding says is never written, holding what fresh memory may."""
    source = suspect.alarm.value.info.source if suspect.alarm else None
    tensor = runner.owned.get(source.name) if source else None
    if source is None or tensor is None or storage_id(tensor) not in runner.program.unwritten:
        return {}
    # Loading the target has set the unwritten elements to 0.
    return {source.name: tensor.detach().masked_fill(tensor == 0, torch.nan)}
