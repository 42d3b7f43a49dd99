"""The proven and the likely range of an op's results, with what relations and learned layers add."""

from __future__ import annotations

import numpy as np

from fxlint.analysis.context import Context, Run
from fxlint.analysis.engine.constants import folded
from fxlint.analysis.ir import Fact, FactOf, Value
from fxlint.analysis.relations import derivatives, registry
from fxlint.analysis.relations.order import RangeOf
from fxlint.analysis.relations.registry import Bound
from fxlint.domain.arrays import clip, highest
from fxlint.domain.dtypes import FLOAT16
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, intersection, union
from fxlint.ops.quantization import FAKE_QUANTIZERS
from fxlint.ops.table import Family

_NEED_AXES = {"sum", "cumsum", "amax", "max"}
"""The ops whose relations depend on the axes that they reduce."""
_QUANTIZER_DEPTH = 8


def weight_of(value: Value) -> Value | None:
    """The weights, if the op is a learned layer."""
    factors = [value.argument(position) for position in value.model.factors] if value.model else []
    weights = [each for each in factors if isinstance(each, Value) and each.is_weight]
    if not weights or value.is_weight or not value.dtype.is_float:
        return None
    # Weights with a bound of their own, such as normalised prototypes, give a bounded result.
    weight = weights[0]
    is_free = highest(weight.fact.proven.magnitude) >= FLOAT16.max or _is_quantized(weight)
    return weight if is_free or weight.fact.proven is weight.fact.likely else None


def _is_quantized(weight: Value, depth: int = _QUANTIZER_DEPTH) -> bool:
    """Whether weights owe their bound to a number format, which says nothing of a layer's output."""
    if weight.dtype.is_float8 or weight.name in FAKE_QUANTIZERS:
        return True
    return bool(depth) and any(_is_quantized(each, depth - 1) for each in weight.inputs if each.is_weight)


def ranges_of(
    value: Value, fact_of: FactOf, context: Context, given: list[Fact], weight: Value | None
) -> tuple[Run, Run, bool]:
    """The proven and the likely run, and whether a relation bounds the result."""

    def proven_of(each: Value) -> Range:
        return fact_of(each).proven

    def likely_of(each: Value) -> Range:
        return fact_of(each).likely

    is_random = value.model is None or value.model.family is Family.RANDOM
    if not is_random and all(each.is_constant for each in given) and not context.sizes_in(value):
        run = context.run(value, proven_of, proving=True)
        _note_axis_maps(value, run)
        # What this machine makes of a bad cast, another device does not.
        if not any(flag.hazard is Hazard.BAD_CAST for flag in run.call.flags):
            run = folded(value, run)
        if all(result is None or result.is_constant for result in run.results):
            return run, run, False

    if value.name in _NEED_AXES and not value.axis_maps:
        _note_axis_maps(value, context.run(value, likely_of))
    scale = context.options.scale

    def bound_of(range_of: RangeOf, proving: bool) -> Bound | None:
        if value.info.is_derivative:
            return derivatives.bound_of(value, range_of, proving)
        return registry.bound_of(value, range_of, context.learned, proving)

    relational_bound = bound_of(likely_of, proving=False)
    likely = _bounded(
        context.run(value, likely_of, relational_bound=(-scale, scale) if weight else relational_bound),
        relational_bound,
    )
    _note_axis_maps(value, likely)
    overflows = bool(likely.call.spills) or any(flag.hazard is Hazard.OVERFLOW for flag in likely.call.flags)
    # A relation reads other elements of the operands too, of which a mask on this one says nothing.
    proven_bound = relational_bound and bound_of(lambda each: each.fact.proven, proving=True)
    may_overflow = overflows or not context.options.assume_no_overflow
    proven = context.run(
        value, proven_of, proving=True, may_overflow=may_overflow, relational_bound=proven_bound
    )
    proven = _bounded(proven, proven_bound)
    if _applies_mask(value) and (product := proven.results[0]):
        # Under a dispatch mode torch multiplies a gradient by a mask where it otherwise selects by it.
        proven.results[0] = union(product, Range.exactly(product.dtype, 0))
    is_difference = value.name == "sub" and len(value.args) == 2 and not value.kwargs
    if is_difference and (difference := context.learned.differences.get((value.args[0], value.args[1]))):
        for run in (proven, likely):
            run.results[0] = run.results[0] and intersection(run.results[0], difference)
    if weight is not None:
        is_trained = weight.fact.proven is not weight.fact.likely
        likely.results[:] = [
            _restarted(*pair, scale, is_trained) for pair in zip(likely.results, proven.results, strict=True)
        ]
    return proven, likely, relational_bound is not None


def _applies_mask(value: Value) -> bool:
    is_product = value.info.is_derivative and value.name == "mul"
    return is_product and any(each.dtype.kind == "bool" for each in value.inputs)


def _note_axis_maps(value: Value, run: Run) -> None:
    if not value.axis_maps:
        value.axis_maps.update(
            {each: axis_map for each in value.inputs if (axis_map := run.axis_map_of(each)) is not None}
        )


def _bounded(run: Run, relational_bound: Bound | None) -> Run:
    """Apply a relation to the models that never round, and so never look at their relational bound."""
    result = run.results[0]
    if relational_bound is None or result is None or not (result.dtype.is_float or not run.call.flags):
        return run
    dtype = result.dtype
    lo, hi = (np.clip(end, float(dtype.min), float(dtype.max)) for end in relational_bound)
    lo, hi = (dtype.round(lo), dtype.round(hi)) if dtype.is_float else (np.floor(lo), np.ceil(hi))
    run.results[0] = intersection(result, Range(dtype, lo, hi, nan=True, pinf=True, ninf=True))
    return run


def _restarted(likely: Range | None, proven: Range | None, scale: float, is_trained: bool) -> Range | None:
    """Intervals explode through a deep net, so the output of each learned layer starts afresh."""
    if likely is None or proven is None or not likely.dtype.is_float:
        return likely
    lo, hi = (
        (-scale, scale) if is_trained else (clip(likely.min, -scale, scale), clip(likely.max, -scale, scale))
    )
    lo, hi = (clip(end, proven.min, proven.max) for end in (lo, hi))
    return likely.merged().but(lo=lo, hi=hi, whole=False, nonzero=False)
