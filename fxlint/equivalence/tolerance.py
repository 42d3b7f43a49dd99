"""An `rtol` and an `atol` that hold over many inputs."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

import torch

from fxlint.equivalence.data import short
from fxlint.equivalence.noise import typical
from fxlint.equivalence.outputs import alike, gaps, paired, special_mismatches
from fxlint.equivalence.running import Run
from fxlint.equivalence.shadow_memory import is_float

_STEPS = (1, 2, 4, 16, 64, 256, 1024)
"""The candidates for `rtol`, in units of the dtype's precision."""
_LEAST_MARGIN, _MOST_MARGIN = 2.0, 10.0
_LOOSEST = 0.05
_ENOUGH_DIFFERENCES = 1000


@dataclass(frozen=True)
class Tolerances:
    rtol: float
    atol: float
    margin: float | None
    call: str
    has_outliers: bool


@dataclass
class Observations:
    """What the two programs, as written, gave on each input."""

    seeds: int = 0
    unbounded: int = 0
    """The inputs on which no tolerance would do: a NaN or inf in one only, or another shape."""
    other_integers: int = 0
    """The inputs on which an integer output differs."""
    _needs: list[list[float]] = field(default_factory=list)
    """For each input, the `atol` that it needs beside each candidate."""
    _sizes: list[float] = field(default_factory=list)
    _eps: float = 0.0
    _tiny: float = 0.0
    _differences: int = 0
    _options: dict[str, bool] = field(default_factory=dict)

    def add(self, first: Run, second: Run) -> None:
        self.seeds += 1
        pairs = paired(first.outputs, second.outputs)
        tensors = [(first.outputs[one], second.outputs[other]) for one, other in pairs or ()]
        if pairs is None or any(
            a.shape != b.shape or bool(special_mismatches(a, b).any()) for a, b in tensors
        ):
            self.unbounded += 1
            return
        for a, b in tensors:
            if a.dtype != b.dtype:
                self._options["check_dtype"] = False
            if a.device != b.device:
                self._options["check_device"] = False
            if bool(a.isnan().any()):
                self._options["equal_nan"] = True
            for info in (torch.finfo(each.dtype) for each in (a, b) if is_float(each)):
                self._eps, self._tiny = max(self._eps, info.eps), max(self._tiny, info.tiny * info.eps)
        wide = [alike(a, b) for a, b in tensors if a.numel()]
        self.other_integers += any(not is_float(a) and not torch.equal(a, b) for a, b in wide)
        needs = [0.0] * len(_STEPS)
        for a, b in (pair for pair in wide if is_float(pair[0])):
            apart = gaps(a, b)
            differs = apart > 0
            self._differences += int(differs.sum())
            if self.seeds <= 3 and (size := typical(b)):
                self._sizes.append(size)
            if bool(differs.any()):
                # The smaller of the two, so that it does not matter which is `expected`.
                apart, sizes = apart[differs], torch.minimum(a[differs].abs(), b[differs].abs())
                own = [float((apart - step * self._eps * sizes).max()) for step in _STEPS]
                needs = list(map(max, needs, own))
        self._needs.append(needs)

    def tolerances(self) -> Tolerances:
        """The pair that allows least at an output of typical size."""
        size = statistics.median(self._sizes or [0.0])
        options = [
            (max(needs), step * self._eps, needs)
            for step, needs in zip(_STEPS, zip(*self._needs, strict=True), strict=True)
            if step == 1 or step * self._eps <= _LOOSEST
        ]
        atol, rtol, needs = min(options, key=lambda option: option[0] + option[1] * size)
        # If the worst input is far worse than the usual one, the next may be as much worse again.
        usual = statistics.median(needs) + rtol * size
        margin = min(max((atol + rtol * size) / usual if usual else 0, _LEAST_MARGIN), _MOST_MARGIN)
        # Differences that are rare, such as a value that rounds the other way, may not have shown yet.
        unseen = self._eps * size * (1 if self._differences < _ENOUGH_DIFFERENCES else 1 / 16)
        rtol, atol = _rounded_up(margin * rtol), _rounded_up(max(margin * atol, unseen, self._tiny))
        extra = "".join(f", {name}={value}" for name, value in sorted(self._options.items()))
        call = f"torch.testing.assert_close(actual, expected, rtol={short(rtol)}, atol={short(atol)}{extra})"
        return Tolerances(rtol, atol, margin if self._eps else None, call, margin == _MOST_MARGIN)


def _rounded_up(value: float) -> float:
    """The next of 1, 2, 3 and 5 times a power of ten."""
    if value <= 0:
        return 0.0
    exponent = math.floor(math.log10(value))
    return next(each for digit in (1, 2, 3, 5, 10) if (each := float(f"{digit}e{exponent}")) >= value)
