"""Phases that 16 bits hold too coarsely for a sine. Two rules report them, by where they come from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from fxlint.analysis import match
from fxlint.domain.arrays import highest
from fxlint.ops.traits import Trait
from fxlint.rules._rule import Condition, Diagnosis
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Value
    from fxlint.analysis.result import Analysis

_COARSE = 1.0
"""The distance between neighbouring phases, in radians, from which a sine is noise."""


class CoarsePhase(NamedTuple):
    diagnosis: Diagnosis
    running_sum: Value | None


def coarse_phases(analysis: Analysis) -> Iterator[CoarsePhase]:
    for wave in analysis.values:
        if not wave.has(Trait.PERIODIC) or wave.has(Trait.DIVISION) or wave.info.phase != "forward":
            continue
        phase = match.through(wave.args[0], lambda each: each.is_copy and not each.dtype.is_low_precision)
        if not phase.dtype.is_low_precision or phase.fact.taint or phase.fact.finite_taint:
            continue
        # The size that an input is taken to reach would flag every sine, so the example decides.
        size = analysis.size_now(phase) if phase.origins else float(highest(phase.fact.likely.magnitude))
        if size and (step := 2.0 ** math.floor(math.log2(size)) * phase.dtype.eps) >= _COARSE:
            steps = match.producers([phase], lambda each: each.dtype.is_low_precision)
            total = next(
                (each for each in steps if each.name == "cumsum" and each.dtype is phase.dtype), None
            )
            diagnosis = Diagnosis(
                f"this phase reaches {number(round(size))}, where {phase.dtype} moves in steps of "
                f"{number(step)} radians, so its {wave.name} is noise",
                f"compute the phase and its {wave.name} in float32, and cast the result",
                at=total or wave,
                condition=Condition("input", "at the example's own phases"),
            )
            yield CoarsePhase(diagnosis, total)
