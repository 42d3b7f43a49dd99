"""The marker that capture leaves before an op that CUDA autocast would not run."""

from __future__ import annotations

from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.table import model


@model("fxlint::refused")
def refused(op: Call, name: str, reason: str, dtype: str) -> list[Range]:
    """It has no result. The op itself follows, in float32."""
    return []
