"""Watching a real run for the ops at which something goes wrong, and mending them to see what they cause."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxlint.capture.core.results import listed
from fxlint.domain.hazards import Hazard
from fxlint.source.frames import module_of, outwards
from fxlint.source.sites import innermost_user_frame
from fxlint.torch_compat.dispatch import (
    DispatchMode,
    Op,
    argument_names,
    describe,
    next_sequence_number,
    running_autograd_node,
    storage_id,
    tensors_among,
)
from fxlint.witness.suspects import Line, Place, Sign, Suspect
from fxlint.witness.trial import count_non_finite, dense

SHIFTS = {"__lshift__", "bitwise_left_shift"}
_UNREAD_FIRST = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "exponential"}


@dataclass(frozen=True)
class Incident:
    """An op at which something went wrong that had not gone wrong before it."""

    place: Place
    """In the backward pass, that of the forward op."""
    sign: Sign
    is_backward: bool = False
    is_from_finite: bool = True
    """False where an inf has turned into NaN."""
    dtype: torch.dtype | None = None


class PlaceFinder(DispatchMode):
    def place_of(self, func: Op) -> Place:
        frame = innermost_user_frame()
        # With no frame of the user's inside fxlint's own, this is a frame of whoever called fxlint.
        is_inside = any(module_of(each).startswith("fxlint.witness") for each in outwards(frame))
        line: Line = (frame.f_code.co_filename, frame.f_lineno) if frame and is_inside else None
        return Place(line, describe(func).name)


class Observer(PlaceFinder):
    """A dispatch mode that notes each op at which a value goes wrong, and can mend its result."""

    def __init__(self, suspect: Suspect, mends: Callable[[Incident], bool] = lambda _: False) -> None:
        super().__init__()
        self._suspect, self._mends = suspect, mends
        self.incidents: list[Incident] = []
        self._forward: dict[int, Place] = {}
        self._number = next_sequence_number()
        self._spoilt: dict[int, torch.Tensor] = {}
        """By storage, the gradients that are not finite."""
        self._faulty: dict[int, torch.Tensor] = {}
        """By storage, the forward values that are infinite for some other reason than a constant."""
        self._own: dict[int, torch.Tensor] = {}
        """By storage, the forward values that are not finite because of the suspect's op."""

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, info, running = kwargs or {}, describe(func), running_autograd_node()
        place = self._place(func, running)
        if info.is_view or info.changes_metadata:
            return func(*args, **kwargs)
        before = [args[0].clone(), *args[1:]] if info.in_place and isinstance(args[0], torch.Tensor) else args
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.incidents.append(Incident(place, Sign.RAISES, running is not None))
            raise
        results = [
            each for each in listed(result) if isinstance(each, torch.Tensor) and each.layout is torch.strided
        ]
        sign = self._suspect.sign
        if "empty" in info.name:
            if sign is Sign.STALE_MEMORY and self._suspect.is_at(place):
                self._fill_stale(result, place)
        elif running is not None:
            self._check_gradients(results, _tensors(before, kwargs), place)
        elif results:
            self._check_floats(
                results, before[info.name in _UNREAD_FIRST :], kwargs, info.is_pointwise, place
            )
            operands = _tensors(args, kwargs)
            for spread in (self._own, self._faulty):
                if any(storage_id(each) in spread for each in operands):
                    spread.update({storage_id(each): each for each in results if count_non_finite(each)})
            if sign in (Sign.WRAPS, Sign.ROUNDS) and self._suspect.is_at(place):
                self._check_against_wider(
                    func, before, kwargs, results[0], Incident(place, sign, dtype=results[0].dtype)
                )
        return result

    def _place(self, func: Op, running: tuple[int, bool] | None) -> Place:
        if running is None:
            place = self.place_of(func)
        elif not running[1] or (place := self.place_of(func)).line is None:
            place = self._forward.get(running[0], Place(None, None))
        # Under `create_graph` a derivative makes autograd nodes too, and they belong to the same op.
        number = next_sequence_number()
        self._forward.update(dict.fromkeys(range(self._number, number), place))
        self._number = number
        return place

    def _found(self, incident: Incident) -> bool:
        self.incidents.append(incident)
        return self._mends(incident)

    def _fill_stale(self, memory: torch.Tensor, place: Place) -> None:
        if memory.is_floating_point():
            memory.fill_(0 if self._found(Incident(place, Sign.STALE_MEMORY)) else math.nan)

    def _check_floats(
        self, results: list[torch.Tensor], args: Sequence[Any], kwargs: Any, is_pointwise: bool, place: Place
    ) -> None:
        for result in filter(count_non_finite, results):
            numbers = [torch.tensor(each) for each in (*args, *kwargs.values()) if type(each) is float]
            operands, values = [*map(dense, _tensors(args, kwargs)), *numbers], dense(result)

            def anywhere(test: Callable[[torch.Tensor], torch.Tensor], operands: Any = operands) -> Any:
                masks = (test(each) if is_pointwise else test(each).any() for each in operands)
                return functools.reduce(operator.or_, masks, torch.tensor(False))

            from_finite = ~values.isfinite() & ~anywhere(lambda each: ~each.isfinite())
            is_new = from_finite | (values.isnan() & ~anywhere(torch.isnan))
            if is_new.any() and self._found(
                Incident(place, Sign.NON_FINITE, False, bool(from_finite.any()), result.dtype)
            ):
                result.copy_(values.masked_fill(is_new, 1))
            elif is_new.any():
                (self._own if self._suspect.is_at(place) else self._faulty)[storage_id(result)] = result

    def _check_gradients(
        self, results: list[torch.Tensor], operands: Collection[torch.Tensor], place: Place
    ) -> None:
        """A derivative that picks up the NaN of a saved tensor has started it, as far as gradients go.

        That does not hold for a NaN which came with the batch, or from an earlier fault.
        """
        for result in filter(count_non_finite, results):
            is_new = not any(storage_id(each) in self._spoilt or self._is_foreign(each) for each in operands)
            if is_new and self._found(Incident(place, Sign.NON_FINITE, is_backward=True)):
                result.copy_(dense(result).nan_to_num(0, 0, 0))
            else:
                self._spoilt[storage_id(result)] = result

    def _is_foreign(self, tensor: torch.Tensor) -> bool:
        alarm = self._suspect.alarm
        if storage_id(tensor) in self._own or (alarm is not None and alarm.hazard is Hazard.NAN_INPUT):
            return False
        # A mask's -inf is an argument like any other.
        return bool(count_non_finite(tensor)) and bool(
            tensor.isnan().any() or storage_id(tensor) in self._faulty
        )

    def _check_against_wider(
        self, func: Op, args: Any, kwargs: Any, result: torch.Tensor, incident: Incident
    ) -> None:
        exact = in_float64(func, args, kwargs)
        if exact is None or exact.shape != result.shape or result.dtype is torch.bool:
            return
        if dense(result).dtype is not result.dtype:
            return  # Float8 has no `nextafter`.
        if incident.sign is Sign.ROUNDS:
            is_wrong = (exact != result) & (exact == exact.round()) & result.isfinite()
            if result.is_floating_point() and is_wrong.any() and self._found(incident):
                # The true value does not fit, so its other neighbour shows whether the rounding matters.
                result.copy_(torch.where(is_wrong, _other_neighbour(result, exact), result))
        elif not result.is_floating_point():
            limits = torch.iinfo(result.dtype)
            is_wrong = ~((exact - result).abs() <= 2.0 ** (limits.bits - 1))
            if is_wrong.any() and self._found(incident):
                result.masked_fill_(is_wrong, 0).masked_fill_(
                    is_wrong & exact.isfinite() & (exact > 0), limits.max
                )


def in_float64(func: Op, args: Sequence[Any], kwargs: Any) -> torch.Tensor | None:
    """An op's result if all but its indices were float64, or None if it takes no floats."""
    info = describe(func)

    def widened(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [widened(name, each) for each in value]
        if isinstance(value, torch.dtype):
            return torch.float64
        return (
            value.double() if isinstance(value, torch.Tensor) and name not in ("index", "indices") else value
        )

    wide = list(map(widened, argument_names(func), args))
    if info.name in SHIFTS:
        return torch.as_tensor(wide[0] * 2.0 ** wide[1])
    try:
        named = {name: widened(name, value) for name, value in kwargs.items() if name not in info.out_names}
        result = info.functional(*wide, **named)
    except RuntimeError:
        return None
    return result if isinstance(result, torch.Tensor) else None


def _other_neighbour(rounded: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return torch.nextafter(rounded, torch.where(exact > rounded, math.inf, -math.inf).to(rounded.dtype))


def _tensors(args: Sequence[Any], kwargs: Any) -> list[torch.Tensor]:
    tensors = tensors_among(*args, *(value for name, value in kwargs.items() if name != "out"))
    return [each for each in tensors if each.layout is torch.strided]


class LayerOutputs(DispatchMode):
    """Finds how large the results get of the ops that take some weights."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._copies: dict[int, torch.Tensor] = {}
        self.largest = 0.0

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, info = func(*args, **(kwargs or {})), describe(func)
        first = next(iter(listed(result)), None)
        held = {*map(storage_id, self._weights), *self._copies}
        if running_autograd_node() or info.is_view or held.isdisjoint(map(storage_id, _tensors(args, {}))):
            return result
        if isinstance(first, torch.Tensor) and first.is_floating_point() and first.numel():
            if info.name in ("_to_copy", "clone"):  # As autocast makes them.
                self._copies[storage_id(first)] = first
            elif not any(map(count_non_finite, _tensors(args, {}))):
                self.largest = max(self.largest, first.abs().nan_to_num(math.inf).max().item())
        return result
