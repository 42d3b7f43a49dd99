"""The order in which to try edits: first those that bring about the causes that the analysis names."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

from fxlint.analysis.result import Analysis
from fxlint.domain.specials import Cause
from fxlint.ops.traits import Trait
from fxlint.witness.edits import Edit, Kind, edits_of
from fxlint.witness.space import Variable
from fxlint.witness.suspects import Suspect, sources_of

Proposal = tuple[Edit, ...]

_MAX_INPUTS = 6
_MAX_COMBINED = 64
_OUTWARD = (Kind.EDGE, Kind.GROW, Kind.EXTREME)


def single_edits(inputs: Sequence[Variable]) -> list[Edit]:
    inputs = inputs[:_MAX_INPUTS]
    return [edit for each in inputs for edit in edits_of(each, inputs)]


def most_telling(edits: Sequence[Edit]) -> list[Edit]:
    """For a short search: each kind of change to each input in turn, so that all get their chance."""
    groups: dict[object, list[Edit]] = {}
    for edit in edits:
        groups.setdefault((edit.names[0], edit.kind, edit.value), []).append(edit)
    return [edit for turn in itertools.zip_longest(*groups.values()) for edit in turn if edit]


def guided(suspect: Suspect, edits: Sequence[Edit]) -> Iterator[Proposal]:
    alarm = suspect.alarm
    if alarm is None or (alarm.by_range and alarm.hazard.is_a_limit):
        yield from ((edit,) for kind in _OUTWARD for edit in edits if edit.kind is kind)
    if alarm is None:
        return
    if alarm.cancellation is not None:
        yield from ((edit,) for edit in edits if edit.kind in (Kind.FLATTEN, Kind.REPEAT))
    for cause_set in sorted(alarm.cause_sets, key=lambda each: len(each.causes)):
        causes = sorted(cause_set.causes, key=lambda cause: (cause.origin, cause.text))
        ways = [found for cause in causes if (found := _bringing_about(cause, suspect.analysis, edits))]
        yield from ((edit,) for found in ways for edit in found)
        if len(ways) > 1:
            # Edits at the same position in their lists change the same part of their tensors.
            yield from itertools.islice(
                itertools.chain(zip(*ways, strict=False), itertools.product(*ways)), _MAX_COMBINED
            )


def _bringing_about(cause: Cause, analysis: Analysis, edits: Sequence[Edit]) -> list[Edit]:
    origin = analysis.values[cause.origin]
    names = {each.info.source.name for each in sources_of([origin]) if each.info.source}
    near = [edit for edit in edits if edit.names[0] in names]
    if origin.info.source is not None:
        return [edit for edit in near if edit.kind is Kind.FILL and edit.value == cause.outcome]
    if cause.outcome == "empty":
        kinds = [Kind.DROP]
    elif origin.dtype.kind == "bool":
        kinds = [Kind.FILL, Kind.DROP, Kind.SPREAD, Kind.EXTREME]
    elif origin.has(Trait.DISTANCE, Trait.DEVIATION):
        kinds = [Kind.REPEAT, Kind.FLATTEN]
    else:  # Saturation, or the end of a clamp.
        kinds = list(_OUTWARD)
    return [edit for kind in kinds for edit in near if edit.kind is kind]


def combined(edits: Sequence[Edit], favoured: Sequence[Edit], count: int) -> Iterator[Proposal]:
    """Two or three edits at random, the same on every run. The first is one that a cause points to."""
    generator = random.Random(0)
    by_kind = [[edit for edit in edits if edit.kind is kind] for kind in Kind]
    by_kind = [group for group in by_kind if group]
    for turn in range(count if edits else 0):
        more = (generator.choice(generator.choice(by_kind)) for _ in range(1 + (turn % 3 == 2)))
        yield generator.choice(favoured if favoured and turn % 4 else edits), *more
