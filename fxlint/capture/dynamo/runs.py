"""Finding where each run of a compiled function starts and ends, and choosing the runs to analyse."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.capture.dynamo.journal import GraphCall, Journal
from fxlint.capture.dynamo.watcher import Watcher
from fxlint.torch_compat.dynamo import is_tracing, passed_over, untraced
from fxlint.torch_compat.patches import PerThread

Function = Callable[..., Any]
OnRun = Callable[[Journal, BaseException | None], None]
"""Called with the journal of a run that has ended, and with what it raised."""

_TRIES_TO_WATCH_A_GRAPH = 2


_current: PerThread[Journal | Watcher | None] = PerThread(None)


def journalled(compiled: Function, original: Function, on_run: OnRun) -> Function:
    """A compiled function that hands its first run to `on_run`, and each run that needed a new graph."""
    runs = _Runs(original, on_run)
    start, finish = untraced(runs.start), untraced(runs.finish)

    def run(*args: Any, **kwargs: Any) -> Any:
        if _current.value is not None:  # It is part of another compiled function's run.
            return compiled(*args, **kwargs)
        journal = start(args, kwargs, sys._getframe())
        try:
            journal.result = compiled(*args, **kwargs)
        except BaseException as error:
            finish(journal, error)
            raise
        finish(journal, None)
        return journal.result

    return passed_over(run)


def entry_point(graph: CompiledGraph, compiled: Function, on_run: OnRun) -> Function:
    """What dynamo is to call for a graph. `on_run` gets it only if no `journalled` function is running."""

    def call(*args: Any) -> Any:
        run = _current.value
        # A warm run is noted only for the analysis of the graphs that may follow.
        if (graph.is_whole_run and type(run) is Journal) or (run is None and graph.has_run) or is_tracing():
            return compiled(*args)
        if run is None:
            journal = _alone(graph, args)
            journal.note_call(graph, args)
            on_run(journal, None)
            return compiled(*args)
        return run.call(graph, compiled, args)

    return call


def note_uncompiled(graph: CompiledGraph, args: Sequence[Any]) -> None:
    """Add a graph that the compiler has failed on to the run, so that it is still analysed."""
    if (run := _current.value) is not None:
        run.note_call(graph, args).is_compiled = False


def run_up_to(graph: CompiledGraph, args: Sequence[Any]) -> Journal:
    """The current run as it will be once it has called a graph that is being compiled."""
    run = _current.value or _alone(graph, args)
    return run.followed_by(graph, args)


def _alone(graph: CompiledGraph, args: Sequence[Any]) -> Journal:
    """What a graph after a break is given was computed somewhere else, so it has no inputs."""
    inputs = {} if graph.is_resumed else {graph.names[position]: args[position] for position in graph.passing}
    return Journal(None, (), inputs)


class _Runs:
    def __init__(self, function: Function, on_run: OnRun) -> None:
        self._function, self._on_run = function, on_run
        self._to_watch = 1
        self._outlines: set[Hashable] = set()

    def start(self, args: Sequence[Any], kwargs: Mapping[str, Any], frame: Any) -> Journal:
        journal = Journal(self._function, args, kwargs)
        if self._to_watch > 0:
            self._to_watch -= 1
            watcher = Watcher(journal, frame)
            watcher.start()
            _current.value = watcher
        else:
            _current.value = journal
        return journal

    def finish(self, journal: Journal, error: BaseException | None) -> None:
        run, _current.value = _current.value, None
        if isinstance(run, Watcher):
            run.stop()
            if len(journal.steps) == 1 and isinstance(only := journal.steps[0], GraphCall):
                only.graph.is_whole_run = only.graph.has_run and not only.graph.ends_at_a_break
        elif journal.has_new_graph:
            # The ops between the graphs went by unseen. The next runs may come the same way.
            self._to_watch = _TRIES_TO_WATCH_A_GRAPH
        else:
            return
        # Unless the compiler's failure has ended the run, dynamo found another way to run that code.
        last = journal.steps[-1] if journal.steps and error is not None else None
        journal.steps = [
            step
            for step in journal.steps
            if step is last or not isinstance(step, GraphCall) or step.is_compiled
        ]
        if (outline := journal.outline()) not in self._outlines:
            self._outlines.add(outline)
            self._on_run(journal, error)
