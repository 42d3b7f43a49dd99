"""The range of each submodule's result, for the chart of the HTML report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fxlint.analysis.result import Analysis
from fxlint.analysis.summary import bounds_of
from fxlint.analysis.values import Value
from fxlint.capture.graph import info_of
from fxlint.domain.arrays import anywhere
from fxlint.domain.dtypes import BOOL, OPAQUE, PYTHON_INT
from fxlint.domain.ranges import Range, union
from fxlint.finding import LayerRange

_NOTABLY_WIDER = 4


def layer_ranges(analysis: Analysis) -> tuple[LayerRange, ...]:
    """The values that leave each submodule over all its calls, in the order in which the submodules end.

    The whole model has the name "". A container that computes nothing itself is left out.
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
        for row in _rows(module, results, computed.get(module, []))
    )


def _is_charted(value: Value) -> bool:
    is_tensor = value.results[value.position] is not None and not value.info.has_many_results
    return is_tensor and value.dtype not in (BOOL, PYTHON_INT, OPAQUE)


def _owners(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
    yield ""


def _is_inside(module: str, owner: str) -> bool:
    return not owner or module == owner or module.startswith(f"{owner}.")


def _rows(module: str, results: Sequence[Value], computed: Sequence[Value]) -> Iterator[LayerRange]:
    # Positions and masks that come out beside the activations say nothing of headroom.
    results = [each for each in results if each.dtype.is_float] or results
    steps = [each for each in computed if each.dtype.is_float and not each.is_movement and not each.is_weight]
    widest = max(steps, key=_fullness, default=None)
    if widest and _fullness(widest) > _NOTABLY_WIDER * max(map(_fullness, results)):
        yield _row(module, [widest], inner=True)
    for dtype in dict.fromkeys(each.dtype for each in results):
        yield _row(module, [each for each in results if each.dtype is dtype])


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
