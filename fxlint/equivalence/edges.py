"""The two programs on the inputs that break models: empty segments, masked rows, zeros."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from fxlint.capture.program import Program
from fxlint.config import Options
from fxlint.equivalence.result import Difference
from fxlint.equivalence.running import Case, Side
from fxlint.equivalence.sampling import mixed_masks
from fxlint.equivalence.verdict import Verdict, judge
from fxlint.finding import Unchecked


@dataclass
class Edges:
    tried: int = 0
    differences: list[Difference] = field(default_factory=list)
    warnings: list[Difference] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)


def try_edges(sides: tuple[Side, Side], example: Program, options: Options, loose: Collection[str]) -> Edges:
    """Two finite answers that differ are two functions. Where one has no answer, that is a warning."""
    edges = Edges()
    for when, program in _inputs(sides, example, options, edges):
        verdict = judge(sides, Case(program, when, loose=loose))
        edges.tried += 1
        if not verdict.ran:
            edges.warnings += _one_raises(sides, verdict, when)
        elif not verdict.draws_differ:
            found = verdict.differences
            decisive = [each for each in found if each.kind in ("values", "shape", "structure")]
            edges.differences += decisive[:1]
            edges.warnings += [] if decisive else [*found, *verdict.at_ties][:1]
    return edges


def _inputs(
    sides: tuple[Side, Side], example: Program, options: Options, edges: Edges
) -> Iterator[tuple[str, Program]]:
    yield from mixed_masks(example)


def _one_raises(sides: tuple[Side, Side], verdict: Verdict, when: str) -> Iterator[Difference]:
    for position, run in enumerate(verdict.runs):
        if run.error is not None and verdict.runs[1 - position].error is None:
            names = sides[position].name, sides[1 - position].name
            message = f"`{names[0]}` raises {type(run.error).__name__}, and `{names[1]}` does not"
            yield Difference("exception", message, when, details=tuple(str(run.error).splitlines()[:1]))
