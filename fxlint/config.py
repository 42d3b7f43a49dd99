"""The options of a check, shared by the command line, the Python API and the backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Options:
    """Validated options. Dtypes go by torch's own names, such as `float16`."""

    dims: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The inclusive range of each named size."""
    dtype: str | None = None
    """Check a copy of the model, and its float inputs, in this dtype."""
    autocast: str | None = None
    eval: bool = False
    capture: Literal["record", "dynamo"] = "record"
    select: frozenset[str] | None = None
    ignore: frozenset[str] = frozenset()
    strict: bool = False
    scale: float = 1000.0
    """How large an input or a learned layer's output is likely to get."""
    assume_no_overflow: bool = True
    """Take wide sums and products not to overflow unless their likely range does."""
    max_paths: int = 16
    """How many sides of data-dependent branches to record beyond the example's own path."""
