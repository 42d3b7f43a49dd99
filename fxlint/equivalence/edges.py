"""The two programs on the inputs that break models: empty segments, masked rows, zeros."""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxlint.capture.core.program import Program
from fxlint.equivalence.data import Difference, Kind
from fxlint.equivalence.outputs import dense, largest
from fxlint.equivalence.running import Case, OutOfRange, Side, named_inputs
from fxlint.equivalence.shadow_memory import is_float
from fxlint.equivalence.verdict import Verdict, judge
from fxlint.finding import Unchecked
from fxlint.witness import edge_inputs
from fxlint.witness.trial import with_inputs

_TINY, _LARGE = 1e-2, 8
"""How much smaller or larger than the example an input is, when it tests the range of floats."""


@dataclass
class Edges:
    tried: int = 0
    differences: list[Difference] = field(default_factory=list)
    warnings: list[Difference] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)


def try_edges(sides: tuple[Side, Side], example: Program, loose: Collection[str], count: int) -> Edges:
    """An output that differs on one makes them two functions, unless only the range of floats is to blame."""
    edges = Edges()
    for when, program in itertools.islice(_inputs(sides, example, edges).items(), count):
        verdict = judge(sides, Case(program, when, loose=loose))
        if any(isinstance(run.error, OutOfRange) for run in verdict.runs):
            continue
        edges.tried += 1
        if not verdict.ran:
            edges.warnings += _one_raises(sides, verdict, when)
        elif not verdict.draws_differ:
            kinds = _kinds_that_count(example, program, loose)
            found = [*verdict.differences, *verdict.at_ties]
            # A NaN is no matter of convention, even if the least change of the input avoids it.
            firm = (each for each in found if each in verdict.differences or each.kind == "non-finite")
            if difference := next((each for each in firm if each.kind in kinds), None):
                edges.differences.append(difference)
                break
            edges.warnings += found[:1]
    return edges


def _kinds_that_count(example: Program, edge: Program, loose: Collection[str]) -> set[Kind]:
    before, after = named_inputs(example), edge.inputs
    ratios = [_size(after[path]) / (_size(before[path]) or 1) for path in loose]
    if any(0 < ratio < _TINY for ratio in ratios):  # Any epsilon shows there.
        return {"shape", "structure"}
    if any(ratio > _LARGE for ratio in ratios):  # Float64 overflows too.
        return {"shape", "structure", "values"}
    return {"shape", "structure", "values", "non-finite"}


def _size(tensor: torch.Tensor) -> float:
    return largest(tensor.detach().abs().double().nan_to_num(0, 0, 0))


def _inputs(sides: tuple[Side, Side], example: Program, edges: Edges) -> dict[str, Program]:
    """The edge inputs that the analysis of either program suggests, the likeliest of each first."""
    suggested = []
    for side in sides:
        try:
            suggested.append(list(_suggested(side, example)))
        except Exception as error:  # The verdict on the other inputs stands without these.
            cause = str(error).partition("\n")[0]
            edges.unchecked.append(Unchecked("branch", f"the edge inputs of `{side.name}`: {cause}"))
    found = dict(_masks(example))
    seen: set[Hashable] = set()
    for when, program in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*suggested))):
        if (key := _values(program)) not in seen:
            seen.add(key)
            found.setdefault(when, program)
    return found


def _masks(example: Program) -> Iterator[tuple[str, Program]]:
    """What masks are for: hiding a part of each row, which one that is all true does not, or a whole row."""
    inputs = named_inputs(example)
    for path, mask in inputs.items():
        is_named_so = "mask" in path.lower() and not is_float(mask)
        if (
            not (mask.dtype == torch.bool or is_named_so)
            or mask.layout is not torch.strided
            or not mask.dim()
        ):
            continue
        if not mask.numel() or bool(((mask != 0) & (mask != 1)).any()):
            continue
        off, on = ("false", "true") if mask.dtype == torch.bool else ("0", "1")
        first_row = (0,) * (mask.dim() - 1)
        row = f"`{path}{list(first_row) if first_row else ''}`"
        changes: list[tuple[str, Any, int]] = [
            (f"{row} is all {off}", first_row, 0),
            (f"{row} is all {on}", first_row, 1),
        ]
        if bool(mask.all()):
            start = max(1, 2 * mask.shape[-1] // 3)
            changes.insert(0, (f"`{path}[..., {start}:]` is {off}", (..., slice(start, None)), 0))
        for text, index, value in changes:
            changed = mask.clone()
            changed[index] = value
            if not torch.equal(changed, mask):
                yield f"when {text}", with_inputs(example, inputs | {path: changed})


def _suggested(side: Side, example: Program) -> Iterator[tuple[str, Program]]:
    kwargs = {side.keywords.get(name, name): value for name, value in example.kwargs.items()}
    own = replace(example, function=side.function, kwargs=kwargs)
    # What is declared goes by the first program's names.
    paths = dict(zip(example.inputs, own.inputs, strict=True))
    declared = {paths.get(path, path): each for path, each in example.declared.items()}
    back = {own_path: path for path, own_path in paths.items()}
    pattern = rf"(?<=[`-])({'|'.join(map(re.escape, back))})(?!\w)"
    options = replace(side.options, dims={}, dtype=None)
    for when, program in edge_inputs(replace(own, declared=declared), options):
        named = dict(zip(example.kwargs, program.kwargs.values(), strict=True))
        when = re.sub(pattern, lambda match: back.get(match[1], match[1]), when)
        yield when, replace(example, args=program.args, kwargs=named)


def _values(program: Program) -> Hashable:
    tensors = (dense(each.detach()).flatten() for each in program.inputs.values())
    return tuple(zlib.crc32(each.cpu().contiguous().view(torch.uint8).numpy().data) for each in tensors)


def _one_raises(sides: tuple[Side, Side], verdict: Verdict, when: str) -> Iterator[Difference]:
    for position, run in enumerate(verdict.runs):
        if run.error is not None and verdict.runs[1 - position].error is None:
            names = sides[position].name, sides[1 - position].name
            message = f"`{names[0]}` raises {type(run.error).__name__}, and `{names[1]}` does not"
            yield Difference("exception", message, when, details=tuple(str(run.error).splitlines()[:1]))
