"""The likely range of what follows a frozen layer, from the size that it really has on the example."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.analysis.ir import Value
from fxlint.analysis.relations.registry import Bound
from fxlint.config import HEADROOM
from fxlint.ops.traits import Trait

if TYPE_CHECKING:
    from fxlint.analysis.context import Context


def measured_size(value: Value, context: Context) -> float | None:
    """None for what comes straight from the inputs, which may be of any size."""
    return context.peaks.get(value.info.site.spot) if value in context.after_layers else None


def is_seen_to_overflow(value: Value, context: Context | None) -> bool:
    """Whether a product's true result is past its dtype's end. A clamp hides that, and mends nothing."""
    size = measured_size(value, context) if context and value.has(Trait.CONTRACTION) else None
    return bool((size or 0) > value.dtype.max)


def measured_bound(value: Value, context: Context) -> Bound | None:
    if not context.peaks or value.info.phase != "forward" or value.is_weight:
        return None
    is_layer = any(each.is_weight for each in value.inputs) and not value.is_pointwise
    if is_layer or not context.after_layers.isdisjoint(value.inputs):
        context.after_layers.add(value)
    size = measured_size(value, context) if value.dtype.is_float and not value.is_movement else None
    # A mask takes a sum to the dtype's end, and the measurement leaves masks out.
    is_masked = any(each.fact.likely.min <= each.dtype.min for each in value.inputs if each.dtype.is_float)
    if size is None or (is_masked and not is_layer):
        return None
    return -HEADROOM * size, HEADROOM * size
