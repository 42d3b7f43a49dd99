"""Buffers that the forward pass writes: facts that hold on every step, not only the first."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from fxlint.analysis.causes import special
from fxlint.analysis.interpreter import Interpreter
from fxlint.analysis.result import Analysis
from fxlint.analysis.scenarios import all_within
from fxlint.analysis.values import Fact, Value
from fxlint.capture.graph import Recording, info_of
from fxlint.config import Options
from fxlint.domain.ranges import Range, is_within, union

_ROUNDS_BEFORE_GIVING_UP = 4
_LIKELY_STEPS = 1 << 24


def analyse(recording: Recording, options: Options) -> Analysis:
    """Interpret a path, widening the facts on its state until another step cannot leave them."""
    analysis = Interpreter(recording, options).run()
    state = {
        node: analysis.by_node[node].fact for node in recording.updates if _is_read_again(node, analysis)
    }
    initial = dict(state)
    rounds = 0
    while state:
        rounds += 1
        widened = {
            node: _next(
                analysis.by_node[node],
                initial[node],
                fact,
                analysis.by_node[recording.updates[node]].fact,
                rounds,
                options,
            )
            for node, fact in state.items()
        }
        if all(widened[node] is fact for node, fact in state.items()):
            break
        state = widened
        analysis = Interpreter(recording, options, state).run()
    return analysis


def _is_read_again(node: fx.Node, analysis: Analysis) -> bool:
    """False for a parameter, which may hold anything already, and for batch norm's bookkeeping."""
    source = info_of(node).source
    update = analysis.by_node[analysis.recording.updates[node]]
    value = analysis.by_node[node]
    if source is None or source.kind == "parameter" or update.dtype is not value.dtype:
        return False
    if node in analysis.recording.outputs or analysis.recording.updates[node] in analysis.recording.outputs:
        return True
    if update.name == "fxlint::running_statistic":
        return any("batch_norm" not in user.name and user.name != update.name for user in value.users)
    is_counter = update.name == "add" and update.dtype.name == "int64" and len(update.inputs) == 1
    return not (is_counter and value.users == [update] and not update.users)


def _next(value: Value, initial: Fact, current: Fact, after: Fact, rounds: int, options: Options) -> Fact:
    start, proven, likely = initial.proven.merged(), current.proven, current.likely
    new_proven, new_likely = (
        after.proven.merged(),
        after.likely.merged().but(nan=False, pinf=False, ninf=False),
    )
    if rounds == 1 and is_within(new_proven, proven):
        return current
    if not is_within(new_proven, proven):
        dtype = proven.dtype
        proven = (
            Range.anything(dtype)
            if rounds > _ROUNDS_BEFORE_GIVING_UP
            else _widened(proven.merged(), new_proven, dtype.max)
        )
    if rounds == 1:
        reach = options.scale if likely.dtype.is_float and not new_likely.whole else _LIKELY_STEPS
        likely = _widened(start, new_likely, min(reach, likely.dtype.max))
    elif rounds == 2 and is_within(new_likely, likely):
        likely = union(start, new_likely)
    elif proven is current.proven:
        return current
    proven, likely = (r.but(shape=value.shape, symbolic=None) for r in (proven, likely))
    name = value.info.source.name if value.info.source else ""
    specials = (
        []
        if start.value is None
        else [special(value, start.value, f"`{name}` is {{value}} on the first step")]
    )
    if rounds > 1 and start.min > 0:
        specials.append(
            special(value, 0, f"`{name}` can decay to 0 over many steps", range(len(value.shape)))
        )
    return replace(
        initial,
        proven=proven,
        likely=likely,
        specials=all_within(specials, likely),
        doubt=after.doubt if rounds > 1 else initial.doubt,
        vague=not likely.dtype.is_float,
    )


def _widened(old: Range, new: Range, reach: float) -> Range:
    """Move each end that was passed to the next landmark: 0, or as far as `reach`."""
    both = union(old, new)
    lo, hi = both.min, both.max
    if lo < old.min:
        lo = 0 if lo >= 0 else min(lo, max(-reach, old.dtype.min))
    if hi > old.max:
        hi = 0 if hi <= 0 else max(hi, reach)
    return both.but(lo=lo, hi=hi, nonzero=False)
