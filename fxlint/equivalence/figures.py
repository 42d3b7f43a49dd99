"""Numbers, as a comparison prints them."""

from __future__ import annotations

import math


def short(value: float) -> str:
    """Two digits, as in 3.1e-7."""
    if value == 0 or not math.isfinite(value) or 0.01 <= abs(value) < 99:
        return f"{value:.2g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"


def rounded_up(value: float) -> float:
    """The next of 1, 2, 3 and 5 times a power of ten."""
    if value <= 0:
        return 0.0
    exponent = math.floor(math.log10(value))
    return next(each for digit in (1, 2, 3, 5, 10) if (each := float(f"{digit}e{exponent}")) >= value)
