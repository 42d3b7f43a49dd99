"""The search for constructor arguments with which a class can be built and called."""

from __future__ import annotations

import heapq
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Generic, TypeVar

from fxlint.errors import FxlintError, TargetError
from fxlint.source.sites import is_internal
from fxlint.targets.constructors.candidates import Candidates
from fxlint.targets.constructors.revisions import Values, revisions
from fxlint.targets.discovery.precedents import Precedent
from fxlint.targets.failure import HasEffects, NeedsArguments, NeedsInputs
from fxlint.targets.inference.complaints import Complaint
from fxlint.targets.signatures import Parameters

_Result = TypeVar("_Result")
# The budget counts tries, not time, so that every machine comes to the same guess.
_MOST_TRIES = 60
_MOST_INPUT_SEARCHES = 4
_MOST_VARIED = 4
_LARGEST_SMALL_SIZE = 256


@dataclass
class _Obstacle:
    """One way in which the class fails, and the guesses that may get past it."""

    progress: tuple[int, ...]
    tries: int = 0
    pending: list[tuple[float, int, Values]] = field(default_factory=list)


class ConstructorSearch(Generic[_Result]):
    def __init__(
        self,
        cls: type,
        module: ModuleType,
        given: Collection[str],
        precedents: Callable[[], Sequence[Precedent]],
        attempt: Callable[[Values], _Result],
    ) -> None:
        """`attempt` builds the class with some guesses and finds its inputs, or raises `TargetError`."""
        self._cls, self._given, self._precedents, self._attempt = cls, given, precedents, attempt
        self._candidates = Candidates(cls, module)
        self._obstacles: dict[Any, _Obstacle] = {}
        self._order = itertools.count()
        self._real: set[tuple[str, str]] = set()
        self._tried: set[frozenset[tuple[str, str]]] = set()

    def run(self, failure: TargetError) -> tuple[_Result, Values]:
        """`failure` is what happens with no guess. It is raised again unless a guess gets further."""
        self._tried.add(frozenset())
        self._add(None, (), self._first_guesses())
        failures: list[tuple[tuple[int, ...], FxlintError, Values]] = [(self._note({}, failure), failure, {})]
        searches = int(isinstance(failure, NeedsInputs))
        while len(self._tried) < _MOST_TRIES and searches < _MOST_INPUT_SEARCHES and (values := self._next()):
            try:
                return self._attempt(values), values
            except HasEffects:
                raise
            except FxlintError as error:
                searches += isinstance(error, NeedsInputs)
                failures.append((self._note(values, error), error, values))
        _, furthest, values = max(failures, key=lambda each: each[0])
        raise _with_guesses(furthest, values, failure) if values else failure

    def variations(self, values: Values) -> Iterator[tuple[_Result, Values]]:
        """The class with other values in place of the invented ones: all at once, or else one by one."""
        others = {
            slot: other
            for slot, text in values.items()
            if (slot, text) not in self._real and (other := self._other_value(slot, text))
        }
        # A size is the least likely to be behind a finding.
        singly = sorted(others, key=lambda slot: values[slot].isdigit())[:_MOST_VARIED] * (len(others) > 1)
        for changes in filter(None, [others, *({slot: others[slot]} for slot in singly)]):
            try:
                yield self._attempt({**values, **changes}), changes
            except FxlintError:
                continue
            if changes is others:
                return

    def _other_value(self, slot: str, text: str) -> str | None:
        if slot not in self._candidates.by_slot:
            self._candidates.first_values(slot)
        alike = (each for each in self._candidates.by_slot.get(slot, ()) if _kind(each) == _kind(text))
        return next((each for each in alike if each != text), None)

    def _first_guesses(self) -> Iterator[tuple[float, Values]]:
        parameters = Parameters(self._cls)
        missing = [name for name in parameters.required if name not in self._given]
        invented = {name: self._candidates.first_values(name, self._given) for name in missing}
        if all(each is not None for each in invented.values()):
            yield 0.5, {slot: text for each in invented.values() for slot, text in (each or {}).items()}
        for rank, call in enumerate(self._precedents() if missing or parameters.takes_more_keywords else ()):
            written = dict(zip(parameters.positional, call.args, strict=False)) | dict(call.kwargs)
            known = {name: text for name, text in written.items() if text and name not in self._given}
            if call.is_real:
                self._real.update(known.items())
            if any(invented[name] is None for name in missing if name not in known):
                continue
            rest = {
                s: text for name in missing if name not in known for s, text in (invented[name] or {}).items()
            }
            required = {name: known[name] for name in missing if name in known}
            small = {name: text for name, text in required.items() if not _is_large(text)}
            if small != required and all(invented[name] for name in required):
                sizes = {s: t for name in required.keys() - small for s, t in (invented[name] or {}).items()}
                yield 0.02 * rank, rest | dict(sorted(sizes.items())) | small
            yield 0.02 * rank + (small != required), rest | required
            yield 1.2 + 0.1 * rank, rest | known

    def _note(self, values: Values, error: FxlintError) -> tuple[int, ...]:
        """Queue the revisions that an error suggests, and say how far the guess got."""
        cause = error.__cause__
        while isinstance(cause, FxlintError):
            cause = cause.__cause__
        if not isinstance(cause, Exception):
            return (1 << 30,) if isinstance(error, NeedsInputs) else ()
        complaint = Complaint(cause)
        lines = [line for frame, line in complaint.frames if not is_internal(frame.f_code.co_filename)]
        progress = (1 << 30, *lines) if isinstance(error, NeedsInputs) else (0, *lines)
        if not isinstance(cause, ImportError | NameError | OSError) or isinstance(cause, UnboundLocalError):
            moves = revisions(values, complaint, self._candidates)
            # An error at a known place shows that the last revision was of no use.
            spent = 1 if complaint.site in self._obstacles else 0
            self._add(complaint.site, progress, ((spent + cost, {**values, **new}) for cost, new in moves))
        return progress

    def _add(self, site: Any, progress: tuple[int, ...], moves: Iterator[tuple[float, Values]]) -> None:
        obstacle = self._obstacles.setdefault(site, _Obstacle(progress))
        for cost, values in moves:
            kept = {slot: text for slot, text in values.items() if slot not in self._given}
            heapq.heappush(obstacle.pending, (cost, next(self._order), kept))

    def _next(self) -> Values | None:
        for obstacle in self._obstacles.values():
            while obstacle.pending and frozenset(obstacle.pending[0][2].items()) in self._tried:
                heapq.heappop(obstacle.pending)
        if not (waiting := [each for each in self._obstacles.values() if each.pending]):
            return None
        furthest, first = max(each.progress for each in waiting), self._obstacles[None]

        def urgency(obstacle: _Obstacle) -> float:
            is_behind = obstacle is not first and obstacle.progress < furthest
            return obstacle.pending[0][0] + 0.15 * obstacle.tries + 1.5 * is_behind

        chosen = min(waiting, key=urgency)
        chosen.tries += 1
        values = heapq.heappop(chosen.pending)[2]
        self._tried.add(frozenset(values.items()))
        return values


def _with_guesses(furthest: FxlintError, values: Values, plain: TargetError) -> TargetError:
    guesses = ", ".join(f"{slot}={text}" for slot, text in values.items())
    if isinstance(furthest, NeedsInputs):
        error: TargetError = NeedsInputs(f"{furthest}\nnote: it was built with {guesses}", furthest.location)
    else:
        reason = str(furthest).partition("\n")[0]
        error = NeedsArguments(f"{plain}\nnote: with {guesses}, {reason}", furthest.location)
    error.__cause__ = furthest.__cause__
    return error


def _is_large(text: str) -> bool:
    return text.isdigit() and int(text) > _LARGEST_SMALL_SIZE


def _kind(text: str) -> str:
    """The same for two integers, two floats, two lists of one length, and so on."""
    if re.fullmatch(r"-?\d*\.\d*|.*\de-?\d+", text):
        return "float"
    return re.sub(r"[\w.-]+", lambda word: "0" if word[0][-1].isdigit() else "a", text.replace("'", ""))
