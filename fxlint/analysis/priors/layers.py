"""The likely range of a learned layer's output."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.domain.arrays import clip, highest
from fxlint.domain.dtypes import FLOAT16
from fxlint.domain.ranges import Range
from fxlint.ops.traits import Trait

if TYPE_CHECKING:
    from torch import fx


def weight_of(value: Value) -> Value | None:
    """The weights, if the op is a learned layer."""
    factors = [value.argument(position) for position in value.model.factors] if value.model else []
    weights = [each for each in factors if isinstance(each, Value) and each.is_weight]
    if not weights or value.is_weight or not value.dtype.is_float:
        return None
    # Weights with a bound of their own, such as normalised prototypes, give a bounded result.
    weight = weights[0]
    if _is_prototypes(weight):
        return None
    is_free = highest(weight.fact.proven.magnitude) >= FLOAT16.max or _is_quantized(weight)
    return weight if is_free or weight.fact.proven is weight.fact.likely else None


def is_trained(value: Value) -> bool:
    """Whether a value is a trainable weight, or the output of a layer that has one."""
    weights = match.producers([weight_of(value) or value], lambda each: each.is_weight)
    return any(each.info.source and each.info.source.kind == "parameter" for each in weights)


def _is_prototypes(weight: Value) -> bool:
    """Whether the program also takes the rows' squared lengths, as `x² + c² - 2xc` does.

    The product must then stay related to them, and does not start afresh as a layer's output does.
    """

    def readers(nodes: Iterable[fx.Node]) -> list[fx.Node]:
        users = (user for node in nodes for user in node.users if user.op == "call_function")
        return [each for each in users if each.meta["fxlint"].phase == "forward"]

    rows = match.through(weight, lambda each: each.is_copy).node
    uses = readers([rows, *(each for each in readers([rows]) if each.args == (rows,))])
    squares = (
        each
        for each in uses
        if each.meta["fxlint"].name in ("pow", "mul") and each.args[1] in (2, each.args[0])
    )
    return any(each.meta["fxlint"].name == "sum" and len(each.args) > 1 for each in readers(squares))


def _is_quantized(weight: Value) -> bool:
    """Whether weights owe their bound to a number format, which says nothing of a layer's output."""
    steps = match.producers([weight], lambda each: each.is_weight)
    return any(each.is_weight and (each.dtype.is_float8 or each.has(Trait.FAKE_QUANTIZER)) for each in steps)


def restarted(likely: Range | None, proven: Range | None, weight: Value, scale: float) -> Range | None:
    """A learned layer's likely output, reset to `scale` since intervals explode through a deep net."""
    if likely is None or proven is None or not likely.dtype.is_float:
        return likely
    can_move = weight.fact.proven is not weight.fact.likely
    lo, hi = (
        (-scale, scale) if can_move else (clip(likely.min, -scale, scale), clip(likely.max, -scale, scale))
    )
    lo, hi = (clip(end, proven.min, proven.max) for end in (lo, hi))
    return likely.merged().but(lo=lo, hi=hi, whole=False, nonzero=False)
