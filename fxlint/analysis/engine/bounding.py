"""The proven and the likely range of an op's results, with what relations and learned layers add."""

from __future__ import annotations

import numpy as np

from fxlint.analysis import match
from fxlint.analysis.context import Context, Run
from fxlint.analysis.engine.constants import folded
from fxlint.analysis.ir import Fact, FactOf, Value
from fxlint.analysis.priors.layers import restarted
from fxlint.analysis.priors.measured import measured_bound
from fxlint.analysis.relations.registry import Bound, Known, bound_of
from fxlint.domain.arrays import highest
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, intersection_or_nearest, union
from fxlint.ops.traits import Trait


def ranges_of(
    value: Value, fact_of: FactOf, context: Context, given: list[Fact], weight: Value | None
) -> tuple[Run, Run, bool]:
    """The proven and the likely run, and whether a relation bounds the result."""

    def proven_of(each: Value) -> Range:
        return fact_of(each).proven

    def likely_of(each: Value) -> Range:
        return fact_of(each).likely

    is_random = value.model is None or value.has(Trait.RANDOM)
    if not is_random and all(each.is_constant for each in given) and not context.sizes_in(value):
        run = context.run(value, proven_of, proving=True)
        _note_axis_maps(value, run)
        # What this machine makes of a bad cast, another device does not.
        if not any(flag.hazard is Hazard.BAD_CAST for flag in run.call.flags):
            run = folded(value, run)
        if all(result is None or result.is_constant for result in run.results):
            return run, run, False

    if value.has(Trait.REDUCTION, Trait.ORDERED) and not (value.axis_maps or value.info.is_derivative):
        _note_axis_maps(value, context.run(value, likely_of))  # Its relations ask for the axes.
    scale = context.options.scale
    bound = bound_of(value, Known(likely_of, learned=context.learned))
    measured = measured_bound(value, context)
    expected = measured or ((-scale, scale) if weight else bound)
    likely = _bounded(_bounded(context.run(value, likely_of, bound=expected), bound), measured)
    _note_axis_maps(value, likely)
    # A relation reads other elements of the operands too, of which a mask on this one says nothing.
    proof = bound and bound_of(value, Known(lambda each: each.fact.proven, True, context.learned))
    may_overflow = not context.options.assume_no_overflow or _may_overflow(value, likely)
    proven = _bounded(
        context.run(value, proven_of, proving=True, may_overflow=may_overflow, bound=proof), proof
    )
    if _applies_mask(value) and (product := proven.results[0]):
        # Under a dispatch mode torch multiplies a gradient by a mask where it otherwise selects by it.
        proven.results[0] = union(product, Range.exactly(product.dtype, 0))
    is_difference = value.name == "sub" and len(value.args) == 2 and not value.kwargs
    if is_difference and (difference := context.learned.differences.get((value.args[0], value.args[1]))):
        for run in (proven, likely):
            run.results[0] = run.results[0] and intersection_or_nearest(run.results[0], difference)
    if weight is not None and measured is None:
        pairs = zip(likely.results, proven.results, strict=True)
        likely.results[:] = [restarted(*pair, weight, scale) for pair in pairs]
    return proven, likely, bound is not None


def _may_overflow(value: Value, likely: Run) -> bool:
    """Whether there is reason not to assume that an op stays finite."""
    if likely.call.spills or any(flag.hazard is Hazard.OVERFLOW for flag in likely.call.flags):
        return True
    if not (value.is_cast and value.args[0].dtype.max > 2 * value.dtype.max > 1e38):
        return False
    # The assumption is about sums and products, so it does not cover a power that only float64 holds.
    wide = match.producers(value.inputs, lambda each: each.dtype is value.args[0].dtype)
    explosive = (each for each in wide if each.has(Trait.EXPONENTIAL) or each.name == "pow")
    powers = (each for each in explosive if match.exponent_of(each) is None)
    return any(highest(each.fact.proven.magnitude) > value.dtype.max for each in powers)


def _applies_mask(value: Value) -> bool:
    is_product = value.info.is_derivative and value.name == "mul"
    return is_product and any(each.dtype.kind == "bool" for each in value.inputs)


def _note_axis_maps(value: Value, run: Run) -> None:
    if not value.axis_maps:
        value.axis_maps.update(
            {each: axis_map for each in value.inputs if (axis_map := run.axis_map_of(each)) is not None}
        )


def _bounded(run: Run, bound: Bound | None) -> Run:
    """Apply a relation to the models that never round, and so never look at their relational bound."""
    result = run.results[0]
    if bound is None or result is None or not (result.dtype.is_float or not run.call.flags):
        return run
    dtype = result.dtype
    lo, hi = (np.clip(end, float(dtype.min), float(dtype.max)) for end in bound)
    lo, hi = (dtype.round(lo), dtype.round(hi)) if dtype.is_float else (np.floor(lo), np.ceil(hi))
    run.results[0] = intersection_or_nearest(result, Range(dtype, lo, hi, nan=True, pinf=True, ninf=True))
    return run
