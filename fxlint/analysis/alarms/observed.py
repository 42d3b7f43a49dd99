"""The NaN and inf that the example really gave, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from fxlint.analysis import match
from fxlint.analysis.alarms.non_finite import (
    Outlet,
    origins_in,
    outlets_of,
    passes_constants_on,
    picks_by_data,
)
from fxlint.analysis.context import Context
from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.result import Analysis
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.ops.call import Flag
from fxlint.ops.tensors import range_of
from fxlint.ops.traits import Trait
from fxlint.torch_compat.dispatch import plain_torch

Test = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Failure:
    """A NaN or inf that started at one op or source, and left the program."""

    origin: Value
    outlet: Outlet
    flags: tuple[Flag, ...]
    """What the op's model says of the arguments that it had, the most telling first."""
    held: str
    """Which of NaN, inf and -inf the outlet holds."""
    contents: torch.Tensor | None
    expected: dict[Value, str]
    """The inputs whose NaN or inf the program tests for, and which the op gets all the same."""
    is_from_outside: bool
    """Whether its NaN may have come in as Python data, or from an op that was not followed."""


def failures_in(analysis: Analysis, tensors: Mapping[fx.Node, torch.Tensor]) -> list[Failure]:
    """The example's failures. `tensors` has the value of each node that a tensor ever held."""
    with np.errstate(all="ignore"), plain_torch():
        observed, outlets = _Observed(analysis, tensors), list(outlets_of(analysis, with_assumed=False))
        if not (origins := origins_in(analysis, outlets, observed)):
            observed.excuses_picks = False
            origins = origins_in(analysis, outlets, observed)
        blamed = {observed.mask_behind(value) or value: outlet for value, outlet in origins.items()}
        return [
            Failure(
                value,
                outlet,
                observed.flags_of(value),
                observed.held(outlet),
                observed.tensor_of(value),
                observed.expected_behind(value),
                observed.is_from_outside(value),
            )
            for value, outlet in blamed.items()
            if not _reads_unwritten_memory(value)
        ]


def _reads_unwritten_memory(value: Value) -> bool:
    """Whether a value depends on unwritten memory, which differs between runs and has its own rule."""
    alarms: list[Alarm] = [*value.fact.taint, *value.fact.finite_taint]
    return any(alarm.hazard is Hazard.UNINITIALIZED for alarm in alarms)


def _non_finite(tensor: torch.Tensor) -> torch.Tensor:
    return ~tensor.isfinite()


class _Observed:
    def __init__(self, analysis: Analysis, tensors: Mapping[fx.Node, torch.Tensor]) -> None:
        self._analysis = analysis
        self._tensors = {value: tensors[node] for node, value in analysis.by_node.items() if node in tensors}
        self.excuses_picks = True
        """In log space, the best of some impossible options is impossible too, and may be used as such."""
        self._spoilt: set[Value] = set()
        for value in analysis.values:
            tensor = self._tensors.get(value)
            # No tensor holds a step inside an op, or a base that is brought up to date after a write.
            is_passed_on = value.dtype.is_float and not self._spoilt.isdisjoint(value.inputs)
            if is_passed_on if tensor is None else not tensor.isfinite().all():
                self._spoilt.add(value)

    def tensor_of(self, value: Value) -> torch.Tensor | None:
        return self._tensors.get(value)

    def has_non_finite(self, value: Value) -> bool:
        return value in self._spoilt

    def carriers(self, value: Value) -> list[Value]:
        spoilt = [each for each in value.inputs if each in self._spoilt]
        if (own := self._tensors.get(value)) is None:
            return spoilt
        return [each for each in spoilt if (self._given(value, each, _non_finite) & _non_finite(own)).any()]

    def adds_its_own(self, value: Value) -> bool:
        if value.info.source is not None:
            return not value.is_meant_non_finite
        if (own := self._tensors.get(value)) is None or value.has_non_finite_literal:
            return own is not None and bool(own.isnan().any()) and bool(self.flags_of(value))
        for test in (torch.isnan, _non_finite):
            new = test(own)
            for operand in self.carriers(value):
                new = new & ~self._given(value, operand, test)
            if new.any():
                return True
        return False

    def _given(self, value: Value, operand: Value, test: Test) -> torch.Tensor:
        """Where in its result an op is given an element of this operand that passes the test."""
        if (tensor := self._tensors.get(operand)) is None:
            return torch.tensor(True)
        if not value.is_pointwise or tensor.dim() > len(value.shape):
            return test(tensor).any()
        chooser = self._tensors.get(value.args[0]) if value.name == "where" else None
        if chooser is None or value.args[1] is value.args[2]:
            return test(tensor)
        return test(tensor) & (chooser.bool() == (operand is value.args[1]))

    def passes_on(self, value: Value, carriers: list[Value]) -> bool:
        picks = value.has(Trait.ORDER_STATISTIC) or value.name == "logsumexp" or picks_by_data(value)
        if picks and value.shape and not value.info.is_derivative:
            return self.excuses_picks
        is_turned = self._has_plus_inf(value) and carriers and not any(map(self._has_plus_inf, carriers))
        return not is_turned and passes_constants_on(value, carriers)

    def _has_plus_inf(self, value: Value) -> bool:
        tensor = self._tensors.get(value)
        if tensor is None or tensor.is_complex():
            return anywhere(value.fact.proven.pinf)
        return bool(tensor.isposinf().any())

    def expected_behind(self, value: Value) -> dict[Value, str]:
        steps = match.producers(self.carriers(value), lambda each: each in self._spoilt, math.inf)
        inputs = (each for each in steps if each.info.source and each.info.source.kind == "input")
        return {
            each: non_finite_name(self._tensors[each])
            for each in inputs
            if each.is_meant_non_finite and each in self._spoilt and each in self._tensors
        }

    def is_from_outside(self, value: Value) -> bool:
        def is_door(each: Value) -> bool:
            if (source := each.info.source) is None:
                return each.model is None or each.has_non_finite_literal
            return (
                source.is_built_in_python
                or source.kind in ("literal", "unknown")
                or source.name == "a tensor"
            )

        steps = match.producers([value], lambda each: each in self._spoilt, math.inf)
        return any(is_door(each) for each in steps if each in self._spoilt)

    def mask_behind(self, value: Value) -> Value | None:
        """An input of 0 and -inf that looked like a mask, if this layer takes it for its features."""
        factors = [value.argument(position) for position in value.model.factors] if value.model else []
        sources = (match.unmoved(each) for each in self.carriers(value) if each in factors)
        return next((each for each in sources if self.expected_behind(value).get(each) == "-inf"), None)

    def flags_of(self, value: Value) -> tuple[Flag, ...]:
        def seen(each: Value) -> Range:
            tensor = self._tensors.get(each)
            return each.fact.proven if tensor is None else range_of(tensor)

        if value.model is None:
            return ()
        symbols = {each.info.symbol: each for each in self._analysis.values if each.info.symbol is not None}
        # Proving allows for the kernel's rounding errors, which may be what tipped it over.
        run = Context(self._analysis.options, {}, symbols).run(value, seen, proving=True)
        flags = (flag for flag in run.call.flags if flag.hazard.gives_non_finite)
        return tuple(sorted(flags, key=lambda flag: (not anywhere(flag.certain), flag.hazard.value)))

    def held(self, outlet: Outlet) -> str:
        tensor = self._tensors.get(outlet.value)
        return "NaN" if tensor is None else non_finite_name(tensor)


def non_finite_name(tensor: torch.Tensor) -> str:
    """The worst thing that a tensor with a NaN or an infinity holds."""
    if tensor.isnan().any():
        return "NaN"
    return "inf" if tensor.is_complex() or tensor.isposinf().any() else "-inf"
