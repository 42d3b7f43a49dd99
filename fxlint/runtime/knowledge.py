"""The guard's record of its analyses, for placing checks and for explaining faults."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fxlint.analysis import match
from fxlint.analysis.engine.fixpoint import analyse
from fxlint.analysis.ir import Value
from fxlint.analysis.result import Analysis
from fxlint.capture.core.graph import source_name
from fxlint.capture.core.program import Program
from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.capture.dynamo.journal import Journal
from fxlint.capture.dynamo.rerun import record_run
from fxlint.capture.dynamo.runs import run_up_to
from fxlint.config import Options
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.finding import Finding, Unchecked
from fxlint.ops.table import has_model
from fxlint.ops.traits import Trait
from fxlint.runtime.declared import DeclaredInputs
from fxlint.runtime.plan import Place, Watch, watches_in
from fxlint.runtime.rewrite import Check
from fxlint.sandbox.structure import tensors_in
from fxlint.source.sites import Site

_FEW_OPS = 8
"""As many as a wrapper such as FSDP may run on the arguments."""
_MAX_NODES_AHEAD = 100_000
"""Each new graph is analysed with all that ran before it. Past this much work, it is analysed alone."""


class Knowledge:
    def __init__(self, options: Options, watches_unproven: bool, declared: DeclaredInputs) -> None:
        self._options, self._watches_unproven, self._declared = options, watches_unproven, declared
        self._watches: dict[Place, Watch] = {}
        self._analysed: set[Hashable] = set()
        self._nodes_ahead = 0
        self._latest: tuple[Any, dict[Place, Watch]] = None, {}
        self.placed: set[Place] = set()
        """The checks in the graphs that have run."""
        self.unguarded: dict[object, Finding] = {}
        self.meant: dict[str, set[str]] = {}
        """By output or buffer: which of `nan`, `inf` and `-inf` the program puts there on purpose."""
        self.totals: dict[str, Site | None] = {}
        """The outputs that are sums, and so no masks. With the place, if a mask's infinity is a term."""
        self.handled: set[str] = set()
        """The inputs whose NaN the program masks."""
        self.names: dict[object, str] = {}
        """By id, for the parameters that a module holds only while it runs, as under FSDP2."""
        self.first_use: dict[str, Site] = {}
        self.outside_graphs: set[str] = set()
        """The parameters and inputs that code between the graphs uses."""
        self.inside_graphs: set[str] = set()
        """The inputs that only graphs use."""

    def plan(self, graph: CompiledGraph, args: Sequence[Any], whole: object) -> dict[Place, Watch]:
        """What to watch in a graph that is about to be compiled. The pieces of one `whole` share a plan."""
        if self._latest[0] != whole:
            self._latest = whole, self._planned(run_up_to(graph, args))
        return self._latest[1]

    def _planned(self, journal: Journal) -> dict[Place, Watch]:
        if self._nodes_ahead > _MAX_NODES_AHEAD:
            journal = replace(journal, steps=journal.steps[-1:], is_complete=False)
        recording = record_run(journal, has_model, self.program(journal))
        self._nodes_ahead += len(recording.graph.nodes)
        options = (
            replace(self._options, assume_no_overflow=False) if self._watches_unproven else self._options
        )
        analysis = analyse(recording, options)
        # A value from code that went by unseen is evidence for nothing, so there, doubt is reason to watch.
        is_blind = not journal.is_complete and any(
            each.info.source and each.info.source.kind == "unknown" for each in analysis.values
        )
        widened = _origins(analysis) - self._analysed if is_blind else set()
        return self._found(analysis, widened) | self._watches

    def program(self, journal: Journal) -> Program | None:
        return self._declared.program(journal.args, journal.kwargs)

    def _found(self, analysis: Analysis, widened: set[Hashable]) -> dict[Place, Watch]:
        found: dict[Place, Watch] = {}
        widened = _origins(analysis) if self._watches_unproven else widened
        for place, watch in watches_in(analysis, self._options, widened):
            best = found.setdefault(place, watch)
            if watch.in_backward and not best.in_backward:
                found[place] = replace(best, in_backward=True)
        return found

    def learn(self, analysis: Analysis, journal: Journal) -> Iterator[Unchecked]:
        """Take in the analysis of a whole run, and give its findings that no check covers."""
        self._watches |= self._found(analysis, set())
        if journal.is_complete:
            self._analysed |= _origins(analysis)
        for (path, _), node in zip(tensors_in(journal.result), analysis.recording.outputs, strict=False):
            self._learn_of_output(path, analysis.by_node[node])
        for buffer, node in analysis.recording.updates.items():
            if meant := _meant_in(analysis.by_node[node]):
                self.meant.setdefault(str(source_name(buffer)), set()).update(meant)
        for value in analysis.values:
            if (source := value.info.source) is not None:
                self._learn_of_source(value, source.name, source.kind, journal.is_complete)
        watches = list(watches_in(analysis, self._options, ()))
        covered = {watch.finding for place, watch in watches if place in self.placed}
        for (origin, _), watch in watches:
            if watch.is_explained and watch.finding not in covered:
                why = "runs outside any graph" if origin is None else "has no check in the compiled graph"
                self.unguarded[watch.finding.rule, watch.finding.location] = watch.finding
                yield Unchecked.at(watch.finding.location, "op", f"`{watch.finding.rule}`, which {why}")
        yield from _skipped_functions(analysis)

    def _learn_of_output(self, path: str, output: Value) -> None:
        self.meant.setdefault(path, set()).update(_meant_in(output))
        if total := next(filter(_adds_up, _carriers([output])), None):
            has_mask = any(map(_is_infinite_on_purpose, match.producers([total], _is_infinite, math.inf)))
            self.totals[path] = total.info.site if has_mask else None
        elif not output.shape and any(map(_adds_up, match.producers([output], _keeps_elements_apart))):
            self.totals.setdefault(path, None)

    def _learn_of_source(self, value: Value, name: str, kind: str, sees_all_uses: bool) -> None:
        # Capture copies an input that carries gradient, at no line.
        readers = match.consumers([value], lambda each: each.is_movement and not each.info.site.frames)
        users = [each.info.site for each in readers[1:] if each.info.site.frames or not each.is_movement]
        if site := next((each for each in users if each.frames), None):
            self.first_use.setdefault(name, site)
        if kind in ("parameter", "input") and any(site.origin is None for site in users):
            self.outside_graphs.add(name)
            self.inside_graphs.discard(name)
        elif kind == "input" and sees_all_uses and name not in self.outside_graphs:
            self.inside_graphs.add(name)
        if (alarm := value.alarm) and alarm.hazard is Hazard.NAN_INPUT and not alarm.reaches_output:
            self.handled.add(name)

    def about(self, check: Check) -> Watch:
        """A check was placed before the rest of the run was known, which may have cleared its finding."""
        if (watch := self._watches.get(check.place)) is not None:
            return watch
        if check.origin in self._analysed and not check.is_always_a_fault and not self._watches_unproven:
            return replace(check.watch, is_decisive=False, is_discarded=True)
        return check.watch


def _origins(analysis: Analysis) -> set[Hashable]:
    return {value.info.site.origin for value in analysis.values}


def _skipped_functions(analysis: Analysis) -> Iterator[Unchecked]:
    """The functions that compute something, and of which no graph holds any part."""
    sites = [
        each.info.site
        for each in analysis.values
        if each.info.phase == "forward" and each.inputs and not each.is_movement
    ]
    told = {(frame.file, frame.function) for site in sites if site.origin is not None for frame in site.stack}
    if sum(site.origin is None and not site.frames for site in sites) > _FEW_OPS:
        yield Unchecked("op", "parts of torch's own modules, which dynamo did not compile")
    for location in filter(None, (site.location for site in sites)):
        if (location.file, location.function) not in told:
            told.add((location.file, location.function))
            yield Unchecked.at(location, "op", f"`{location.function}`, which dynamo did not compile")


def _meant_in(output: Value) -> set[str]:
    """The NaN and infinities in an output that come from a constant, such as the fill of a mask."""
    likely, meant = output.fact.likely, set()
    selections = match.producers([output], _only_places, math.inf)
    if any(_is_filled_with(each, math.isnan, "nan") for each in selections):
        meant.add("nan")
    if any(map(_is_infinite_on_purpose, _carriers([output]))):
        meant |= {name for name, holds in (("inf", likely.pinf), ("-inf", likely.ninf)) if anywhere(holds)}
    return meant


def _carriers(ends: Iterable[Value]) -> list[Value]:
    """The values whose infinities come to these. A sum is the last: it makes a mask's -inf a wrong result."""
    found = match.producers(ends, lambda each: _is_infinite(each) and not _adds_up(each), math.inf)
    return [each for each in found if _is_infinite(each) or each.has_non_finite_literal]


def _is_infinite(value: Value) -> bool:
    return anywhere(value.fact.likely.inf)


def _adds_up(value: Value) -> bool:
    return value.is_total or value.has(Trait.LOSS)


def _keeps_elements_apart(value: Value) -> bool:
    return value.is_pointwise or value.is_copy


def _is_infinite_on_purpose(value: Value) -> bool:
    return _is_filled_with(value, math.isinf, "inf") or _is_mask(value)


def _only_places(value: Value) -> bool:
    return (
        value.is_copy
        or value.has(Trait.SELECTION, Trait.JOIN)
        or (value.has(Trait.SCATTER) and value.saturates)
    )


def _is_filled_with(value: Value, test: Callable[[float], bool], name: str) -> bool:
    if value.info.source and value.info.source.kind == "literal":
        return anywhere(getattr(value.fact.proven, name))
    return any(type(arg) is float and test(arg) for arg in (*value.args, *value.kwargs.values()))


def _is_mask(value: Value) -> bool:
    source = value.info.source
    return source is not None and source.kind in ("input", "buffer") and anywhere(value.fact.likely.ninf)
