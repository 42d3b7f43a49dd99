"""Revisions of a guess's sizes, from a length that the model got and the one that it wanted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import sympy

from fxlint.targets.inference.guess import B, Guess, S, T, V
from fxlint.targets.specs import TensorSpec

Move = tuple[float, Guess]
"""A revised guess, with a cost that is low if the revision is likely to be right."""

_USUAL_SIDES = (28, 32, 64, 84, 96, 128, 224, 256, 299, 384, 512)


def set_axes(
    guess: Guess, spec: TensorSpec, positions: Sequence[int], length: int, *, settle: bool = False
) -> Iterator[Move]:
    """Give some axes of an input this length: along with the inputs that share them, and alone."""
    axis = spec.shape[positions[0]]
    if length < 1 or length == guess.length(axis):
        return
    if isinstance(axis, sympy.Symbol):
        is_shared = _users(guess, axis) > 1
        yield 0.6 * (is_shared and axis.name in guess.settled), guess.resized(axis, length, settle=settle)
        if not is_shared and spec.shape.count(axis) == len(positions):
            return
    yield 0.3, guess.resized_alone(spec, positions, length, settle=settle)


def toward(
    guess: Guess, specs: Sequence[TensorSpec], got: int, wanted: int, *, settle: bool = False
) -> Iterator[Move]:
    """Revisions that may turn a length which depends on these inputs from `got` into `wanted`."""
    if got == wanted or min(got, wanted) < 1:
        return
    for order, spec in enumerate(specs):
        for axis in dict.fromkeys(reversed(spec.shape)):
            positions = [position for position, each in enumerate(spec.shape) if each == axis]
            is_side = len(positions) > 1
            # What the model has asked for, or a number that it stated, is seldom the culprit.
            is_firm = not isinstance(axis, sympy.Symbol) or (axis.name in guess.settled and not is_side)
            base = 0.2 * order + 0.7 * is_firm + (positions == [0] and len(spec.shape) > 1)
            for cost, length in _lengths(guess.length(axis), len(positions), got, wanted):
                for extra, revised in set_axes(guess, spec, positions, length, settle=settle):
                    yield base + cost + extra, revised
            if is_side:
                for extra, revised in set_axes(
                    guess, spec, positions[-1:], guess.length(axis) * wanted // got
                ):
                    yield base + 2.5 + extra, revised


def rescaled(guess: Guess, specs: Sequence[TensorSpec], *, grow: bool) -> Iterator[Move]:
    """Blind revisions of each size. `grow` says that something was too small."""
    for spec in specs:
        if grow and spec.shape[2:] == (V, V, V):  # A video is wider than it is long.
            yield 0.5, guess.reshaped(spec, (*spec.shape[:2], T, S, S)).resized(S, 224)
    for axis in dict.fromkeys(axis for spec in specs for axis in reversed(spec.shape)):
        if not isinstance(axis, sympy.Symbol):
            continue
        length, is_side = guess.length(axis), any(spec.shape.count(axis) > 1 for spec in specs)
        base = 2 * (axis.name in guess.settled and not is_side) + 0.5 * (axis == B)
        yield base + (1 if grow else 4), guess.resized(axis, length * (2 if is_side else 4))
        for other in (224, 32, 256, 28) if is_side else (1, 2, 3, 4):
            yield base + (3.5 if is_side else 5), guess.resized(axis, other)


def _lengths(length: int, power: int, got: int, wanted: int) -> Iterator[tuple[float, int]]:
    """New values for a size that `power` axes have, as `got` may depend on it in several ways."""
    if length == got:
        yield 0, wanted
        return
    estimate = max(length, 1) * (wanted / got) ** (1 / power)
    if power == 1:
        is_exact = length * wanted % got == 0
        yield 0.4 if is_exact else 1.5, round(estimate)
        for copies in (1, 2):  # It was joined to something else.
            if (wanted - got) % copies == 0 and got > length:
                yield 0.2 + 0.6 * copies, length + (wanted - got) // copies
        return
    # Strides round down and kernels trim, so this only comes closer. Of the sides that fit, take a usual one.
    beyond = [side for side in _USUAL_SIDES if (side > length) == (wanted > got) and side != length]
    usual = sorted(beyond, key=lambda side: abs(math.log(side / estimate)))
    for rank, side in enumerate(usual[:2]):
        yield 0.3 + 0.4 * rank + abs(math.log(side / estimate)), side
    yield 0.9, round(estimate)
    yield 2, length + (1 if wanted > got else -1)


def _users(guess: Guess, axis: sympy.Symbol) -> int:
    return sum(axis in spec.shape for spec in guess.tensors())
