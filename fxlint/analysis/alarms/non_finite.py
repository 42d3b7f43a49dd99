"""Tracing each NaN or inf in a result back to the op, or the source, at which it starts.

The same trace serves what the proven ranges allow and what the example really held.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.analysis.result import Analysis
from fxlint.domain.arrays import anywhere
from fxlint.ops.traits import Trait


@dataclass(frozen=True)
class Outlet:
    """A value that leaves the program."""

    kind: Literal["output", "gradient", "state"]
    value: Value
    name: str = ""

    def __str__(self) -> str:
        names = {"output": "the output", "gradient": f"the gradient of `{self.name}`"}
        return names.get(self.kind, f"`{self.name}`")


class Contents(Protocol):
    """What is known of the non-finite elements of each value."""

    def has_non_finite(self, value: Value) -> bool: ...

    def carriers(self, value: Value) -> list[Value]:
        """The operands whose NaN or inf gets into the value."""

    def adds_its_own(self, value: Value) -> bool:
        """Whether an op makes a NaN or inf besides those that it is given."""

    def passes_on(self, value: Value, carriers: list[Value]) -> bool:
        """Whether what an op makes of a mask's -inf is no fault yet."""


def outlets_of(analysis: Analysis, *, with_assumed: bool = True) -> Iterator[Outlet]:
    """The outputs, gradients and written buffers. Some gradients are only assumed to be needed."""
    recording, values = analysis.recording, analysis.by_node
    for node in (*recording.outputs, *recording.differentiable_outputs):
        yield Outlet("output", values[node])
    for node, gradient in (recording.gradients | recording.optional_gradients).items():
        source = values[node].info.source
        if gradient is not None and source and (with_assumed or not source.gradient_is_assumed):
            yield Outlet("gradient", values[gradient], source.name)
    for name, node in recording.written.items():
        yield Outlet("state", values[node], name)
    for each in recording.side_results:
        yield Outlet(each.kind, values[each.node], each.name)


def origins_in(analysis: Analysis, outlets: Iterable[Outlet], contents: Contents) -> dict[Value, Outlet]:
    """Where each fault starts, in running order, with the first outlet that it reaches.

    A constant such as a mask's -inf is no fault until an op does more than pass it on.
    """
    spoilt = [each for each in outlets if contents.has_non_finite(each.value)]
    if not spoilt:
        return {}
    faulty: dict[Value, list[Value]] = {}
    for value in filter(contents.has_non_finite, analysis.values):
        carriers = contents.carriers(value)
        if earlier := [each for each in carriers if each in faulty]:
            faulty[value] = earlier
        elif _starts_a_fault(value, carriers, contents):
            faulty[value] = []

    origins: dict[Value, Outlet] = {}
    seen: set[Value] = set()
    for outlet in spoilt:
        pending = [outlet.value] if outlet.value in faulty or outlet.kind == "gradient" else []
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += faulty.get(value, ())
                if not faulty.get(value):
                    origins[value] = outlet
    return dict(sorted(origins.items(), key=lambda item: item[0].index))


def _starts_a_fault(value: Value, carriers: list[Value], contents: Contents) -> bool:
    if value.info.source is not None:
        return contents.adds_its_own(value)
    if not (carriers or value.has_non_finite_literal):
        return True
    return contents.adds_its_own(value) or not contents.passes_on(value, carriers)


def passes_constants_on(value: Value, carriers: list[Value]) -> bool:
    """Whether an op leaves a mask's -inf standing for the one element that it was put in for."""
    if value.info.is_derivative:
        return value.is_movement
    if value.model is None or value.is_total:
        return False
    if value.name == "where" and value.info.called_as not in (None, "where") and any(map(_has_nan, carriers)):
        return False  # Torch put the NaN there, as `logdet` does for a negative determinant.
    if not value.shape and any(each.shape for each in carriers):
        return False  # One element that is picked out stands for no mask any more.
    if bias := match.bias_of(value):
        return carriers == [bias.value]
    is_elementwise = value.is_pointwise or value.is_copy
    return is_elementwise or not carriers or (value.saturates and not value.has(Trait.REDUCTION))


def picks_by_data(value: Value) -> bool:
    """Whether a gather takes one element of each row, as for the score of the chosen action."""
    axis, index = match.gather_of(value) or (0, None)
    if index is None or index.fact.is_constant:
        return (
            len(match.indices_of(value)) == len(value.args[0].shape) > 1 if value.has(Trait.GATHER) else False
        )
    return axis == len(value.args[0].shape) - 1 and value.shape[axis:] in ((), (1,))


class Proven:
    """What the proven ranges allow."""

    def has_non_finite(self, value: Value) -> bool:
        return not value.fact.proven.is_finite

    def carriers(self, value: Value) -> list[Value]:
        return list(filter(self.has_non_finite, value.inputs))

    def adds_its_own(self, value: Value) -> bool:
        if value.info.source is not None:
            return not value.is_meant_non_finite
        is_given_nan = value.has_non_finite_literal or any(_has_nan(each) for each in value.inputs)
        return any(flag.hazard.gives_non_finite for flag in value.flags) or (
            _has_nan(value) and not is_given_nan
        )

    def passes_on(self, value: Value, carriers: list[Value]) -> bool:
        is_turned = anywhere(value.fact.proven.pinf) and not any(
            anywhere(each.fact.proven.pinf) for each in carriers
        )
        is_picked = picks_by_data(value) or (value.has(Trait.PARTIAL) and value.has(Trait.ORDERED))
        return not (carriers and (is_turned or is_picked)) and passes_constants_on(value, carriers)


def _has_nan(value: Value) -> bool:
    return anywhere(value.fact.proven.nan)
