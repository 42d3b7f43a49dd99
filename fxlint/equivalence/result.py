"""The result of `fxlint.compare`."""

from __future__ import annotations

from dataclasses import dataclass

from fxlint.equivalence.data import ComparisonData


@dataclass(frozen=True)
class Comparison(ComparisonData):
    """The answer to "do these two differ by more than rounding?". It is true if they are equivalent."""

    def __bool__(self) -> bool:
        return self.equivalent

    def __str__(self) -> str:
        from fxlint.equivalence.text import render_comparison  # `compare` should not wait for rich.

        return render_comparison(self).plain

    __repr__ = __str__  # What pytest shows for a failed `assert result.equivalent`.
