"""The values that the search may give to each input and weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxlint.analysis.ir import Fact, Value, number_in
from fxlint.analysis.match import unmoved
from fxlint.analysis.priors.examples import axes_that_sum_to_one
from fxlint.analysis.result import Analysis
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.witness.suspects import Sign, Suspect, sources_of

_MAX_LANDMARKS = 6
_BELOW_THE_EXAMPLE = 100
"""How many times smaller than its example an input may get that must be positive."""


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    example: torch.Tensor
    low: Any
    high: Any
    landmarks: tuple[Any, ...] = ()
    """The values that mean something to the program, such as 0, the padding id and an ignored label."""
    is_weight: bool = False
    is_whole: bool = False
    may_be_nan: bool = False
    classes: tuple[int, ...] = ()
    """The axes along which it sums to 1, as probabilities do."""
    only: frozenset[Any] | None = None
    """For ids of which nothing is known: the values that are seen to be valid."""

    def allows(self, tensor: torch.Tensor) -> bool:
        is_changed = tensor != self.example if tensor.shape == self.example.shape else ~tensor.isinf()
        new = tensor[is_changed & ~tensor.isnan()] if self.may_be_nan else tensor[is_changed]
        if self.only is not None:
            return self.only.issuperset(new.unique().tolist())
        if new.numel() and not self.low <= new.min().item() <= new.max().item() <= self.high:
            return False
        if self.is_whole and new.is_floating_point() and not torch.equal(new, new.round()):
            return False
        return all(bool(((tensor.double().sum(axis) - 1).abs() < 1e-2).all()) for axis in self.classes)


def variables_of(suspect: Suspect, tensors: Mapping[str, torch.Tensor]) -> list[Variable]:
    """The variables that a finding depends on. `tensors` has the inputs and trained weights, by name."""
    reaches_far = suspect.sign in (Sign.WRAPS, Sign.ROUNDS)
    analysis = suspect.analysis
    # The way to an op can depend on other inputs than its arguments do.
    deciding = [analysis.by_node[each.node.args[0]] for each in analysis.recording.branches]  # type: ignore[index]
    return _variables(analysis, [*suspect.sources, *sources_of(deciding)], tensors, reaches_far)


def all_inputs(analysis: Analysis, tensors: Mapping[str, torch.Tensor]) -> list[Variable]:
    return [each for each in _variables(analysis, analysis.values, tensors, False) if not each.is_weight]


def _variables(
    analysis: Analysis, values: list[Value], tensors: Mapping[str, torch.Tensor], reaches_far: bool
) -> list[Variable]:
    found: dict[str, Variable] = {}
    for value in values:
        source = value.info.source
        if source is None or source.kind not in ("input", "parameter") or source.name in found:
            continue
        example = tensors.get(source.name)
        if (
            example is not None
            and example.layout is torch.strided
            and example.numel()
            and not (example.is_complex() or value.dtype.is_float8)
        ):
            found[source.name] = _variable(value, analysis, example.detach(), reaches_far)
    return list(found.values())


def _variable(value: Value, analysis: Analysis, example: torch.Tensor, reaches_far: bool) -> Variable:
    source, fact = value.info.source, analysis.on_entry[value.node]
    assert source is not None
    plain = float if example.is_floating_point() else int
    low, high = plain(fact.likely.min), plain(fact.likely.max)
    if source.kind == "parameter":
        scale = analysis.options.scale
        # A learned layer is bounded by its output, which the search checks, and not by its weights.
        is_in_layer = any(_is_layer(user, 2) for user in value.users)
        return Variable(
            source.name, example, *((-scale, scale) if is_in_layer else (low, high)), is_weight=True
        )
    if value.is_positive_by_contract:
        low = float(example.min() / _BELOW_THE_EXAMPLE) if plain is float else 1
    landmarks = [
        plain(each)
        for each in _landmarks(value, fact, analysis)
        if low <= each <= high and plain(each) == each
    ]
    only = None
    if fact.is_unconstrained and not reaches_far and not example.is_floating_point():
        only = frozenset((*example.unique().tolist(), *landmarks))
        low, high = min(only), max(only)
    return Variable(
        source.name,
        example,
        low,
        high,
        tuple(dict.fromkeys(landmarks))[:_MAX_LANDMARKS],
        is_whole=bool(fact.likely.whole),
        may_be_nan=anywhere(fact.likely.nan)
        and value.alarm is not None
        and value.alarm.hazard is Hazard.NAN_INPUT,
        classes=tuple(axes_that_sum_to_one(example)) if example.is_floating_point() else (),
        only=only,
    )


def _is_layer(value: Value, depth: int) -> bool:
    if value.info.phase != "forward" or value.model is None:
        return False
    if value.is_movement or value.is_cast:
        return value.name == "embedding" or (
            depth > 0 and any(_is_layer(user, depth - 1) for user in value.users)
        )
    return bool(value.model.factors) and not value.is_pointwise


def _landmarks(value: Value, fact: Fact, analysis: Analysis) -> list[Any]:
    compared = [
        number
        for each in analysis.values
        if each.has(Trait.COMPARISON) and each.first and unmoved(each.first) is value
        if (number := number_in(each.args[1])) is not None
    ]
    return [*(special.value for special in fact.specials), *compared]
