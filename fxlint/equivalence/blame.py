"""Each program's own error, and the line that adds most of it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxlint.equivalence.data import Accuracy, Difference, short
from fxlint.equivalence.noise import typical
from fxlint.equivalence.outputs import gaps, largest_error, scales, special_mismatches
from fxlint.equivalence.running import Case, Run, Side
from fxlint.equivalence.shadow_execution import Line
from fxlint.equivalence.shadow_memory import is_float
from fxlint.finding import Location

_GROUPS = 6
_UNEXPLAINED = 64
"""A fused kernel may round this many times worse than the plain ops, but not more."""


def accuracy_of(side: Side, case: Case, real: Run, reference: Run) -> tuple[Accuracy, Difference | None]:
    """Also what is wrong, if the program as written is further from its reference than its ops round."""
    dtypes = [each for each in real.dtypes.values() if each.is_floating_point or each.is_complex]
    narrowest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    error = _error(real.outputs, reference.outputs)
    everywhere = side.reference(case, rounding=None)
    rounding = everywhere.trace.rounding
    line, alone = _worst_line(side, case, list(rounding), reference) if error else (None, None)
    accuracy = Accuracy(
        side.name,
        str(narrowest).removeprefix("torch.") if narrowest else None,
        error,
        _error(real.gradients, reference.gradients) if real.gradients and reference.gradients else None,
        line if isinstance(line, Location) else None,
        tuple(rounding[line]) if line else (),
        alone,
    )
    if narrowest is None or everywhere.error is not None:
        return accuracy, None
    size = max(typical(each) for each in reference.outputs.values() if is_float(each))
    explained = _error(everywhere.outputs, reference.outputs) + torch.finfo(narrowest).eps * size
    if not _UNEXPLAINED * explained < error < math.inf:
        return accuracy, None
    message = (
        f"`{side.name}` is {short(error)} from its own reference, and rounding explains {short(explained)}"
    )
    why = "a compiler or a fast path computes something other than its ops do, or it changes between calls"
    return accuracy, Difference("kernel", message, case.when, error, (why,))


def _error(results: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> float:
    if results.keys() != references.keys():
        return math.inf
    errors = (largest_error(results[name], each) for name, each in references.items() if is_float(each))
    return max(errors, default=0.0)


def _worst_line(
    side: Side, case: Case, lines: list[Line], reference: Run
) -> tuple[Line | None, float | None]:
    """Errors add up, so a group bounds its members: split the worst group until one line is the worst."""
    queue: list[tuple[float, int, int, float]] = []

    def split(start: int, end: int) -> None:
        step = math.ceil((end - start) / _GROUPS)
        for first in range(start, end, step):
            last = min(first + step, end)
            harm, error = _effect(side, case, lines[first:last], reference)
            heapq.heappush(queue, (-harm, first, last, error))

    if not lines:
        return None, None
    split(0, len(lines))
    while True:
        harm, start, end, error = heapq.heappop(queue)
        if not harm:
            return None, None
        if end - start == 1:
            return lines[start], error
        split(start, end)


def _effect(side: Side, case: Case, lines: Sequence[Line], reference: Run) -> tuple[float, float]:
    """The mean square of the outputs' relative errors, and the largest error, when only these lines round."""
    run = side.reference(case, rounding=set(lines))
    if run.error is not None or run.outputs.keys() != reference.outputs.keys():
        return math.inf, math.inf
    harm = 0.0
    for path, exact in reference.outputs.items():
        values = run.outputs[path]
        if values.shape != exact.shape or bool(special_mismatches(values, exact).any()):
            return math.inf, math.inf
        if is_float(exact) and exact.numel():
            harm += float((gaps(values, exact) / scales(exact, exact)).square().mean())
    return harm, _error(run.outputs, reference.outputs)
