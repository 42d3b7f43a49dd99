"""The search for inputs that a model accepts."""

from __future__ import annotations

import heapq
import itertools
import math
import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from fxlint.errors import FxlintError
from fxlint.sandbox.state import State
from fxlint.targets.inference.complaints import Complaint
from fxlint.targets.inference.guess import Guess
from fxlint.targets.inference.probe import Outcome, fresh, probe
from fxlint.targets.inference.resizing import Move
from fxlint.targets.inference.restructuring import restructured
from fxlint.targets.inference.revisions import Reviser
from fxlint.targets.inference.subject import Subject
from fxlint.targets.nesting import value_at, with_values
from fxlint.targets.paths import containers_of, root_of
from fxlint.targets.signatures import Call
from fxlint.targets.specs import Spec, ValueSpec

# The budget counts work, not time, so that every machine comes to the same guess.
MAX_RUNS = 300
_MAX_CALLS = 150_000
_RUNS_WITHOUT_NEWS = 80
_RUNS_IF_IN_DOUBT = 10
_RUNS_IF_ODD = 40
_COST_OF_ODDNESS = 2
_URGENT = 10
_BLIND_TRIES = 20
_MAX_ELEMENTS = 2**23


@dataclass(frozen=True)
class Inference:
    specs: tuple[Spec, ...]
    """What the model accepted, or else what took it furthest."""
    error: Exception | None = None
    """What it raised on them."""
    unknown: tuple[str, ...] = ()
    """The required parameters that are nothing which can be made up."""

    @property
    def succeeded(self) -> bool:
        return self.error is None and not self.unknown


@dataclass
class _Obstacle:
    """One way in which the model fails, and the guesses that may get past it."""

    progress: int
    tries: int = 0
    pending: list[tuple[float, int, float | None, Guess]] = field(default_factory=list)
    """A heap of priority, order of arrival, the cost without oddness once that is added, and the guess."""


def infer(
    function: Callable[..., Any],
    known: Call,
    partial: Collection[str] = (),
    *,
    eval: bool = False,
    optional: Collection[str] = (),
) -> Inference:
    """Specs for the arguments that `known` lacks, and for the parameters in `optional`.

    `partial` names the containers in `known` that may lack parts.
    """
    subject = Subject(function, known, partial)
    guess = subject.first_guess()
    for name in optional:
        guess = subject.with_parameter(guess, name)
    unknown = [name for name in subject.unfilled(guess) if name in subject.parameters.required]
    if not unknown:
        return _Search(subject, guess, eval).run(_RUNS_IF_ODD if optional else MAX_RUNS)
    # The model may get far enough without them to show what the others are.
    found = _Search(subject, guess.with_specs(*(ValueSpec(name, None) for name in unknown)), eval).run(
        _RUNS_IF_ODD
    )
    return Inference(
        tuple(spec for spec in found.specs if root_of(spec.name) not in unknown), None, tuple(unknown)
    )


class _Search:
    def __init__(self, subject: Subject, first: Guess, eval: bool) -> None:
        self._subject, self._first, self._eval = subject, first, eval
        self._obstacles: dict[Any, _Obstacle] = {}
        self._tried: set[frozenset[str]] = set()
        self._order = itertools.count()
        self._runs = self._calls = 0
        self._state = State(subject.function)

    def run(self, limit: int) -> Inference:
        accepted: list[tuple[int, Guess, list[Guess]]] = []
        rejected: list[tuple[int, Inference]] = []
        self._add(None, 0, [(0, self._first)])
        last_news = 0
        while (
            self._runs < min(limit, last_news + _RUNS_WITHOUT_NEWS)
            and self._calls < _MAX_CALLS
            and (chosen := self._next())
        ):
            source, cost, guess = chosen
            if (ran := self._try(guess)) is None:
                continue
            outcome, values = ran
            reviser, progress = Reviser(self._subject, guess, outcome), len(outcome.places)
            if outcome.error is None:
                moves = list(reviser.after_success())
                doubts = 1 + len(outcome.tolerated) + len(outcome.out_of_domain) if moves else 0
                oddness = guess.oddness(self._first)
                accepted.append((doubts + oddness, guess, list(reviser.with_more_rows())))
                if not (doubts or oddness):
                    break
                limit = min(limit, self._runs + (_RUNS_IF_ODD if oddness else _RUNS_IF_IN_DOUBT))
                self._add("doubt", progress, ((extra - _URGENT, revised) for extra, revised in moves))
            elif _is_the_models_fault(outcome.error):
                accepted.append((MAX_RUNS, guess, []))  # The check will report it.
                break
            else:
                complaint = Complaint(outcome.error)
                if complaint.is_abstract:
                    return Inference(guess.concrete, outcome.error)
                moves = [*restructured(self._subject, guess, outcome, complaint, values)]
                site = (complaint.site, progress)
                known = self._obstacles.get(site)
                last_news = self._runs if known is None else last_news
                moves += reviser.after_failure(complaint, blindly=known is None or known.tries < _BLIND_TRIES)
                rejected.append(
                    (progress - guess.oddness(self._first), Inference(guess.concrete, outcome.error))
                )
                # To come back to a known obstacle is to go down a path that has not paid yet.
                spent = 0 if known is None else 0.5 + (cost if known is source else 1)
                self._add(site, progress, ((spent + extra, revised) for extra, revised in moves))
                traceback.clear_frames(outcome.error.__traceback__)  # They hold the run's tensors.
        if accepted:
            _, best, richer = min(accepted, key=lambda each: each[0])
            runs = (each for each in richer if (ran := self._try(each)) and ran[0].error is None)
            return Inference(next(runs, best).concrete)
        if rejected:
            return max(rejected, key=lambda each: each[0])[1]
        return Inference((), unknown=tuple(self._subject.parameters.missing(self._subject.known)))

    def _add(self, site: Any, progress: int, moves: Iterable[Move]) -> None:
        obstacle = self._obstacles.setdefault(site, _Obstacle(progress))
        for cost, guess in moves:
            heapq.heappush(obstacle.pending, (cost, next(self._order), None, guess))

    def _next(self) -> tuple[_Obstacle, float, Guess] | None:
        """Most tries go to the furthest obstacle, but not all: a wrong guess can get far."""
        waiting = [obstacle for obstacle in self._obstacles.values() if self._has_untried(obstacle)]
        if not waiting:
            return None
        levels = sorted({obstacle.progress for obstacle in waiting}, reverse=True)

        def urgency(obstacle: _Obstacle) -> float:
            behind = levels.index(obstacle.progress)
            return obstacle.pending[0][0] + 0.1 * obstacle.tries + 1.5 * math.log2(1 + behind)

        chosen = min(waiting, key=urgency)
        _, _, cost, guess = heapq.heappop(chosen.pending)
        chosen.tries += 1
        self._tried.add(guess.key)
        return chosen, cost or 0, guess

    def _has_untried(self, obstacle: _Obstacle) -> bool:
        """Bring the best untried guess to the front. Oddness is added here, as few guesses get this far."""
        while obstacle.pending:
            priority, order, cost, guess = obstacle.pending[0]
            if guess.key in self._tried:
                heapq.heappop(obstacle.pending)
            elif cost is None:
                penalty = _COST_OF_ODDNESS * guess.oddness(self._first)
                heapq.heapreplace(obstacle.pending, (priority + penalty, order, priority, guess))
            else:
                return True
        return False

    def _try(self, guess: Guess) -> tuple[Outcome, dict[str, Any]] | None:
        """Run the model on a guess, unless it describes nothing that can be built."""
        subject = self._subject
        if self._runs and not all(
            0 < math.prod(guess.shape_of(spec)) <= _MAX_ELEMENTS for spec in guess.tensors()
        ):
            return None
        self._runs += 1
        try:
            values = {spec.name: subject.made_up(spec) for spec in guess.concrete}
            call = with_values(subject.parameters, fresh(subject.known), values)
        except FxlintError:
            return None
        outcome = probe(subject.function, call, values, eval=self._eval, state=self._state)
        self._calls += outcome.calls
        outer = {path for name in values for path in containers_of(name)} | subject.partial
        return outcome, values | {path: value_at(subject.parameters, call, path) for path in sorted(outer)}


def _is_the_models_fault(error: Exception) -> bool:
    return isinstance(error, NameError | ImportError | OSError) and not isinstance(error, UnboundLocalError)
