"""Compiling one of dynamo's graphs with its checks, and running it as a part of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.runtime import notices
from fxlint.runtime.guarded_call import CheckFlags, GraphRun, GuardedCall
from fxlint.runtime.knowledge import Knowledge
from fxlint.runtime.monitor import running
from fxlint.runtime.readings import Reading
from fxlint.runtime.rewrite import Rewrite
from fxlint.torch_compat import dynamo
from fxlint.torch_compat.dispatch import next_sequence_number, without_modes
from fxlint.torch_compat.training import compiled_node

Function = Callable[..., Any]


def compiled_with_checks(
    module: fx.GraphModule,
    graph: CompiledGraph,
    args: Sequence[Any],
    knowledge: Knowledge,
    compiler: Function,
) -> Function:
    """If the checks cannot be made, the graph goes without. Its outputs and gradients are still checked."""
    try:
        rewrite = _rewritten(module, graph, args, knowledge)
    except Exception as error:
        notices.warn_of_failure(error, "put checks into")
        return _PartOfStep(compiler(module, args), graph, args).run
    if not (rewrite.forward or rewrite.probe_size):
        return _PartOfStep(compiler(module, args), graph, args).run
    probes = []
    if rewrite.probe_size:
        with without_modes(), torch.inference_mode(False):
            probes = [torch.zeros(rewrite.probe_size, device=rewrite.device, requires_grad=True)]
    try:
        with rewrite.applied():
            compiled = compiler(module, [*args, *map(dynamo.as_example_input, probes)])
    except Exception as error:
        if dynamo.is_control_flow(error):
            raise
        compiled = compiler(module, args)  # This raises too, unless the checks were at fault.
        notices.warn_of_failure(error, "put checks into")
        return _PartOfStep(compiled, graph, args).run
    return _PartOfStep(compiled, graph, args, rewrite, *probes).run


def _rewritten(
    module: fx.GraphModule, graph: CompiledGraph, args: Sequence[Any], knowledge: Knowledge
) -> Rewrite:
    analysed, leaves = graph, _worth_tapping(graph, args)
    if (whole := dynamo.graph_before_splitting()) is not None:
        analysed, args = CompiledGraph(*whole), whole[1]
    args = [dynamo.example_size(arg) for arg in args]
    with without_modes():
        return Rewrite(module, graph.graph, knowledge.plan(analysed, args, dynamo.compilation_id()), leaves)


def _differentiable(args: Sequence[Any]) -> list[int]:
    return [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.requires_grad]


def _worth_tapping(graph: CompiledGraph, args: Sequence[Any]) -> list[int]:
    """The inputs and leaves. On a GPU the parameters share one kernel afterwards, in place of one each."""
    given = now.step.given if (now := running()) else {}
    return [
        i
        for i in (_differentiable(args) if graph.grad_enabled else ())
        if (args[i].is_cpu if i in graph.state else args[i].is_leaf or id(args[i]) in given)
    ]


class _PartOfStep:
    """A compiled graph that hands its flags to the guarded call that it runs in."""

    def __init__(
        self,
        compiled: Function,
        graph: CompiledGraph,
        examples: Sequence[Any],
        rewrite: Rewrite | None = None,
        *probes: torch.Tensor,
    ) -> None:
        self._compiled, self._graph, self._probes = compiled, graph, probes
        self._forward, self._backward = (rewrite.forward, rewrite.backward) if rewrite else ([], [])
        self._losses, self._tapped = (rewrite.losses, rewrite.tapped) if rewrite else ([], [])
        self._places = {check.place for check in (*self._forward, *self._backward)}
        untapped = set(_differentiable(examples)).difference(self._tapped)
        self._has_untapped = bool(untapped)
        self._module: str | None = None
        self._untapped_passing = sorted(untapped.intersection(graph.passing))

    def run(self, *args: Any) -> Any:
        now = None if dynamo.is_tracing() else running()
        if now is not None:
            now.monitor.note_graph(now.step, self._places)
            if self._untapped_passing:
                _follow_inputs(now.step, [args[i] for i in self._untapped_passing])
        first_number = next_sequence_number()
        results = self._compiled(*args, *self._probes)
        results, flags = (results[:-1], results[-1]) if self._forward else (results, None)
        if now is None:
            return results
        step = now.step
        if self._places and not self._graph.is_whole_run:
            self._module = now.sites.module()
        module = self._module
        if flags is not None:
            step.note_flags(
                CheckFlags(self._forward, Reading(flags), module), [results[i] for i in self._losses]
            )
        if self._graph.ends_by_reading_a_number:
            step.read_out = [*step.read_out, *(each for each in results if isinstance(each, torch.Tensor))]
        node = compiled_node(results, first_number)
        if node is None:  # It may have written its results to its arguments.
            node = compiled_node([args[i] for i in self._graph.passing], first_number)
        if node is not None:
            step.follow_graph(node, GraphRun(self._backward, module, *self._leaves(step, node, args)))
        return results

    def _leaves(
        self, step: GuardedCall, node: Any, args: Sequence[Any]
    ) -> tuple[list[object] | None, dict[int, int]]:
        """`tapped` and `untapped` for a `GraphRun`. What an earlier graph has made may yet be masked."""
        tapped: list[object] = [
            id(args[i]) if args[i].is_leaf or id(args[i]) in step.given else None for i in self._tapped
        ]
        untapped = {}
        if self._has_untapped:
            checked = {*map(id, self._probes), *tapped}
            leaves = enumerate(getattr(earlier, "variable", None) for earlier, _ in node.next_functions)
            untapped = {i: id(leaf) for i, leaf in leaves if leaf is not None and id(leaf) not in checked}
        return tapped if self._probes else None, untapped


def _follow_inputs(step: GuardedCall, tensors: Sequence[torch.Tensor]) -> None:
    step.follow_gradients({step.given[id(each)][0]: each for each in tensors if id(each) in step.given})
