"""Evaluations of op models, kept by their arguments: a repeated block, or another path, asks for the same."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from fxlint.analysis.ir import Value
from fxlint.domain import arrays
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import is_static
from fxlint.ops.call import Call

_MAX_POSITIONS = 1 << 23
"""In all the ranges kept."""
_POSITIONS_FOR_AN_ENTRY = 64


class Evaluation(NamedTuple):
    call: Call
    results: Sequence[Range | None]
    given: Sequence[Range]
    """For each distinct operand. The call refers to them by identity."""
    bound: object
    """Kept alive, as a large array is known by its id."""


class Memo:
    """A model is a pure function of its call, so what it has given once holds for an equal call."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._evaluations: dict[Hashable, Evaluation] = {}
        self._positions = 0

    def signature(self, value: Value) -> int | None:
        """A number for all that a model is told of a call but its ranges. None if a size is a symbol."""
        operands, info = value.operands, value.info
        shapes = [each.shape for each in (*operands, *value.results) if each]
        key = (
            value.name, id(value.model), info.phase, info.matmul_precision, bool(value.shape),
            _written((value.args, *value.kwargs.items()), operands), *shapes, *value.results,
        )  # fmt: skip
        if (number := self._numbers.get(key)) is None and all(map(is_static, shapes)):
            number = self._numbers[key] = len(self._numbers)
        return number

    def get(self, key: Hashable) -> Evaluation | None:
        return self._evaluations.get(key)

    def put(self, key: Hashable, evaluation: Evaluation) -> None:
        ranges = (each for each in (*evaluation.results, *evaluation.given) if each and each.layout)
        self._positions += _POSITIONS_FOR_AN_ENTRY + sum(math.prod(each.layout) for each in ranges)
        if self._positions > _MAX_POSITIONS:
            self._evaluations, self._positions = {}, 0
        self._evaluations[key] = evaluation


def key_of_bound(bound: Sequence[Any] | None) -> Hashable:
    return None if bound is None else (arrays.key_of(bound[0]), arrays.key_of(bound[1]))


def _written(argument: Any, operands: Sequence[Value]) -> Hashable:
    """Arguments with a number for each operand. `repr` tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(argument) is Value:
        return Value, operands.index(argument)
    if isinstance(argument, (list, tuple)):
        return tuple([each if type(each) is int else _written(each, operands) for each in argument])
    return repr(argument)
