"""The later calls of a program that differ from the first in more than the values of its buffers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fxlint.analysis.result import Analysis
from fxlint.capture.core.graph import Iteration, Recording, info_of
from fxlint.finding import Unchecked
from fxlint.source.sites import raised_at
from fxlint.spelling import quoted
from fxlint.torch_compat.dispatch import plain_torch

Record = Callable[[tuple[bool, ...], None, Iteration], Recording]

MAX_LATER_STEPS = 6


def first_paths_of_steps(
    example: Recording, paths: Sequence[Analysis], record: Record, unchecked: list[Unchecked]
) -> Iterator[Recording]:
    """The example, and then a recording for each new form that the state takes.

    The caller adds each step's paths to `paths` before it asks for the next.
    """
    yield example
    seen, firsts = {example.step.differences}, [example]
    repeats: list[Recording] = []
    while step := _unseen([*(path.recording for path in paths), *repeats], seen):
        if len(seen) > MAX_LATER_STEPS:
            names = quoted(_changed_by(step), limit=3)
            detail = f"the steps after the first {len(step.history)}, as {names} keeps changing"
            unchecked.append(Unchecked("branch", detail))
            return
        seen.add(step.differences)
        recording = record((), None, step)
        if recording.error is not None:
            unchecked.append(_failure(step, recording.error))
        elif not recording.branches and any(_is_same(recording, each) for each in firsts):
            # What the step before left is not read, as with a cache of attention maps.
            repeats.append(recording)
            unchecked += recording.unchecked
        else:
            firsts.append(recording)
            yield recording


def _unseen(recordings: Sequence[Recording], seen: set[Any]) -> Iteration | None:
    steps = (each.next_step for each in recordings)
    return next((step for step in steps if step and step.differences not in seen), None)


def _changed_by(step: Iteration) -> list[str]:
    paths = sorted({path for path, _ in step.differences ^ step.history[-1][0].differences})
    return [path for path in paths if not any(path.startswith(f"{outer}[") for outer in paths)]


def _failure(step: Iteration, error: BaseException) -> Unchecked:
    location = raised_at(error.__traceback__)
    where = f" at {os.path.basename(location.file)}:{location.line}" if location else ""
    detail = f"step {len(step.history) + 1}, which raised {type(error).__name__}{where} on the example"
    return Unchecked.at(location, "branch", detail)


def _is_same(a: Recording, b: Recording) -> bool:
    if len(a.graph.nodes) != len(b.graph.nodes):
        return False
    for first, second in zip(a.graph.nodes, b.graph.nodes, strict=True):
        if first.op != "output" and not (
            (first.name, repr(first.args), repr(first.kwargs))
            == (second.name, repr(second.args), repr(second.kwargs))
            and _is_same_node(info_of(first), info_of(second))
        ):
            return False
    return True


def _is_same_node(a: Any, b: Any) -> bool:
    if (a.types, a.site) != (b.types, b.site):
        return False
    if a.source is None or a.source.kind != b.source.kind:
        return a.source is b.source
    with plain_torch():
        is_literal = a.source.kind == "literal"
        return a.source.name == b.source.name and (
            not is_literal or torch.equal(a.source.example, b.source.example)
        )
