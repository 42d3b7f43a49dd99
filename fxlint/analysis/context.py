"""What the interpreter knows at one point of a path, besides the facts on its values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import sympy
from torch import fx

from fxlint.analysis.ir import CauseSet, Value, substituted
from fxlint.analysis.memo import Evaluation, Memo, key_of_bound
from fxlint.analysis.relations.registry import Bound, Learned
from fxlint.config import Options
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Span
from fxlint.domain.specials import Cause
from fxlint.ops.call import Call, Flag
from fxlint.ops.evaluation import evaluate
from fxlint.source.sites import Spot


@dataclass(slots=True)
class Run:
    """One evaluation of an op model."""

    call: Call
    results: list[Range | None]
    given: dict[Value, Range]

    def axis_map_of(self, operand: Value) -> tuple[tuple[int, ...] | None, ...] | None:
        return self.call.axis_maps.get(id(self.given[operand])) if operand in self.given else None

    def operand_with(self, range_: Range) -> Value | None:
        return next((operand for operand, given in self.given.items() if given is range_), None)


@dataclass
class Context:
    options: Options
    thresholds: Mapping[fx.Node, list[float]]
    """The numbers that the program compares each node with, at any point of the path."""
    peaks: Mapping[Spot, float] = field(default_factory=dict, kw_only=True)
    """For a frozen model, the sizes on the example."""
    after_layers: set[Value] = field(default_factory=set, kw_only=True)
    """The values to which those apply."""
    memo: Memo = field(default_factory=Memo, kw_only=True)
    _signatures: dict[Value, int | None] = field(default_factory=dict, init=False)
    symbols: dict[sympy.Symbol, Value] = field(default_factory=dict)
    learned: Learned = field(default_factory=Learned)
    _ruled_out: dict[Cause, set[CauseSet]] = field(default_factory=dict)
    """What cannot have happened, given the branches taken, each under the last of its causes."""

    def rule_out(self, causes: frozenset[Cause], extent: int) -> None:
        last = max(causes, key=lambda each: each.origin)
        self._ruled_out.setdefault(last, set()).add(CauseSet(causes, extent))

    def is_ruled_out(self, causes: frozenset[Cause], extent: int) -> bool:
        # "The mask is not empty" rules out an empty mask, but not an empty row of it.
        bans = (ban for cause in causes for ban in self._ruled_out.get(cause, ()))
        return any(ban.causes <= causes and ban.extent <= extent for ban in bans)

    def sizes_in(self, value: Value) -> list[Value]:
        """The values of the symbols in the shapes of an op's arguments."""
        if not self.symbols:
            return []
        sizes = (size for operand in value.inputs for size in operand.shape if not isinstance(size, int))
        symbols = {symbol for size in sizes for symbol in size.free_symbols}
        return sorted((self.symbols[symbol] for symbol in symbols), key=lambda each: each.index)

    def run(
        self,
        value: Value,
        range_of: Callable[[Value], Range],
        *,
        proving: bool = False,
        may_overflow: bool = True,
        bound: Bound | None = None,
    ) -> Run:
        if value.model is None or value not in self._signatures:  # It loses a model that has failed.
            self._signatures[value] = self.memo.signature(value)
        operands, number = value.operands, self._signatures[value]
        ranges = [range_of(each) for each in operands]
        key = number, proving, may_overflow, key_of_bound(bound), *[each.key for each in ranges]
        if number is not None and (earlier := self.memo.get(key)):
            return Run(earlier.call, list(earlier.results), dict(zip(operands, earlier.given, strict=True)))

        def span_of_symbol(symbol: sympy.Symbol) -> Span:
            nonlocal number
            number = None  # The result depends on more than the key holds.
            known = range_of(self.symbols[symbol])
            return known.min, known.max

        # A copy for each operand, since the model tells them apart by identity.
        given = {each: r.but(shape=each.shape) for each, r in zip(operands, ranges, strict=True)}
        call = Call(
            value.name,
            value.results,
            span_of_symbol,
            proving,
            may_overflow,
            bound,
            value.info.matmul_precision,
        )
        kwargs = {name: substituted(argument, given.__getitem__) for name, argument in value.kwargs.items()}
        results = evaluate(value.model, call, substituted(value.args, given.__getitem__), kwargs)
        if value.is_total and value.model and value.info.phase == "forward" and (total := results[0]):
            _flag_infinite_terms(call, value, given, total)
        if number is not None:
            self.memo.put(key, Evaluation(call, tuple(results), tuple(given.values()), bound))
        return Run(call, results, given)


def _flag_infinite_terms(call: Call, value: Value, given: dict[Value, Range], total: Range) -> None:
    for position, terms in enumerate(value.args):
        if isinstance(terms, Value) and anywhere(given[terms].inf) and anywhere(total.inf):
            call.flags.append(Flag(Hazard.INFINITE_TERM, total.inf & ~total.has_finite, position))
