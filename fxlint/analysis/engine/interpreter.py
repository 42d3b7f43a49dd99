"""The abstract interpreter: one pass over a recorded path."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import fx

from fxlint.analysis import match
from fxlint.analysis.alarms.outcomes import Outcomes
from fxlint.analysis.alarms.taint import tainted
from fxlint.analysis.canonical import canonicalize
from fxlint.analysis.context import Context
from fxlint.analysis.engine.transfer import Transfer, transfer
from fxlint.analysis.ir import Alarm, Fact, FactOf, Imprecision, Value
from fxlint.analysis.match import unmoved
from fxlint.analysis.memo import Memo
from fxlint.analysis.priors.hints import find_hints
from fxlint.analysis.priors.sources import carried_into, source_fact
from fxlint.analysis.refine.inverse import between, outcome_of, truth
from fxlint.analysis.refine.refiner import Refiner
from fxlint.analysis.relations.derivatives import singular_op
from fxlint.analysis.result import Analysis
from fxlint.capture.core.graph import NodeInfo, Recording, info_of
from fxlint.config import Options
from fxlint.domain.dtypes import OPAQUE
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range
from fxlint.finding import Unchecked
from fxlint.ops.call import Result
from fxlint.ops.evaluation import model_for_dtypes
from fxlint.ops.table import find_model
from fxlint.ops.traits import Trait
from fxlint.sandbox.isolation import without_collecting
from fxlint.torch_compat.dispatch import plain_torch


class Interpreter:
    def __init__(
        self,
        recording: Recording,
        options: Options,
        given: Mapping[fx.Node, Fact] | None = None,
        memo: Memo | None = None,
    ) -> None:
        """`given` replaces the facts on some sources, such as the buffers that each step updates."""
        self._given = given or {}
        self._hints = find_hints(recording.graph)
        self._hints.written.update(recording.updates)
        for tables in self._hints.tables.values() if recording.has_typical_batch else ():
            tables[:] = [replace(table, ignored=None) for table in tables]
        self._context = Context(options, self._hints.thresholds, peaks=recording.peaks, memo=memo or Memo())
        self._refiner = Refiner(self._reevaluate)
        self._analysis = Analysis(recording, options, self._context)
        self._known: dict[Any, list[Value | None]] = {}
        self._siblings: dict[fx.Node, list[Value | None]] = {}
        self._last_products: dict[Any, Value] = {}
        self._origins = 0
        self._is_unlikely = False
        self._forced = {each.node for each in recording.branches[: recording.forced]}
        self._outcomes = Outcomes(self._analysis, self._context)

    def run(self) -> Analysis:
        with np.errstate(all="ignore"), plain_torch(), without_collecting():
            for node in self._analysis.recording.graph.nodes:
                if node.op != "output" and not info_of(node).abandoned:
                    self._visit(node, info_of(node))
            self._outcomes.finish()
        return self._analysis

    def _visit(self, node: fx.Node, info: NodeInfo) -> None:
        values = self._analysis.by_node
        if info.source is not None:
            value = self._add_source(node, info)
        elif info.name == "getitem":
            parent: Any = node.args[0]
            value = self._siblings[parent][node.args[1]]  # type: ignore[index,assignment]
        elif info.name == "fxlint::branch":
            return self._branch(node, *self._resolved(node.args))
        elif info.name == "fxlint::assume":
            return self._assume(*self._resolved(node.args))
        else:
            results = self._call(node, info)
            if info.has_many_results:
                self._siblings[node] = results
            value = next((each for each in results if each is not None), None)  # type: ignore[assignment]
        if value is None:
            return None
        values[node] = value
        if info.symbol is not None:
            self._context.symbols[info.symbol] = value
            if not value.dtype.is_float:
                exact = (info.symbol, info.symbol)
                proven, likely = (r.but(symbolic=exact) for r in (value.fact.proven, value.fact.likely))
                value.fact = replace(value.fact, proven=proven, likely=likely)
        return None

    def _resolved(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self._analysis.by_node[argument]
        if isinstance(argument, (list, tuple)):
            return [item if type(item) is int else self._resolved(item) for item in argument]
        return argument

    def _new_origin(self) -> int:
        self._origins += 1
        return 1 << self._origins

    def _add_source(self, node: fx.Node, info: NodeInfo) -> Value:
        assert info.source is not None
        results = [type_ and Result(*type_) for type_ in info.types]
        value = Value(len(self._analysis.values), node, info, "source", None, (), {}, results)
        self._analysis.values.append(value)
        value.fact = source_fact(value, self._hints, self._context)
        if not (value.fact.proven.is_finite or value.is_meant_non_finite or _is_unknown(info)):
            self._analysis.spoilt_sources.append(value)
        if node in self._given:
            value.fact = carried_into(value, self._given[node])
        self._analysis.on_entry[node] = value.fact
        value.origins = 0 if value.fact.is_constant else self._new_origin()
        value.is_weight = info.source.kind in ("parameter", "frozen")
        if value.alarm:
            self._analysis.alarms.append(value.alarm)
        return value

    def _call(self, node: fx.Node, info: NodeInfo) -> list[Value | None]:
        name, args = info.name, tuple(self._resolved(node.args))
        kwargs = {key: self._resolved(argument) for key, argument in node.kwargs.items()}
        results = [type_ and Result(*type_) for type_ in info.types]
        model = find_model(name, info.overload)
        if model is None:
            op = name.replace("::", ".") if "::" in name else f"aten.{name}"
            self._note_unchecked(info, info.listed_as or op)
        if not any(results) or (info.raised and not (model and Trait.POINTWISE in model.traits)):
            return []
        position = next(i for i, result in enumerate(results) if result)
        value = Value(len(self._analysis.values), node, info, name, model, args, kwargs, results, position)
        dtypes = {each.dtype for each in (*value.inputs, *results) if each}
        if model and not model_for_dtypes(model, name, dtypes):
            kind = "a number format without a model" if OPAQUE in dtypes else "complex numbers"
            self._note_unchecked(info, f"aten.{name} on {kind}")
        key = canonicalize(value)
        if model and not value.has(Trait.RANDOM, Trait.UNDETERMINED) and key in self._known:
            return self._known[key]
        if (name == "mul" or value.has(Trait.CONTRACTION)) and info.phase == "forward":
            self._count_round(value)
        value.is_weight = any(each.is_weight for each in value.inputs) and all(
            each.is_weight or not each.origins for each in value.inputs
        )
        try:
            outputs = self._evaluate(value)
        except Exception as error:
            if os.environ.get("FXLINT_DEBUG"):
                raise
            self._note_unchecked(info, f"{name}, whose model failed with {type(error).__name__}: {error}")
            value.respell(name, None, args, kwargs)
            outputs = self._evaluate(value)
        self._known[key] = outputs
        return outputs

    def _count_round(self, product: Value) -> None:
        place = product.info.site.frames, product.info.site.module, product.is_pointwise
        last = self._last_products.get(place)
        if last is not None and all(each.index >= last.index for each in product.inputs):
            product.round = last.round + 1
        self._last_products[place] = product

    def _evaluate(self, value: Value) -> list[Value | None]:
        selected = self._refiner.selected(value) if value.model else {}
        if value.info.is_derivative and value.info.forward:
            value.derivative_of = self._analysis.by_node.get(value.info.forward)
        step = transfer(value, lambda each: selected.get(each, each.fact), self._context)
        hidden = frozenset().union(*[each.fact.taint - fact.taint for each, fact in selected.items()])
        if step.restarts or value.model is None or value.has(Trait.RANDOM):
            value.origins = self._new_origin()
        else:
            # What a gather holds comes from its table, unless that is a constant.
            for operand in value.inputs[: 1 if value.is_movement and value.inputs[0].origins else None]:
                value.origins |= operand.origins
        value.flags, value.is_proven_safe = step.flags, not step.flags
        self._outcomes.follow(value, step.verdict.inherited, hidden, step.absorbed)
        if step.is_risky and value.is_proven_safe and not value.info.is_derivative and value.origins:
            self._analysis.safe.append(value)
        if step.verdict.alarm:
            self._raise_alarm(value, step.verdict.alarm)

        outputs: list[Value | None] = []
        for position, fact in enumerate(step.facts):
            if fact is None:
                outputs.append(None)
                continue
            output = value if position == value.position else copy.copy(value)
            output.index, output.users = len(self._analysis.values), []
            output.stand_for(position)
            output.fact = _unknown(fact) if value.model is None else self._with_own_alarm(value, fact, step)
            self._analysis.values.append(output)
            for operand in value.inputs:
                operand.users.append(output)
            if self._context.symbols and value.model:
                output.fact = self._refiner.by_value_numbering(output) or output.fact
            outputs.append(output)
        if not value.info.is_derivative and not value.fact.is_constant:
            value.fact = self._refiner.by_cases(value) or value.fact
        return outputs

    def _reevaluate(self, value: Value, fact_of: FactOf) -> Fact:
        step = transfer(value, fact_of, self._context)
        fact = step.facts[value.position]
        assert fact is not None
        return self._with_own_alarm(value, fact, step)

    @staticmethod
    def _with_own_alarm(value: Value, fact: Fact, step: Transfer) -> Fact:
        found, alarm = step.verdict.alarm, value.alarm
        if found is None or alarm is None or not found.has_evidence or found.flag.raises:
            return fact
        return tainted(fact, alarm) if alarm.has_evidence else fact

    def _raise_alarm(self, value: Value, alarm: Alarm) -> None:
        forward = value.derivative_of
        if forward is not None and alarm.hazard is not Hazard.OVERFLOW:
            if forward.alarm is not None and (forward.alarm.has_evidence or not alarm.has_evidence):
                # The slope fails where the value does: one fault, which now reaches the gradient too.
                value.alarm = forward.alarm if alarm.has_evidence else None
                return
            alarm.slope_of = singular_op(value)
            if alarm.slope_of is None or _is_rectified(alarm.slope_of.args[0]):
                return
        alarm.on_unlikely_path = self._is_unlikely
        alarm.raises_at = value if alarm.flag.raises else None
        value.alarm = alarm
        self._analysis.alarms.append(alarm)

    def _note_unchecked(self, info: NodeInfo, detail: str) -> None:
        location = info.site.location
        self._analysis.unchecked.append(Unchecked.at(location, "op", detail))

    def _branch(self, node: fx.Node, condition: Value, outcome: bool, is_check: bool) -> None:
        proven, likely = (outcome_of(r.merged()) for r in (condition.fact.proven, condition.fact.likely))
        if proven == outcome:
            self._analysis.decided.add(node)
        is_guessed = condition.info.is_made_up and not is_check
        self._is_unlikely |= (node in self._forced or is_guessed) and likely is (not outcome)
        if is_check and node.kwargs.get("by_torch") and not _tests_only_inputs(condition):
            return  # That a distribution rejects a scale of 0 does not keep the model from producing one.
        tested = self._refiner.learn(condition, truth(condition.dtype, outcome), self._context)
        self._outcomes.note_test(condition, tested, is_check=is_check)
        if tested and not is_check:
            self._analysis.excludes_nan.add(node)

    def _assume(self, value: Value, low: Any, high: Any) -> None:
        dtype = value.dtype
        lo = low.fact.proven.min if isinstance(low, Value) else -INF if low is None else low
        hi = high.fact.proven.max if isinstance(high, Value) else INF if high is None else high
        if dtype.is_float:
            lo, hi = max(min(lo, dtype.round(lo)), dtype.min), min(max(hi, dtype.round(hi)), dtype.max)
        declared = between(dtype, lo, hi)
        self._refiner.learn(value, declared, self._context)
        if low is not None and high is not None:
            # A declared range replaces the guess for an input, where it only narrows a computed one.
            likely = value.fact.proven if value.info.source else value.fact.likely
            value.fact = replace(
                value.fact, likely=likely, imprecision=Imprecision.NONE, is_unconstrained=False
            )
        self._analysis.assumed.append(value)


def _is_unknown(info: NodeInfo) -> bool:
    """Whether a source's values were never seen."""
    source = info.source
    return (
        source is None
        or source.example is None
        or source.kind == "unknown"
        or bool(info.is_made_up or source.allocated_at)
    )


def _tests_only_inputs(condition: Value) -> bool:
    """Whether a test is on inputs as they came, so that it states what the caller must pass."""
    condition = unmoved(condition)
    if condition.dtype.kind == "bool" and condition.inputs:
        return all(map(_tests_only_inputs, condition.inputs))
    source = condition.info.source
    return condition.fact.is_constant or (source is not None and source.kind in ("input", "size"))


def _unknown(fact: Fact) -> Fact:
    """The fact on the result of an op without a model, which is evidence for nothing."""
    likely = Range.finite(fact.likely.dtype).but(shape=fact.likely.shape)
    return replace(
        fact, likely=fact.likely if fact.taint else likely, imprecision=Imprecision.ALL, is_unconstrained=True
    )


def _is_rectified(operand: Any) -> bool:
    """Whether every 0 in a value comes from a relu, whose derivative drops the gradient there."""

    def is_copy(each: Value) -> bool:
        return each.is_copy or each.has(Trait.JOIN)

    found = match.producers([operand], is_copy) if isinstance(operand, Value) else []
    sources = [each for each in found if each.dtype.is_float and not is_copy(each)]
    return bool(sources) and all(each.name == "relu" for each in sources)
