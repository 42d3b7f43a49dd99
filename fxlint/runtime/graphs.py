"""Compiling one of dynamo's graphs with its checks, and running it as a part of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.runtime import notices
from fxlint.runtime.guarded_call import CheckFlags
from fxlint.runtime.knowledge import Knowledge
from fxlint.runtime.monitor import running
from fxlint.runtime.readings import Reading
from fxlint.runtime.rewrite import Check, Rewrite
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
        return _as_part_of_step(compiler(module, args), graph)
    if not (rewrite.forward or rewrite.backward):
        return _as_part_of_step(compiler(module, args), graph)
    probes = []
    if rewrite.backward:
        with without_modes(), torch.inference_mode(False):
            probes = [torch.zeros(2 * len(rewrite.backward), device=rewrite.device, requires_grad=True)]
    try:
        with rewrite.applied():
            compiled = compiler(module, [*args, *map(dynamo.as_example_input, probes)])
    except Exception as error:
        if dynamo.is_control_flow(error):
            raise
        compiled = compiler(module, args)  # This raises too, unless the checks were at fault.
        notices.warn_of_failure(error, "put checks into")
        return _as_part_of_step(compiled, graph)
    return _as_part_of_step(compiled, graph, rewrite.forward, rewrite.backward, *probes)


def _rewritten(
    module: fx.GraphModule, graph: CompiledGraph, args: Sequence[Any], knowledge: Knowledge
) -> Rewrite:
    analysed = graph
    if (whole := dynamo.graph_before_splitting()) is not None:
        analysed, args = CompiledGraph(*whole), whole[1]
    args = [dynamo.example_size(arg) for arg in args]
    with without_modes():
        return Rewrite(module, graph.graph, knowledge.plan(analysed, args, dynamo.compilation_id()))


def _as_part_of_step(
    compiled: Function,
    graph: CompiledGraph,
    forward: Sequence[Check] = (),
    backward: Sequence[Check] = (),
    blank_probe: torch.Tensor | None = None,
) -> Function:
    places = {check.place for check in (*forward, *backward)}

    def run(*args: Any) -> Any:
        # A new leaf for each call, so that no gradient piles up in it.
        probe = None if blank_probe is None else blank_probe.detach().requires_grad_()
        first_number = next_sequence_number()
        results = compiled(*args) if probe is None else compiled(*args, probe)
        results, flags = (results[:-1], results[-1]) if forward else (results, None)
        if (now := running()) is None or dynamo.is_tracing():
            return results
        caller = now.monitor.note_graph(now, places)
        if flags is not None:
            now.step.forward.flags.append(CheckFlags(forward, Reading(flags), caller))
        node = compiled_node([*results, *(args[each] for each in graph.passing)], first_number)
        if node is not None:
            now.step.follow_graph(node, backward, probe, caller)
        return results

    return run
