"""The chart's axis: logarithmic on both sides of 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fxlint.domain.dtypes import dtype_named
from fxlint.finding import LayerRange

_LINEAR_BELOW = 0.2
_MIN_DECADES = 3
_MAX_DECADES = 12
_TAIL = 0.2
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Axis:
    """The decades past `knee` are squeezed, or those up to float32's limit would leave no room for data."""

    knee: int
    end: float

    @staticmethod
    def fitting(layers: Sequence[LayerRange]) -> Axis:
        limits = [dtype_named(layer.dtype).max for layer in layers]
        ends = [abs(end) for layer in layers for end in (layer.likely.min, layer.likely.max) if end]
        decades = [math.log10(each) for each in (*limits, *ends) if each < 10**_MAX_DECADES]
        knee = max(_MIN_DECADES, math.ceil(max(decades, default=0) + 0.3))
        widest = math.log10(max(limits))
        return Axis(knee, knee if widest < knee else knee + (widest - knee) * 1.15)

    def share(self, magnitude: float) -> float:
        """How far a magnitude lies from 0 towards an end, from 0 to 1."""
        core = 1 - _TAIL if self.end > self.knee else 1
        if magnitude <= 10**self.knee:
            return core * math.log1p(magnitude / _LINEAR_BELOW) / math.log1p(10**self.knee / _LINEAR_BELOW)
        if self.end == self.knee:
            return 1
        return min(1, core + _TAIL * (math.log10(magnitude) - self.knee) / (self.end - self.knee))

    def percent(self, value: float) -> float:
        return round(50 + math.copysign(50 * self.share(abs(value)), value), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """The position and label of each, in pairs outwards from 0."""
        step = max(2, math.ceil(self.knee / 3))
        decades = list(range(0 if step == 2 else step, self.knee, step))
        if self.end > 38:
            decades.append(308 if self.end > 308 else 38)
        ticks = [(50.0, "0")]
        for decade in decades:
            label = str(10**decade) if decade < 3 else f"10{str(decade).translate(_SUPERSCRIPTS)}"
            ticks += [(self.percent(-(10**decade)), f"−{label}"), (self.percent(10**decade), label)]
        return ticks
