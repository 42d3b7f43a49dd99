"""Following gradients toward the point at which an op goes wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxlint.analysis.ir import Value
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.torch_compat.dispatch import Op, running_autograd_node
from fxlint.witness.observer import PlaceFinder
from fxlint.witness.space import Variable
from fxlint.witness.suspects import Place, Suspect, place_of, upstream
from fxlint.witness.trial import Runner, Tensors

_STEPS = 25
_STRIDES = (1 / 8, 1.0, 4.0)
_MAX_GOALS = 4
_EDGES = {"acos": (1, -1), "asin": (1, -1), "atanh": (1, -1), "acosh": (1,), "log1p": (-1,), "logit": (1, 0)}


@dataclass(frozen=True)
class Goal:
    place: Place
    operand: int | None
    """The position of the argument to move, or None for the result."""
    point: float
    """Where some element is to go. An infinity stands for as far that way as it will."""

    def distance(self, tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.double().flatten()
        values = values[values.isfinite()]
        if math.isinf(self.point):
            return -(values if self.point > 0 else -values).max().asinh()
        # On a log scale, since a float gets to an exact point by underflow or by rounding.
        return ((values - self.point).abs().min() + 1e-300).log()


def goals_of(suspect: Suspect) -> list[Goal]:
    alarm = suspect.alarm
    if alarm is None:
        return [Goal(place, None, math.inf) for place in suspect.places[:2]]
    value = alarm.slope_of or alarm.value
    position, place = 0 if alarm.slope_of else alarm.flag.operand, place_of(value)
    operand = value.argument(position)
    if alarm.hazard is Hazard.OVERFLOW and not alarm.slope_of:
        is_downward = alarm.flag.reach is not None and alarm.flag.reach < 0
        goals = [
            Goal(place, 0 if value.has(Trait.EXPONENTIAL) else None, -math.inf if is_downward else math.inf)
        ]
    elif not (isinstance(operand, Value) and operand.dtype.is_float):
        floats = (
            each
            for each in upstream([alarm.operand or value])
            if each.dtype.is_float and not each.info.source
        )
        goals = [
            Goal(place_of(each), None, end) for each in list(floats)[:1] for end in (math.inf, -math.inf)
        ]
    elif alarm.by_range and alarm.hazard.is_a_limit and alarm.flag.reach is not None:
        goals = [Goal(place, position, math.copysign(math.inf, alarm.flag.reach - (alarm.flag.limit or 0)))]
    else:
        goals = [Goal(place, position, point) for point in _EDGES.get(value.name, (0,))]
    causes = [
        cause for each in alarm.cause_sets for cause in sorted(each.causes, key=lambda cause: cause.origin)
    ]
    for origin in dict.fromkeys(suspect.analysis.values[cause.origin] for cause in causes):
        if origin.first and origin.first.dtype.is_float:  # It saturates, or is a test, at one of its ends.
            goals += [Goal(place_of(origin), 0, end) for end in (-math.inf, math.inf)]
    return list(dict.fromkeys(goals))[:_MAX_GOALS]


class _Probe(PlaceFinder):
    """Keeps the tensors that a goal is about, with their autograd history."""

    def __init__(self, goal: Goal) -> None:
        super().__init__()
        self._goal = goal
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if running_autograd_node() is None and self._goal.place.holds(self.place_of(func)):
            position = self._goal.operand
            kept = result if position is None else args[position] if position < len(args) else None
            if isinstance(kept, torch.Tensor) and kept.is_floating_point():
                self.tensors.append(kept)
        return result


def descend(goal: Goal, runner: Runner, start: Tensors, variables: Sequence[Variable]) -> Iterator[Tensors]:
    """Points that come ever nearer to the goal, each within the variables' ranges."""
    point: Tensors = {**{each.name: each.example for each in variables}, **start}
    distance, slopes = _measured(goal, runner, point, variables)
    stride, direction = 0.25, None
    for _ in range(_STEPS):
        # Where the slope has underflowed, the way that led there leads on.
        direction = _normalised(slopes, variables) or direction
        if direction is None:
            return
        tried = []
        for factor in _STRIDES:
            moved = _moved(point, direction, stride * factor, variables)
            tried.append((*_measured(goal, runner, moved, variables), factor, moved))
            yield moved
        best = min(reversed(tried), key=lambda each: each[0])
        if best[0] > distance:
            stride /= 64
        else:
            distance, slopes, factor, point = best
            stride = min(stride * factor, 1e4)
        if stride < 1e-9:
            return


def _measured(
    goal: Goal, runner: Runner, point: Tensors, variables: Sequence[Variable]
) -> tuple[float, Tensors]:
    names, probe = [each.name for each in variables], _Probe(goal)
    with runner.holding(point):
        leaves = runner.run(point, probe, by=names).leaves
        distances = [
            goal.distance(each)
            for each in probe.tensors
            if each.requires_grad and each.double().isfinite().any()
        ]
        if not distances:
            return math.inf, {}
        nearest = torch.stack(distances).min()
        try:
            slopes = torch.autograd.grad(nearest, [leaves[name] for name in names], allow_unused=True)
        except RuntimeError:  # The program has since overwritten a tensor that this derivative needs.
            return nearest.item(), {}
    return nearest.item(), {name: each for name, each in zip(names, slopes, strict=True) if each is not None}


def _normalised(slopes: Tensors, variables: Sequence[Variable]) -> Tensors | None:
    """A step that moves the most telling element by about the size of its tensor's example."""
    steps = {}
    for variable in variables:
        if (slope := slopes.get(variable.name)) is not None and slope.layout is torch.strided:
            size = variable.example.nan_to_num(0, 0, 0).abs().max().item() or 1.0
            steps[variable.name] = -slope.double().nan_to_num(0, 0, 0) * size, size
    largest = max((step.abs().max().item() for step, _ in steps.values()), default=0.0)
    return {name: step / largest * size for name, (step, size) in steps.items()} if largest else None


def _moved(point: Tensors, direction: Tensors, stride: float, variables: Sequence[Variable]) -> Tensors:
    moved = dict(point)
    for variable in variables:
        if variable.name in direction:
            old = point[variable.name]
            new = (old + stride * direction[variable.name]).clamp(variable.low, variable.high)
            moved[variable.name] = torch.where(old.isfinite(), new.to(old.dtype), old)
    return moved
