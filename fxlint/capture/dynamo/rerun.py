"""From the journal of a run to one recording, forward and backward, across all its graph breaks."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from fxlint.capture.core.assumption import assume
from fxlint.capture.core.budget import OutOfBudget
from fxlint.capture.core.conditions import UNKNOWN, Conditions
from fxlint.capture.core.graph import Escape, Recording, Source
from fxlint.capture.core.program import Program
from fxlint.capture.core.python_calls import PythonCalls
from fxlint.capture.core.recorder import HasModel, Recorder
from fxlint.capture.core.whole_ops import keeping_ops_whole
from fxlint.capture.dynamo.journal import (
    Assumption,
    Backward,
    Export,
    GraphCall,
    Journal,
    JournalEntry,
    OpCall,
    Seen,
)
from fxlint.capture.dynamo.replay import Number, Replay, ReplayedSites
from fxlint.capture.dynamo.sites import as_written, at_call_of
from fxlint.capture.dynamo.stand_ins import StandIns
from fxlint.domain.dtypes import BOOL
from fxlint.finding import Location
from fxlint.sandbox.isolation import sandboxed
from fxlint.sandbox.lock import on_fresh_thread
from fxlint.sandbox.structure import tensors_in
from fxlint.source.sites import Site
from fxlint.source.syntax import function_around
from fxlint.torch_compat.dispatch import describe, leaves_with_paths, map_leaves, without_modes
from fxlint.torch_compat.fakes import Fakes

_aten = torch.ops.aten
_CALLEES = {"index": "getitem", "_unique2": "unique"}


def record_run(
    journal: Journal, has_model: HasModel, program: Program | None = None, assumed: Collection[int] = ()
) -> Recording:
    """Replay a run on fake tensors. `program` adds what the user has declared about its arguments."""
    program = program or Program(journal.function or _no_function, tuple(journal.args), journal.kwargs)

    def record() -> Recording:
        with sandboxed(seed=False), keeping_ops_whole(), ExitStack() as cleanup:
            return _Rerun(journal, program, assumed, has_model, cleanup).record()

    return on_fresh_thread(record)


def _no_function() -> None:
    """Stands for the function around a graph that was called on its own."""


class _Rerun:
    def __init__(
        self,
        journal: Journal,
        program: Program,
        assumed: Collection[int],
        has_model: HasModel,
        cleanup: ExitStack,
    ) -> None:
        self._journal, self._fakes = journal, Fakes()
        self._recorder = Recorder(has_model, ReplayedSites(), lambda _: Source("unknown", UNKNOWN), cleanup)
        self._recording = self._recorder.recording
        self._stand_ins = StandIns(journal, program, assumed, self._recorder, self._fakes)
        self._conditions = Conditions(self._recorder)
        self._replay = Replay(self._recorder, self._stand_ins, self._conditions)
        self._roots: list[torch.Tensor] = []
        self._is_past_backward = False
        self._test: Location | None = None
        """The `if` at which the last graph has ended, until its test has come."""

    def record(self) -> Recording:
        recording = self._recording
        try:
            with self._fakes.running(), self._recorder.running():
                for step in self._journal.steps:
                    self._take(step)
                self._finish()
        except OutOfBudget as stop:
            recording.unchecked.append(stop.gap)
        gradients = [node for node in recording.gradients.values() if node]
        recording.graph.output((recording.outputs, gradients, list(recording.updates.values())))
        return recording

    def _take(self, step: JournalEntry) -> None:
        if isinstance(step, Backward):
            self._differentiate([self._stand_ins.of(step.root)])
            self._is_past_backward = True
        elif isinstance(step, Export):
            node = self._recorder.node_of(self._stand_ins.of(step.tensor))
            detail = f"the tensor passed to {step.how} is fixed to the example's"
            self._recording.escapes.append(Escape(node, detail, as_written(step.site)))
        elif isinstance(step, Assumption):
            args = (self._stand_ins.of(step.tensor), step.low, step.high)
            self._replay.call(assume, args, {}, as_written(step.site), None)
        elif (
            self._is_past_backward and not (step.graph if isinstance(step, GraphCall) else step).grad_enabled
        ):
            self._replay.unchecked(
                "what runs without gradient after `backward`, such as an optimizer", Site()
            )
            for _, result in leaves_with_paths(step.results if isinstance(step, GraphCall) else step.result):
                if isinstance(result, Seen) and self._stand_ins.known(result) is None:
                    self._stand_ins.bind(result, self._stand_ins.unknown(result))
        elif isinstance(step, GraphCall):
            self._graph(step)
        else:
            self._op(step)

    def _graph(self, step: GraphCall) -> None:
        graph, stand_ins = step.graph, self._stand_ins
        args = [self._argument(step, position) for position in range(len(step.args))]
        caller = as_written(step.caller or Site())
        self._note_custom_function(caller)
        if caller.location and caller.location.function == graph.function:
            caller = replace(caller, frames=caller.frames[1:])
        with _settings(graph.grad_enabled, graph.autocast), PythonCalls(self._recorder):
            results = self._replay.graph(graph.graph, args, caller)
        for position, version in zip(graph.passing, step.versions_after, strict=False):
            stand_ins.expect_version(step.args[position], version)
        if not step.results:  # It raised, or was never compiled.
            self._roots += [tensor for _, tensor in tensors_in(results)]
        for sighting, result in zip(step.results, results, strict=False):
            if isinstance(sighting, Seen):
                stand_ins.bind(sighting, result)
                stand_ins.expect_version(sighting, sighting.version)
        if self._journal.is_complete:
            self._test = graph.test and graph.test[1]
            return
        if graph.test is not None and step.condition is not None:
            position, location = graph.test
            with without_modes():
                outcome = bool(step.condition)
            self._conditions.branch(self._recorder.node_of(results[position]), outcome, Site((location,)))
        elif graph.ends_by_reading_a_number:
            stand_ins.forget()  # Python may have tested the number, and so anything that it was made from.

    def _argument(self, step: GraphCall, position: int) -> Any:
        value, graph = step.args[position], step.graph
        if position in graph.numbers:
            with without_modes():
                return Number(value.item())
        value = Seen(value) if isinstance(value, torch.Tensor) else value
        if isinstance(value, Seen):
            return self._stand_ins.of(value, graph.names[position], is_state=position in graph.state)
        return value

    def _op(self, step: OpCall) -> None:
        site, stand_ins = as_written(step.site), self._stand_ins
        if step.op is _aten.lift_fresh.default:
            return self._literal(step, site)
        args, kwargs = map_leaves(
            lambda each: stand_ins.of(each) if isinstance(each, Seen) else each, (step.args, step.kwargs)
        )
        if step.op in (_aten._local_scalar_dense.default, _aten.equal.default, _aten.allclose.default):
            return None if step.result is None else self._read(step, args, site)
        self._note_custom_function(site)
        sightings = [leaf for _, leaf in leaves_with_paths(step.result)]
        self._fakes.real_shapes = [each.shape for each in sightings if isinstance(each, Seen)] or None
        with _settings(step.grad_enabled, {}):
            result = self._replay.call(step.op, args, kwargs, site, step.result)
        self._fakes.real_shapes = None
        if step.result is None:
            self._roots += [tensor for _, tensor in tensors_in(result)]
        for sighting, (_, stand_in) in zip(sightings, leaves_with_paths(result), strict=False):
            if isinstance(sighting, Seen) and isinstance(stand_in, torch.Tensor):
                stand_ins.bind(sighting, stand_in)
                if torch.Tag.dynamic_output_shape in getattr(step.op, "tags", ()):
                    name = describe(step.op).name
                    self._conditions.sizes_made(stand_in, at_call_of(_CALLEES.get(name, name), site))
        return None

    def _note_custom_function(self, site: Site) -> None:
        if site.in_custom_function and self._stand_ins.leaves and site.location:
            start = replace(
                site.location, line=getattr(function_around(site.location), "lineno", site.location.line)
            )
            detail = "the backward pass of this `autograd.Function`, which dynamo left outside any graph"
            self._replay.unchecked(detail, Site((start,)))

    def _literal(self, step: OpCall, site: Site) -> None:
        """A tensor made from Python data. Only a lone number, as in `x[mask] = 0`, is taken at its word."""
        example = self._journal.examples.get(step.args[0].key)
        with without_modes():
            number = example.item() if example is not None and not example.dim() else None
        if number is None or self._conditions.was_read(number, site):
            self._replay.unchecked("a tensor made from Python data outside any graph", site)
            self._stand_ins.bind(step.result, self._stand_ins.unknown(step.result))
        else:
            self._stand_ins.bind(step.result, self._replay.call(step.op, [example], {}, site, step.result))

    def _read(self, step: OpCall, args: Any, site: Site) -> None:
        node, *others = [self._recorder.node_of(arg) for arg in args if isinstance(arg, torch.Tensor)]
        if others:
            self._recorder.builder.context = {"site": site}
            node = self._recorder.builder.call("fxlint::unknown", (node, *others), (BOOL, ()))
        if step.is_truth_test:
            # On Python 3.15, the jump that dynamo makes for an `if` has the line of the `def`.
            if (test := self._test) and site.location and site.location.line < test.line:
                site = replace(
                    site, frames=(replace(test, function=site.location.function), *site.frames[1:])
                )
            self._test = None
            self._conditions.branch(node, bool(step.result), site)
        else:
            self._conditions.number_read(node, step.result, at_call_of("item", site))

    def _finish(self) -> None:
        recording, stand_ins = self._recording, self._stand_ins
        returned = [Seen(tensor) for _, tensor in tensors_in(self._journal.result)]
        outputs = [
            stand_ins.of(each)
            for each in returned
            if self._journal.is_complete or stand_ins.known(each) is not None
        ]
        if not returned or len(outputs) < len(returned):
            # What the run is for is not in sight, so it may be any tensor that is left.
            outputs += stand_ins.alive()
        outputs += self._roots
        recording.updates = stand_ins.updates()
        if self._is_past_backward:
            recording.outputs += map(self._recorder.node_of, outputs)
        else:
            self._differentiate(outputs)

    def _differentiate(self, outputs: list[torch.Tensor]) -> None:
        recorder, recording, leaves = self._recorder, self._recording, self._stand_ins.leaves
        differentiable = [tensor for tensor in outputs if tensor.requires_grad]
        recording.outputs += map(recorder.node_of, outputs)
        recording.differentiable_outputs += map(recorder.node_of, differentiable)
        recording.gradients = dict.fromkeys(leaves) | recording.gradients
        if not (differentiable and leaves):
            return
        try:
            with recorder.decisions.inside_torch():
                seeds = [recorder.add_seed(torch.ones_like(output)) for output in differentiable]
                gradients = torch.autograd.grad(
                    differentiable, list(leaves.values()), seeds, retain_graph=True, allow_unused=True
                )
        except Exception as error:
            recording.gradients = {}
            reason = str(error).partition("\n")[0]
            self._replay.unchecked(
                f"the backward pass, which raised {type(error).__name__}: {reason}", Site()
            )
            return
        for node, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                recording.gradients[node] = recorder.node_of(gradient)


@contextmanager
def _settings(grad_enabled: bool, autocast: dict[str, torch.dtype]) -> Iterator[None]:
    """A graph can end inside a `no_grad` or `autocast` block of its own; this also undoes that."""
    with ExitStack() as settings:
        settings.enter_context(torch.set_grad_enabled(grad_enabled))
        settings.enter_context(torch.autocast("cpu", autocast.get("cpu"), enabled="cpu" in autocast))
        settings.enter_context(torch.autocast("cuda", autocast.get("cuda"), enabled="cuda" in autocast))
        yield
