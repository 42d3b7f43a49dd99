"""The proven bound on each module's own ops, from the analysis of the planned model."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxlint.analysis.engine.paths import explore_branches
from fxlint.capture.core.graph import info_of
from fxlint.capture.core.program import Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.domain.arrays import highest
from fxlint.domain.dtypes import dtype_named
from fxlint.domain.hazards import Hazard
from fxlint.errors import TargetError
from fxlint.ops.table import has_model
from fxlint.precision.shell import Shell
from fxlint.report.source import display_path
from fxlint.source.sites import Spot
from fxlint.targets.signatures import Call

_HOLDER = "model"


@dataclass
class Proofs:
    bounds: dict[str, float] = field(default_factory=dict)
    """Infinite for a module that is not proven to stay finite."""
    obstacle: str | None = None
    """Why nothing is proven."""


class _Holder(nn.Module):
    """Owns the real weights too, so that the recording knows them as frozen ones."""

    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self.model, self.sources, self._running = shell.model, nn.ParameterList(shell.sources), shell.running

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return self.model(*args, **kwargs)


def proofs_of(shell: Shell, batch: Call, spots: Collection[Spot]) -> Proofs:
    """They hold for any values in tensors of this batch's shapes."""
    options = Options(eval=True, assume_no_overflow=False, confirm=False)
    try:
        found = explore_branches(
            Tracer(Program(_Holder(shell), batch.args, batch.kwargs), options, has_model), options
        )
    except TargetError as error:
        return Proofs(obstacle=str(error).partition("\n")[0])
    # An op without a model only gives any value. A side that was not followed may call a layer with any.
    if gap := next((each for each in found.unchecked if each.kind != "op"), None):
        where = f" ({display_path(gap.file)}:{gap.line})" if gap.file else ""
        return Proofs(obstacle=f"this was not analysed: {gap.detail}{where}")
    if found.untried_at is not None:
        return Proofs(obstacle="it has too many branches to follow every combination")
    proofs, narrow = Proofs(), dtype_named(shell.casts.dtype)
    for path in found.paths:
        for node, value in path.by_node.items():
            module, frames = info_of(node).site.spot
            module = module.removeprefix(_HOLDER).removeprefix(".")
            is_step = value.dtype.is_float and not (value.position or value.is_weight or value.info.source)
            # An op on a side that no batch took is at no known spot.
            is_reached = (module, frames) in spots or value.dtype is narrow
            if is_step and is_reached and (value.name == "embedding" or not value.is_movement):
                may_overflow = (
                    any(each.hazard is Hazard.OVERFLOW for each in value.flags) or value.model is None
                )
                bound = math.inf if may_overflow else float(highest(value.fact.proven.magnitude))
                proofs.bounds[module] = max(bound, proofs.bounds.get(module, 0))
    return proofs
