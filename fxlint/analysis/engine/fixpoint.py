"""The fixpoint over steps: facts on a program's state that hold on every call, not only the first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import fx

from fxlint.analysis import match
from fxlint.analysis.engine.interpreter import Interpreter
from fxlint.analysis.ir import Fact, Imprecision, Value
from fxlint.analysis.memo import Memo
from fxlint.analysis.result import Analysis
from fxlint.analysis.specials.causes import special
from fxlint.analysis.specials.scenarios import all_within
from fxlint.capture.core.graph import Recording, info_of, type_of
from fxlint.config import Options
from fxlint.domain.arrays import highest
from fxlint.domain.dtypes import DType
from fxlint.domain.ranges import Range, intersection_or_nearest, is_within, union
from fxlint.domain.specials import Special
from fxlint.ops.traits import Trait

Key = tuple[str, DType]
"""The path and the dtype of a piece of state."""

_ROUNDS_BEFORE_GIVING_UP = 4
_NARROWING_STEPS = 3
_LIKELY_STEPS = 1 << 20


def analyse(
    recording: Recording,
    options: Options,
    carried: Mapping[Key, Fact] | None = None,
    memo: Memo | None = None,
) -> Analysis:
    """Interpret a path, widening the facts on its state until another step cannot leave them.

    `carried` has the facts on buffers, by name, with what other paths and steps leave in them.
    """
    given = {node: carried[key] for node, key in _buffers(recording).items() if carried and key in carried}
    memo = memo or Memo()
    first = Interpreter(recording, options, given, memo).run()
    changing = [node for node in recording.updates if _is_read_again(node, first)]
    start = {node: first.on_entry[node] for node in changing}
    state, analysis, rounds = dict(start), first, 0
    while escaped := [
        n for n in changing if not is_within(_after(analysis, n).proven.merged(), state[n].proven)
    ]:
        rounds += 1
        for node in escaped:
            state[node] = _widened(first.by_node[node], state[node], _after(analysis, node), rounds, options)
            if _can_grow_geometrically(analysis.by_node[node], analysis.by_node[recording.updates[node]]):
                state[node] = replace(state[node], proven=_or_infinite(state[node].proven))
        analysis = Interpreter(recording, options, given | state, memo).run()
    if not rounds:
        return analysis
    # Widening overshoots, as for a pointer that goes round a ring. One more step takes that back.
    # A buffer that is filled from another needs a step of its own.
    for step in range(min(len(changing), _NARROWING_STEPS)):
        narrowed = {
            node: _narrowed(first.by_node[node], start[node], state[node], _after(analysis, node))
            for node in changing
        }
        if step and all(is_within(state[node].proven, narrowed[node].proven) for node in changing):
            break
        state, analysis = narrowed, Interpreter(recording, options, given | narrowed, memo).run()
    return analysis


def carried_between(paths: Sequence[Analysis], carried: Mapping[Key, Fact], rounds: int) -> dict[Key, Fact]:
    """Wider facts on the buffers in which one path can leave a value that another does not expect."""
    left: dict[Key, list[Fact]] = {}
    for path in paths:
        for name, node in path.recording.written.items():
            if (value := path.by_node.get(node)) is not None:
                left.setdefault((name, value.dtype), []).append(value.fact)
    wider: dict[Key, Fact] = {}
    for path in paths:
        for node, key in _buffers(path.recording).items():
            if node not in path.on_entry or (
                node in path.recording.updates and not _is_read_again(node, path)
            ):
                continue
            value, expected = path.by_node[node], path.on_entry[node]
            for after in left.get(key, ()):
                if not is_within(after.proven.merged(), expected.proven):
                    current = wider.get(key) or carried.get(key, expected)
                    # On each step the buffer starts from another example, and all of them must be held.
                    wider[key] = _joined(value, _joined(value, current, expected, 0), after, rounds)
    return wider


def _buffers(recording: Recording) -> dict[fx.Node, Key]:
    sources = {node: info_of(node).source for node in recording.graph.find_nodes(op="placeholder")}
    return {
        node: (source.name, type_of(node)[0])
        for node, source in sources.items()
        if source and source.kind in ("buffer", "frozen")
    }


def _after(analysis: Analysis, node: fx.Node) -> Fact:
    fact, dtype = analysis.by_node[analysis.recording.updates[node]].fact, analysis.by_node[node].dtype
    if fact.proven.dtype is dtype:
        return fact
    return Fact(Range.anything(dtype), Range.finite(dtype), imprecision=Imprecision.ALL)


def _joined(value: Value, current: Fact, after: Fact, rounds: int) -> Fact:
    dtype, old, new = value.dtype, current.proven.merged(), after.proven.merged()
    proven = _stretched(old, new, dtype.max) if rounds else union(old, new)
    proven = Range.anything(dtype) if rounds >= _ROUNDS_BEFORE_GIVING_UP else proven
    likely = union(current.likely.merged(), _finite_part(after.likely))
    proven, likely = (each.but(shape=value.shape, symbolic=None) for each in (proven, likely))
    # The order in which the paths follow each other is not known, so the ends of this are no evidence.
    imprecision = after.imprecision | Imprecision.SIGN | Imprecision.ENDS
    specials = all_within(_zeros_left(value, after) or current.specials, likely)
    return Fact(proven, likely, specials, imprecision=imprecision, is_unconstrained=after.is_unconstrained)


def _zeros_left(value: Value, after: Fact) -> list[Special]:
    """The special value 0 for a piece of state, if the step before has a reason to store it."""
    zeros = [each for each in after.specials if each.range.value == 0 and after.likely.shape == value.shape]
    if not zeros or value.info.source is None:
        return []
    text = f"`{value.info.source.name}` can hold 0 from the step before"
    return [special(value, 0, text, min(zeros, key=lambda each: len(each.unfillable)).unfillable)]


def _is_read_again(node: fx.Node, analysis: Analysis) -> bool:
    """False for a parameter, which may hold anything already, and for batch norm's bookkeeping."""
    source = info_of(node).source
    update = analysis.by_node[analysis.recording.updates[node]]
    value = analysis.by_node[node]
    if source is None or source.kind == "parameter":
        return False
    if node in analysis.recording.outputs or analysis.recording.updates[node] in analysis.recording.outputs:
        return True
    if update.name == "fxlint::running_statistic":
        return any("batch_norm" not in user.name and user.name != update.name for user in value.users)
    is_counter = update.name == "add" and update.dtype.name == "int64" and len(update.inputs) == 1
    return not (is_counter and value.users == [update] and not update.users)


def _widened(value: Value, current: Fact, after: Fact, rounds: int, options: Options) -> Fact:
    dtype = value.dtype
    proven = _stretched(current.proven.merged(), after.proven.merged(), dtype.max)
    if rounds > _ROUNDS_BEFORE_GIVING_UP:
        proven = Range.anything(dtype)
    likely, imprecision = current.likely, current.imprecision
    if current.is_constant:
        step = _finite_part(after.likely)
        reach = _LIKELY_STEPS if step.whole else options.scale
        likely, imprecision = _stretched(likely.merged(), step, min(reach, dtype.max)), after.imprecision
    return replace(
        current,
        proven=proven.but(shape=value.shape),
        likely=likely.but(shape=value.shape),
        imprecision=imprecision,
    )


def _can_grow_geometrically(old: Value, new: Value) -> bool:
    """Whether a step can multiply its state by more than 1, which overflows in a few hundred steps."""
    gains = {old: 1.0}
    steps = (
        match.producers([new], lambda each: each.index > old.index, math.inf) if old.dtype.is_float else []
    )
    for value in sorted(steps, key=lambda each: each.index):
        if any(each in gains for each in value.inputs) and (gain := _gain(value, gains)):
            gains[value] = gain
    return abs(gains.get(new, 0.0)) > 1 + 4 * new.dtype.eps


def _gain(value: Value, gains: Mapping[Value, float]) -> float:
    """By how much at most a step multiplies a large state, given that for its operands."""
    if step := match.linear_step(value):
        return sum(gains.get(part, 0.0) * weight for part, weight in step)
    if (factors := match.factors_of(value)) and value.is_pointwise:
        sizes = [float(highest(each.fact.proven.magnitude)) for each in factors]
        return sum(
            abs(gains[each]) * size for each, size in zip(factors, sizes[::-1], strict=True) if each in gains
        )
    if highest(value.fact.proven.magnitude) < value.dtype.max**0.5 and not value.is_copy:
        return 0.0  # It levels off, as `tanh` does.
    if (
        any(each in gains for each in factors)
        or (match.exponent_of(value) or 0) > 1
        or value.has(Trait.EXPONENTIAL)
    ):
        return math.inf
    keeps_size = value.is_copy or value.has(Trait.CLAMP, Trait.SELECTION, Trait.JOIN, Trait.SCATTER)
    return max(abs(gains.get(each, 0.0)) for each in value.inputs) if keeps_size else 0.0


def _or_infinite(r: Range) -> Range:
    return r.but(pinf=r.pinf | (r.max == r.dtype.max), ninf=r.ninf | (r.min == r.dtype.min))


def _narrowed(value: Value, start: Fact, wide: Fact, after: Fact) -> Fact:
    if wide is start:
        return start
    first = start.proven.merged()
    proven = union(first, after.proven.merged()).but(shape=value.shape, symbolic=None)
    likely = intersection_or_nearest(wide.likely, union(first, _finite_part(after.likely))).but(symbolic=None)
    name = value.info.source.name if value.info.source else ""
    specials = (
        []
        if first.value is None
        else [special(value, first.value, f"`{name}` is {{value}} on the first step")]
    )
    specials += _zeros_left(value, after) if first.value != 0 else []
    if first.min > 0 and len(specials) == (first.value is not None):
        specials.append(
            special(value, 0, f"`{name}` can decay to 0 over many steps", range(len(value.shape)))
        )
    return replace(wide, proven=proven, likely=likely, specials=all_within(specials, likely))


def _finite_part(r: Range) -> Range:
    return r.merged().but(nan=False, pinf=False, ninf=False)


def _stretched(old: Range, new: Range, reach: float) -> Range:
    """Move each end that was passed to the next landmark: 0, or as far as `reach`."""
    both = union(old, new)
    lo, hi = both.min, both.max
    if lo < old.min:
        lo = 0 if lo >= 0 else min(lo, max(-reach, old.dtype.min))
    if hi > old.max:
        hi = 0 if hi <= 0 else max(hi, reach)
    return both.but(lo=lo, hi=hi, nonzero=False, symbolic=None)
