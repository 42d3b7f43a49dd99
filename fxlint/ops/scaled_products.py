"""Matrix products of float8 factors, each with its scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fxlint.domain.ranges import Range, union
from fxlint.ops.arithmetic import mul, quotient, reround
from fxlint.ops.call import Call
from fxlint.ops.casts import convert
from fxlint.ops.table import model
from fxlint.ops.terms import Terms

SCALED_PRODUCTS = {"_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"}

_ERROR_PER_TERM = 2.0**-13
"""Float8 tensor cores keep about 14 bits of a running sum."""


def _scaled_sums(
    op: Call, a: Range, b: Range, scales: Sequence[Range], bias: Range | None, *, grouped: bool = False
) -> Range:
    """The result in float32. Scales may be by tensor, row or block, so their positions are forgotten."""
    if not grouped:
        op.map_axes(a, [(0,), None])
        op.map_axes(b, [None, (1,)])
    step = op.step()
    step.relational_bound = op.relational_bound
    fewest, most = op.span(a.shape[-1])
    terms = Terms.of_products(step, a.merged(), b.merged(), (0 if grouped else fewest, most))
    # A kernel may apply the scales one by one, multiply them first, or scale each factor before the product.
    early = op.step()
    joint = Range.exactly(early.dtype, 1)
    factors = union(convert(early, a.merged()), convert(early, b.merged()))
    for scale in scales:
        terms = terms.times(scale.merged())
        size = convert(early, scale.merged())
        joint = mul(early, joint, size)
        if op.proving and not (joint.is_finite and mul(early, factors, size).is_finite):
            return Range.anything(step.dtype)
    return terms.plus(step, bias and bias.merged()).rounded(step, slack=most * _ERROR_PER_TERM)


def _stored(op: Call, sums: Range, scale: Range | None) -> Range:
    if scale is None or not op.dtype.is_float8:
        return reround(op, sums)
    step = op.step()
    factor = convert(step, scale.merged())
    scaled = mul(step, sums, factor)
    if op.proving:  # cuBLAS multiplies by this scale, and CPU kernels divide by it or leave it out.
        scaled = union(scaled, sums, quotient(op.step(quiet=True), sums, factor))
    return reround(op, scaled)


@model("_scaled_mm", factors=(0, 1))
def scaled_mm(
    op: Call,
    a: Range,
    b: Range,
    scale_a: Range,
    scale_b: Range,
    bias: Range | None = None,
    scale_result: Range | None = None,
    *_: Any,
    **__: Any,
) -> Range:
    return _stored(op, _scaled_sums(op, a, b, [scale_a, scale_b], bias), scale_result)


@model("_scaled_grouped_mm", factors=(0, 1))
def scaled_grouped_mm(
    op: Call,
    a: Range,
    b: Range,
    scale_a: Range,
    scale_b: Range,
    offsets: Range | None = None,
    bias: Range | None = None,
    scale_result: Range | None = None,
    *_: Any,
    **__: Any,
) -> Range:
    """As in `_grouped_mm`, the rows past the last offset are taken to be dropped."""
    return _stored(op, _scaled_sums(op, a, b, [scale_a, scale_b], bias, grouped=True), scale_result)


@model("_scaled_mm_v2", "_scaled_grouped_mm_v2", factors=(0, 1))
def scaled_mm_with_recipes(op: Call, a: Range, b: Range, *rest: Any, **_: Any) -> Range:
    """Each factor has a list of scales, a list of recipes and a list of layouts, in that order."""
    grouped = "grouped" in op.name
    bias = next(iter(rest[7 if grouped else 6 :]), None)
    return reround(op, _scaled_sums(op, a, b, [*rest[0], *rest[3]], bias, grouped=grouped))
