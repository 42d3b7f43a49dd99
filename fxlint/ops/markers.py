"""The steps that capture adds to a graph, which stand for no ATen op."""

from __future__ import annotations

from typing import Any

from fxlint.domain.ranges import INF, Range, symbolic_bounds
from fxlint.domain.sizes import MAX_SIZE
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range
from fxlint.ops.table import model
from fxlint.ops.traits import Trait

_LIKELY_LENGTH = 1 << 20


@model("fxlint::unknown", Trait.RANDOM, complex=True)
def unknown(op: Call, *_: Any) -> Range:
    return Range.anything(op.dtype) if op.proving else Range.finite(op.dtype)


@model("fxlint::part_of", Trait.PARTIAL, Trait.UNDETERMINED, complex=True, saturates=True)
def part_of(op: Call, base: Range, *_: Any) -> Range:
    """A view whose place in its base is not known."""
    return base.merged() if base.dtype is op.dtype else unknown(op)


@model("fxlint::size", Trait.RANDOM)
def size(op: Call, low: Operand, high: Operand, counted: Range | None = None) -> Range:
    """The length of a result that depends on values, such as the bins for the `counted` ones."""
    least, greatest = as_range(low), as_range(high)
    if counted is not None:
        return Range(op.dtype, least.min, min(max(least.max, counted.max + 1), greatest.max))
    if not op.proving and greatest.max == MAX_SIZE:
        return Range(op.dtype, least.min, max(least.max, _LIKELY_LENGTH))
    symbolic = (least.min, symbolic_bounds(greatest)[1]) if greatest.symbolic else None
    return Range(op.dtype, least.min, greatest.max, symbolic=symbolic)


@model("fxlint::refused")
def refused(op: Call, name: str, reason: str, dtype: str) -> list[Range]:
    """It has no result. The op itself follows, in float32."""
    return []


@model("fxlint::running_statistic")
def running_statistic(op: Call, before: Range, batch: Range) -> Range:
    """Batch norm's running mean or variance, after a training step."""
    if not op.proving:
        return before.merged()
    is_spoilt = not (before.is_finite and batch.is_finite)
    return op.floats(-INF, INF, nan=is_spoilt, pinf=is_spoilt, ninf=is_spoilt)
