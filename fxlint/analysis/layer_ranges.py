"""The range of each submodule's result, for the chart of the HTML report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import nlargest

from fxlint.analysis.ir import Value
from fxlint.analysis.result import Analysis
from fxlint.analysis.summary import bounds_of
from fxlint.capture.core.graph import info_of
from fxlint.domain.arrays import anywhere
from fxlint.domain.dtypes import BOOL, OPAQUE, PYTHON_INT
from fxlint.domain.ranges import Range, union
from fxlint.finding import LayerRange

_NOTABLY_WIDER = 4
_MAX_LINES = 24


def layer_ranges(analysis: Analysis) -> tuple[LayerRange, ...]:
    """The values that leave each submodule over all its calls, in the order in which the submodules end.

    The whole model has the name "". A container that computes nothing itself is left out. A step on the
    way is added where it is much wider than the result; without submodules, each line's widest step is.
    """
    computed: dict[str, list[Value]] = defaultdict(list)
    leaving: dict[str, list[Value]] = {}
    outputs = set(analysis.recording.outputs)
    for node, value in analysis.by_node.items():
        info = info_of(node)
        if info.phase != "forward" or info.source or info.abandoned or not _is_charted(value):
            continue
        module = info.site.module or ""
        computed[module].append(value)
        users = [info_of(user) for user in node.users if user in analysis.by_node]
        readers = {user.site.module or "" for user in users if user.phase == "forward"}
        for owner in _owners(module):
            if node in outputs or not all(_is_inside(reader, owner) for reader in readers):
                leaving[owner] = leaving.pop(owner, [])  # Moves it to the end.
                leaving[owner].append(value)
    return tuple(
        row
        for module, results in leaving.items()
        if module in computed or not module
        for row in _rows(module, results, computed.get(module, []), by_line=len(leaving) == 1)
    )


def _is_charted(value: Value) -> bool:
    return value.results[value.position] is not None and value.dtype not in (BOOL, PYTHON_INT, OPAQUE)


def _owners(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
    yield ""


def _is_inside(module: str, owner: str) -> bool:
    return not owner or module == owner or module.startswith(f"{owner}.")


def _rows(
    module: str, results: Sequence[Value], computed: Sequence[Value], *, by_line: bool
) -> Iterator[LayerRange]:
    # Positions and masks that come out beside the activations say nothing of headroom.
    results = [each for each in results if each.dtype.is_float] or results
    steps = [each for each in computed if _is_step(each)]
    if by_line:
        steps = _widest_by_line([each for each in steps if each not in results])
    else:
        notable = _NOTABLY_WIDER * max(map(_fullness, results))
        steps = nlargest(
            1, (each for each in steps if each.dtype.is_float and not _is_mask(each)), key=_fullness
        )
        steps = [each for each in steps if _fullness(each) > notable]
    yield from (_row(module, [each], inner=True) for each in steps)
    for dtype in dict.fromkeys(each.dtype for each in results):
        yield _row(module, [each for each in results if each.dtype is dtype])


def _is_step(value: Value) -> bool:
    """Whether a value is computed, and no by-product such as the statistics that a norm keeps."""
    return not (value.position or value.is_movement or value.is_weight or value.fact.is_constant)


def _is_mask(value: Value) -> bool:
    """Whether it holds the dtype's lowest value on purpose, as an additive attention mask does."""
    likely = value.fact.likely
    return bool(likely.min == value.dtype.min and likely.max < value.dtype.max and not anywhere(likely.inf))


def _widest_by_line(steps: Sequence[Value]) -> list[Value]:
    lines: dict[tuple[str, int], Value] = {}
    for step in steps:
        if (location := step.location) is not None:
            line = (location.file, location.line)
            lines[line] = max(step, lines.get(line, step), key=_fullness)
    kept = nlargest(_MAX_LINES, lines.values(), key=_fullness)
    return [step for step in lines.values() if step in kept]


def _fullness(value: Value) -> float:
    """The share of its dtype's range that a value is likely to use."""
    likely = value.fact.likely
    if not anywhere(likely.has_finite):
        return 0.0
    return float(max(-likely.min, likely.max) / value.dtype.max)


def _row(module: str, values: Sequence[Value], *, inner: bool = False) -> LayerRange:
    proven = _union([each.fact.proven for each in values])
    likely = _union([each.fact.likely for each in values])
    last = values[-1]
    return LayerRange(module, last.location, last.dtype.name, bounds_of(proven), bounds_of(likely), inner)


def _union(ranges: Sequence[Range]) -> Range:
    return union(*(each.merged() for each in ranges))
