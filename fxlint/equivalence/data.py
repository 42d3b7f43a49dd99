"""What a comparison finds. It needs no torch, so that it can come back from a worker."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from fxlint.finding import Location, Unchecked

Kind = Literal["structure", "shape", "values", "non-finite", "gradient", "state", "exception", "kernel"]


@dataclass(frozen=True)
class Difference:
    """One way in which the two disagree, beyond rounding."""

    kind: Kind
    message: str
    when: str = ""
    """The input that shows it, such as "when `mask` is all false"."""
    size: float | None = None
    """The largest absolute difference, if it is one of finite values."""
    details: tuple[str, ...] = ()
    """Where it is, and what it looks like."""


@dataclass(frozen=True)
class Accuracy:
    """How far one program, run as written on the example, is from its own float64 reference."""

    name: str
    dtype: str | None
    """That of its narrowest float output."""
    error: float
    """The largest absolute error in an output. Infinite for a NaN or inf that the reference lacks."""
    gradient_error: float | None = None
    location: Location | None = None
    """The line whose rounding moves the outputs most. None if it is inside torch, or nothing rounds."""
    ops: tuple[str, ...] = ()
    """The ops that round on that line."""
    line_error: float | None = None
    """The largest error in an output when that line alone rounds."""


@dataclass(frozen=True)
class ComparisonData:
    accuracy: tuple[Accuracy, Accuracy]
    differences: tuple[Difference, ...] = ()
    warnings: tuple[Difference, ...] = ()
    """Differences at special inputs that do not count against equivalence."""
    rtol: float | None = None
    """With `atol`, for `assert_close(first(...), second(...))`. None if no tolerance makes sense."""
    atol: float | None = None
    assert_close: str | None = None
    """That call, to paste into a test."""
    seeds: int = 0
    """How many inputs the tolerances were measured on."""
    margin: float | None = None
    """How many times the worst of those inputs fits into the tolerances."""
    gap: float | None = None
    """The largest absolute difference between the two as written, on the example."""
    reference_gap: float | None = None
    """The largest relative difference between the references, on the example and inputs like it."""
    threshold: float | None = None
    """How large that may be."""
    gradients: int = 0
    """How many gradients were compared."""
    edge_inputs: int = 0
    notes: tuple[str, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    """What could not be lifted to float64, or could not be compared."""
    inferred: tuple[str, ...] = field(default=(), repr=False)

    @property
    def equivalent(self) -> bool:
        return not self.differences


def short(value: float) -> str:
    """Two digits, as in 3.1e-7."""
    if value == 0 or not math.isfinite(value) or 0.01 <= abs(value) < 99:
        return f"{value:.2g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"
