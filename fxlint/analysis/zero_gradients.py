"""The causes for which a weight's gradient is exactly 0, such as a masked head or an unused embedding row.

The interpreter carries no special values through the backward pass, as only an update has a use for them.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import fx

from fxlint.analysis.ir import Fact, Value
from fxlint.analysis.result import Analysis
from fxlint.analysis.specials.causes import special
from fxlint.analysis.specials.scenarios import scenarios_of
from fxlint.capture.core.graph import ZeroGradient
from fxlint.domain.specials import Special, most_useful

_CARRIED = 2


def zero_gradients(steps: Sequence[Analysis]) -> dict[fx.Node, list[ZeroGradient]]:
    """By the node of each weight."""
    found: dict[fx.Node, list[ZeroGradient]] = {}
    for step in steps:
        with np.errstate(all="ignore"):
            zeros = _carried_back(step)
        for weight, gradient in step.recording.gradients.items():
            if gradient is not None and gradient in step.by_node:
                found[weight] = [_described(each, step) for each in zeros.get(step.by_node[gradient], ())]
    return found


def _carried_back(step: Analysis) -> dict[Value, tuple[Special, ...]]:
    assert step.context is not None
    zeros: dict[Value, tuple[Special, ...]] = {}
    activations = {node for value in step.values for node in value.info.gradient_inputs}

    def fact_of(value: Value) -> Fact:
        # A gradient vanishes for a mask or a factor of 0. That an activation can be 0 is true of any layer.
        own = () if value.node in activations else value.fact.specials
        return replace(value.fact, specials=zeros.get(value, own))

    for value in step.values:
        if not (value.info.is_derivative and value.model and value.dtype.is_float) or value.fact.is_constant:
            continue
        results = (
            (each, each.run.results[value.position]) for each in scenarios_of(value, fact_of, step.context)
        )
        found = [Special(r, s.causes, s.unfillable, s.extent) for s, r in results if r and r.value == 0]
        if value.name == "embedding_dense_backward":
            found.append(special(value, 0, "the batch does not use every row of the table", unfillable=[0]))
        zeros[value] = most_useful(found)[:_CARRIED]
    return zeros


def _described(zero: Special, step: Analysis) -> ZeroGradient:
    cause = min(zero.causes, key=lambda each: (each.origin, each.text))
    location = step.values[cause.origin].location
    where = f" ({os.path.basename(location.file)}:{location.line})" if location else ""
    return ZeroGradient(cause.text + where, zero.unfillable)
