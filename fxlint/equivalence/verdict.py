"""Whether the two float64 references agree on one input, and the notes that go with that verdict."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxlint.equivalence import patterns
from fxlint.equivalence.data import Difference, Kind, short
from fxlint.equivalence.noise import Noise, typical
from fxlint.equivalence.outputs import alike, gaps, largest, paired, scales, special_mismatches
from fxlint.equivalence.running import Case, Nudge, Run, Side
from fxlint.equivalence.shadow_memory import is_float
from fxlint.finding import Unchecked
from fxlint.spelling import counted, quoted

THRESHOLD = 2.0**-22
"""Two steps of float32. A constant that is written out to seven digits stays below it."""
DOUBLE_THRESHOLD = 2.0**-36
"""For results in float64."""

_BREAK_TIES: Nudge = (0, 2.0**-42)
_REROUND = 2.0**-50
_NEGLIGIBLE = 2.0**-40
_NOISE_RUNS = 3
_NOISE_FACTOR = 4
_TOO_COARSE = 0.05


@dataclass(frozen=True)
class _Item:
    """One result of both programs."""

    kind: Kind
    first: Tensor
    second: Tensor
    threshold: float


@dataclass
class Verdict:
    runs: tuple[Run, Run]
    differences: list[Difference] = field(default_factory=list)
    at_ties: list[Difference] = field(default_factory=list)
    """The differences that vanish when the inputs move by a hair."""
    gap: float = 0.0
    threshold: float = 0.0
    """Both are relative, and are those of the output that comes nearest to its threshold."""
    needed_allowance: bool = False
    """Whether an output passed only for the rounding that reaches the references."""

    @property
    def ran(self) -> bool:
        return all(run.error is None for run in self.runs)

    @property
    def draws_differ(self) -> bool:
        first, second = ([values for values, _ in run.trace.draws] for run in self.runs)
        return first != second

    def measured(self, gap: float, threshold: float) -> None:
        if not self.threshold or gap / threshold > self.gap / self.threshold:
            self.gap, self.threshold = gap, threshold


def judge(sides: tuple[Side, Side], case: Case) -> Verdict:
    names = sides[0].name, sides[1].name
    runs = sides[0].reference(case, gradients=True), sides[1].reference(case, gradients=True)
    verdict = Verdict(runs)
    if not verdict.ran:
        return verdict
    if mismatch := _other_form(runs, names, case):
        verdict.differences.append(mismatch)
        return verdict
    suspects = {}
    items = _items(runs)
    sizes = [typical(each.first) for each in items.values() if each.kind == "gradient"]
    negligible = _NEGLIGIBLE * statistics.median_low(sizes or [0.0])
    for label, item in items.items():
        # The gradient of a key's bias is 0 but for rounding. Reruns would show so, at five times the cost.
        if item.kind == "gradient" and largest(item.first.abs() + item.second.abs()) < negligible:
            continue
        if bool(_beyond(item, None).any()):
            suspects[label] = item
        elif item.kind == "values" and is_float(item.first):
            verdict.measured(_relative_gap(item), item.threshold)
    if suspects:
        _examine(sides, case, suspects, verdict)
    return verdict


def _examine(sides: tuple[Side, Side], case: Case, suspects: dict[str, _Item], verdict: Verdict) -> None:
    """Measure what rounding alone does to the references, away from ties, where the least change jumps."""
    gradients = any(item.kind == "gradient" for item in suspects.values())
    common = verdict.runs[0].trace.tables.keys() & verdict.runs[1].trace.tables.keys()

    def rerun(seed: int) -> dict[str, _Item]:
        nudges = [_BREAK_TIES, (seed, _REROUND)] if seed else [_BREAK_TIES]
        first, second = (
            side.reference(
                case, gradients=gradients, nudges=nudges, noise=Noise(2 * seed + n, common) if seed else None
            )
            for n, side in enumerate(sides)
        )
        return {} if first.error or second.error else _items((first, second))

    untied, *noisy = map(rerun, range(1 + _NOISE_RUNS))
    for label, item in suspects.items():
        away = untied.get(label, item)
        noise = _noise(away, [each[label] for each in noisy if label in each])
        same_shape = away.first.shape == item.first.shape
        beyond = _beyond(item, noise if same_shape else None)
        if (
            item.kind == "values"
            and is_float(item.first)
            and bool(_beyond(away, noise).any()) == bool(beyond.any())
        ):
            allowance = largest(noise / scales(away.first, away.second)) * _NOISE_FACTOR
            verdict.measured(_relative_gap(item), item.threshold + allowance)
            verdict.needed_allowance |= not bool(beyond.any())
        if bool(beyond.any()):
            found = verdict.differences if bool(_beyond(away, noise).any()) else verdict.at_ties
            found.append(_described(label, item, beyond, (sides[0].name, sides[1].name), case))


def _items(runs: tuple[Run, Run]) -> dict[str, _Item]:
    first, second = runs
    dtypes = [
        each for run in runs for each in run.dtypes.values() if each.is_floating_point or each.is_complex
    ]
    is_double = bool(dtypes) and all(each.to_real() == torch.float64 for each in dtypes)
    threshold = DOUBLE_THRESHOLD if is_double else THRESHOLD

    def results() -> Iterator[tuple[str, Kind, Tensor, Tensor]]:
        for path, other in paired(first.outputs, second.outputs) or ():
            yield _output(path), "values", first.outputs[path], second.outputs[other]
        for name in filter(second.state.__contains__, first.state):
            yield (
                f"the updated `{name}`",
                "state",
                first.state[name],
                second.state[name].reshape(first.state[name].shape),
            )
        for name in filter(second.gradients.__contains__, first.gradients):
            gradient = first.gradients[name]
            yield (
                f"the gradient of `{name}`",
                "gradient",
                gradient,
                second.gradients[name].reshape(gradient.shape),
            )

    return {
        label: _Item(kind, *alike(one, other), threshold)
        for label, kind, one, other in results()
        if one.shape == other.shape
    }


def _output(path: str) -> str:
    return f"the output{path}" if not path or path.startswith(" ") else f"`output{path}`"


def _other_form(runs: tuple[Run, Run], names: tuple[str, str], case: Case) -> Difference | None:
    first, second = (run.outputs for run in runs)
    pairs = paired(first, second)
    if pairs is None:
        details = tuple(
            f"`{name}` gives {counted(len(outputs), 'tensor')}"
            + (f": {quoted(f'output{path}' for path in outputs)}" if any(outputs) else "")
            for name, outputs in zip(names, (first, second), strict=True)
        )
        return Difference("structure", "the outputs do not correspond", case.when, details=details)
    for path, other in pairs:
        if first[path].shape != second[other].shape:
            shapes = (
                f"{list(first[path].shape)} in `{names[0]}` and {list(second[other].shape)} in `{names[1]}`"
            )
            return Difference("shape", f"{_output(path)} has the shape {shapes}", case.when)
    return None


def _relative_gap(item: _Item) -> float:
    return largest(gaps(item.first, item.second) / scales(item.first, item.second))


def _noise(item: _Item, reruns: list[_Item]) -> Tensor:
    """A bound for each element, from the largest change that was seen: as it is, and as a share."""
    moved = torch.zeros(item.first.shape, dtype=torch.float64, device=item.first.device)
    for rerun in (each for each in reruns if each.first.shape == item.first.shape):
        moved = moved.maximum(gaps(item.first, rerun.first) + gaps(item.second, rerun.second))
    if not is_float(item.first):
        return moved
    scale = scales(item.first, item.second)
    return (scale * largest(moved / scale)).clamp(max=largest(moved))


def _beyond(item: _Item, noise: Tensor | None) -> Tensor:
    """Where the two are further apart than they may be."""
    if not is_float(item.first):
        differs = item.first != item.second
        # Rounding decides ties, and a few runs show only some of those that it can decide.
        is_explained = noise is not None and int(differs.sum()) <= _NOISE_FACTOR * int(noise.ne(0).sum())
        return differs & (not is_explained)
    allowed = item.threshold * scales(item.first, item.second)
    allowed = allowed if noise is None else allowed + _NOISE_FACTOR * noise
    return (gaps(item.first, item.second) > allowed) | special_mismatches(item.first, item.second)


def _described(label: str, item: _Item, beyond: Tensor, names: tuple[str, str], case: Case) -> Difference:
    first, second = item.first, item.second
    special, apart = special_mismatches(first, second), gaps(first, second) * beyond
    if not bool(apart.any()) and bool(special.any()):
        details = (patterns.value_at(first, second, special, names), *patterns.extent(special))
        position = int(special.flatten().byte().argmax())
        side = int(bool(first.flatten()[position].isfinite()))
        value = "NaN" if bool((first, second)[side].flatten()[position].isnan()) else "infinite"
        message = f"{label} is {value} in `{names[side]}`, and not in `{names[1 - side]}`"
        return Difference(
            "non-finite" if item.kind == "values" else item.kind, message, case.when, details=details
        )
    weight = apart if bool(apart.any()) else beyond
    details = (patterns.value_at(first, second, weight, names), *patterns.extent(beyond))
    if not is_float(first):
        return Difference(item.kind, f"{label} differs", case.when, details=details)
    details += tuple(patterns.relation(first, second, names))
    size = largest(apart)
    message = f"{label} differs by {'up to ' * (first.numel() > 1)}{short(size)} in float64"
    return Difference(item.kind, message, case.when, size, details)


def allowances(verdict: Verdict) -> Iterator[str]:
    """Why the threshold is above its usual value, if it is."""
    if not verdict.needed_allowance:
        return
    first, second = (run.trace for run in verdict.runs)
    dtypes = [(first.tables | second.tables)[each] for each in first.tables.keys() ^ second.tables.keys()]
    kinds = " and ".join(sorted({str(each).removeprefix("torch.") for each in dtypes}))
    cause = "ill-conditioning"
    if first.unshadowed or second.unshadowed:
        cause = "the parts that could not be lifted"
    elif dtypes:
        cause = f"constants that were computed beforehand in {kinds}"
    yield f"the threshold is raised to allow for {cause}"
    if verdict.threshold > _TOO_COARSE:
        yield "rounding decides most of an output, so a bug in it would not show"


def remarks(verdict: Verdict, names: tuple[str, str]) -> Iterator[str]:
    first, second = verdict.runs
    if first.trace.draws and not verdict.draws_differ:
        yield "both drew the same random numbers; a test must set the same seed before each call"
    for name, run, other in ((names[0], first, second), (names[1], second, first)):
        if own := [path for path in run.written if path not in other.written]:
            yield f"only `{name}` writes to {quoted(own)}"
    pairs = paired(first.outputs, second.outputs) or ()
    if any(one != other for one, other in pairs):
        yield "the outputs come in different containers, and were paired in order"
    if other_dtypes := [
        (a, b) for one, other in pairs if (a := first.dtypes[one]) != (b := second.dtypes[other])
    ]:
        dtypes = [str(each).removeprefix("torch.") for each in other_dtypes[0]]
        yield f"`{names[0]}` returns {dtypes[0]} where `{names[1]}` returns {dtypes[1]}"


def gaps_in(verdict: Verdict, names: tuple[str, str]) -> Iterator[Unchecked]:
    for name, run in zip(names, verdict.runs, strict=True):
        yield from run.trace.unshadowed
        if error := run.backward_error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            yield Unchecked("op", f"the gradients, as the backward pass of `{name}` raised {cause}")
