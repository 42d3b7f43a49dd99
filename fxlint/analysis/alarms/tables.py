"""Evaluating an op row by row, where one index picks all of its operands from constant tables.

In a noise schedule, `sigmas[t]` and `sigmas_next[t]` are related in a way that only their rows show.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from fxlint.analysis import index_maps, match
from fxlint.analysis.index_maps import Element
from fxlint.analysis.ir import Value, number_in, substituted
from fxlint.domain.ranges import Range
from fxlint.ops.call import Call, Flag, Result
from fxlint.ops.evaluation import evaluate
from fxlint.ops.traits import Trait


class _NotTabulated(Exception):
    """An operand is neither a constant nor picked by the one index."""


class Rows:
    """An op's flags for each row that the index can pick."""

    def __init__(self) -> None:
        self.gather: Value | None = None
        self.flags: list[Flag] = []
        self.first = 0
        """The row that the first position of a flag stands for."""
        self._pick: Hashable = None
        self._done: dict[Element, Range] = {}

    @staticmethod
    def of(value: Value) -> Rows | None:
        rows = Rows()
        try:
            rows.flags = rows._run(value, index_maps.identity_map(value), match.DEPTH)[0].flags
        except _NotTabulated:
            return None
        return rows if rows.gather else None

    def _run(self, value: Value, index_map: Any, depth: int) -> tuple[Call, Range]:
        if (
            not (depth and value.is_pointwise and value.model)
            or value.has(Trait.RANDOM)
            or len(value.results) > 1
        ):
            raise _NotTabulated
        given = {each: self._column(each, at, depth - 1) for each, at in index_maps.behind(value, index_map)}
        if given.keys() != set(value.inputs) or value.model.shape_only:
            raise _NotTabulated
        shape = max((each.shape for each in given.values()), default=())
        call = Call(value.name, [Result(value.dtype, shape)], lambda _: (0, 0), proving=False)
        kwargs = {name: substituted(each, given.__getitem__) for name, each in value.kwargs.items()}
        result = evaluate(value.model, call, substituted(value.args, given.__getitem__), kwargs)[0]
        assert result is not None
        return call, result.but(shape=shape)

    def _column(self, value: Value, index_map: Any, depth: int) -> Range:
        while value.is_movement and not value.fact.is_constant and not _picks_from_table(value):
            value, index_map = next(index_maps.behind(value, index_map))
        if (value, index_map) not in self._done:
            if (constant := number_in(value)) is not None:
                column = Range.exactly(value.dtype, constant).but(shape=())
            elif _picks_from_table(value):
                column = self._table_of(value, index_map)
            else:
                column = self._run(value, index_map, depth)[1]
            self._done[value, index_map] = column
        return self._done[value, index_map].but()

    def _table_of(self, gather: Value, index_map: Any) -> Range:
        table, index = gather.args[0].fact.proven, _picks_from_table(gather)
        assert index is not None
        self.first, last = int(index.fact.likely.min), int(index.fact.likely.max)
        self._pick, self.gather = self._pick or (index, index_map), self.gather or gather
        if (
            self._pick != (index, index_map)
            or not 0 <= self.first < last < table.shape[0]
            or not table.is_finite
        ):
            raise _NotTabulated
        entries = np.broadcast_to(table.lo, table.shape)[self.first : last + 1]
        return Range(table.dtype, entries, entries).but(shape=entries.shape)


def _picks_from_table(value: Value) -> Value | None:
    """The index, if a value is `table[index]` for a constant vector."""
    found = match.gather_of(value)
    is_table = found and len(value.args[0].shape) == 1 and value.args[0].fact.is_constant
    return found[1] if found and is_table else None
