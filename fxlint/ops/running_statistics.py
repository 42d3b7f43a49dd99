"""What batch norm leaves in its buffers."""

from __future__ import annotations

from fxlint.domain.ranges import INF, Range
from fxlint.ops.call import Call
from fxlint.ops.table import model


@model("fxlint::running_statistic")
def running_statistic(op: Call, before: Range, batch: Range) -> Range:
    """Batch norm's running mean or variance, after a training step."""
    if not op.proving:
        return before.merged()
    is_spoilt = not (before.is_finite and batch.is_finite)
    return op.floats(-INF, INF, nan=is_spoilt, pinf=is_spoilt, ninf=is_spoilt)
