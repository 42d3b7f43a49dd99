"""Analysing the sides of data-dependent branches that the example does not take."""

from __future__ import annotations

import dis
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from fxlint.analysis.engine.fixpoint import Key, analyse, carried_between
from fxlint.analysis.engine.later_steps import Record, first_paths_of_steps
from fxlint.analysis.engine.other_sizes import at_larger_lengths, at_other_batches
from fxlint.analysis.ir import Fact
from fxlint.analysis.memo import Memo
from fxlint.analysis.result import Analysis
from fxlint.capture.core.graph import Branch, Recording, info_of, type_of
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.finding import Unchecked
from fxlint.source.frames import entries_of, module_of
from fxlint.source.sites import Site, raised_at

_MAX_PATHS_FOR_EVERY_COMBINATION = 8
_MAX_NODES_IN_ALL = 400_000


@dataclass
class Exploration:
    """The example's path first, then the others."""

    paths: list[Analysis] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    is_exhaustive: bool = True
    """Whether every combination of outcomes was analysed, and not only both sides of each branch."""
    untried_at: Site | None = None
    """A branch of which both sides were analysed, but not with every outcome of the other branches."""
    other_batches: dict[int, Analysis] = field(default_factory=dict)
    """The example's path at other batch sizes, with only the alarms that come from a size."""
    larger_lengths: list[Analysis] = field(default_factory=list)
    """The example's path with the length of an input as a symbol, with only the alarms that come from it."""


@dataclass(frozen=True, eq=False)
class _Turn:
    """A way to leave a known path."""

    branches: Sequence[Branch]
    position: int
    is_taken_by_nan: bool = False
    """NaN fails every comparison, so it goes on along a combination of sides that may be its own."""

    @property
    def branch(self) -> Branch:
        return self.branches[self.position]

    @property
    def outcome(self) -> bool:
        return not self.branch.outcome

    @property
    def forced(self) -> tuple[bool, ...]:
        return *(each.outcome for each in self.branches[: self.position]), self.outcome

    @property
    def side(self) -> tuple[Any, bool]:
        return self.branch.site.frames, self.outcome


def explore(tracer: Tracer, options: Options) -> Exploration:
    found = explore_branches(tracer, options)
    found.other_batches = dict(at_other_batches(tracer, found.paths[0], options))
    found.larger_lengths = list(at_larger_lengths(tracer.program, found.paths[0], options))
    return found


def explore_branches(tracer: Tracer, options: Options) -> Exploration:
    """At the example's sizes."""
    example = tracer.record_example()
    record = cache(tracer.record)
    carried: dict[Key, Fact] = {}
    analysed = partial(analyse, options=options, carried=carried, memo=Memo())
    # One step may take one path and the next another, so each must allow for what the others write.
    for rounds in itertools.count():
        found = Exploration()
        for first in first_paths_of_steps(example, found.paths, record, found.unchecked):
            _explore_step(first, found, record, analysed, options)
        if not (wider := carried_between(found.paths, carried, rounds)):
            break
        carried |= wider
    for path in found.paths:
        found.unchecked += [*path.recording.unchecked, *path.unchecked, *_escapes(path)]
    return found


def _explore_step(
    first: Recording,
    found: Exploration,
    record: Record,
    analysed: Callable[[Recording], Analysis],
    options: Options,
) -> None:
    """Add the paths of one step."""
    found.paths.append(path := analysed(first))
    seen, pending, taken = set(_sides(first)), list(_turns(path)), 0
    while pending and taken < options.max_paths and _size_of(found) <= _MAX_NODES_IN_ALL:
        wanted = [each for each in pending if each.is_taken_by_nan or each.side not in seen]
        if not wanted and 1 + taken + len(pending) > _MAX_PATHS_FOR_EVERY_COMBINATION:
            break
        turn = max(wanted or pending, key=lambda each: each.is_taken_by_nan)
        pending.remove(turn)
        taken += 1
        found.paths.append(path := analysed(record(turn.forced, None, first.step)))
        seen.update(_sides(path.recording), [turn.side])
        pending.extend(_turns(path))
        if (problem := _why_unfinished(path, turn)) is not None:
            found.is_exhaustive = False
            found.unchecked.append(_unchecked("branch", problem, turn.branch.site))
    budget = (
        f"{_MAX_NODES_IN_ALL:,} operations" if taken < options.max_paths else f"{options.max_paths} paths"
    )
    for turn in pending:
        found.is_exhaustive = False
        if turn.side not in seen:
            detail = f"the side where this is {turn.outcome}, past the budget of {budget}"
            found.unchecked.append(_unchecked("branch", detail, turn.branch.site))
        elif turn.is_taken_by_nan:
            detail = f"the way that a NaN takes from here, past the budget of {budget}"
            found.unchecked.append(_unchecked("branch", detail, turn.branch.site))
        else:
            found.untried_at = found.untried_at or turn.branch.site


def _size_of(found: Exploration) -> int:
    return sum(len(path.recording.graph.nodes) for path in found.paths)


def explore_example(recording: Recording, options: Options, tracer: Tracer | None = None) -> Exploration:
    """One path, of a program that cannot be made to take another. `tracer` can run it at other sizes."""
    path = analyse(recording, options)
    seen, turns = set(_sides(recording)), list(_turns(path))
    unseen = [
        _unchecked("branch", f"the side where this is {turn.outcome}, which did not run", turn.branch.site)
        for turn in turns
        if turn.side not in seen
    ]
    unchecked = [*recording.unchecked, *path.unchecked, *_escapes(path), *unseen]
    untried_at = next((turn.branch.site for turn in turns if turn.side in seen), None)
    other_batches = dict(at_other_batches(tracer, path, options) if tracer else ())
    return Exploration([path], unchecked, not turns, untried_at, other_batches)


def _sides(recording: Recording) -> Iterator[tuple[Any, bool]]:
    return ((branch.site.frames, branch.outcome) for branch in recording.branches)


def _turns(path: Analysis) -> Iterator[_Turn]:
    recording = path.recording
    leaves_nan = next((each for each in recording.branches if each.node in path.excludes_nan), None)
    for position, branch in enumerate(recording.branches):
        if position >= recording.forced and not branch.is_check and branch.node not in path.decided:
            yield _Turn(recording.branches, position, branch is leaves_nan)


def _why_unfinished(path: Analysis, turn: _Turn) -> str | None:
    error = path.recording.error
    if len(path.recording.branches) <= turn.position:
        return "the other side of this branch, since the program did not come here a second time"
    if error is None or _is_deliberate(error):
        return None
    if any(alarm.is_certain and alarm.value.info.raised for alarm in path.alarms):
        return None
    location = raised_at(error.__traceback__)
    where = f" at {os.path.basename(location.file)}:{location.line}" if location else ""
    return f"the side where this is {turn.outcome}, which raised {type(error).__name__}{where} on the example"


def _is_deliberate(error: BaseException) -> bool:
    """Whether the program itself raised: then the side is a check, and nothing follows it."""
    *_, traceback = None, *entries_of(error.__traceback__)
    if traceback is None or module_of(traceback.tb_frame).startswith(("fxlint.", "torch.fx", "torch._")):
        return False
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"


def _escapes(path: Analysis) -> Iterator[Unchecked]:
    for node, update in path.recording.updates.items():
        if type_of(node) != type_of(update) and (source := info_of(node).source):
            yield Unchecked("branch", f"later steps, on which `{source.name}` has another dtype or shape")
    for escape in path.live_escapes:
        yield _unchecked("scalar", escape.detail, escape.site)


def _unchecked(kind: Any, detail: str, site: Site) -> Unchecked:
    location = site.location
    return Unchecked.at(location, kind, detail)
