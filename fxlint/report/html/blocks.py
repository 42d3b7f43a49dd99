"""Folding the repeated blocks of a model, so that 32 of them take the room of one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fxlint.finding import Bounds, LayerRange

Parts = tuple[str, ...]

# Numbered layers without parts are a Sequential's, and unlike each other. Only a long run of them is folded.
_MAX_PLAIN_LAYERS = 64


@dataclass
class Row:
    """One layer, or the same layer of every block in a run."""

    block: str
    """The run of blocks that it is in, such as `layers.0–31`, or ""."""
    name: str
    """Its path from the block."""
    layers: list[LayerRange] = field(default_factory=list)


def folded(layers: Sequence[LayerRange]) -> list[Row]:
    """The rows in the order of their first layers, with those of one run of blocks together."""
    labels = _labels({tuple(layer.module.split(".")) for layer in layers})
    rows: dict[object, Row] = {}
    for layer in layers:
        parts = tuple(layer.module.split("."))
        depths = [depth for depth in range(1, len(parts) + 1) if parts[:depth] in labels]
        shown = tuple(labels.get(parts[:depth], part) for depth, part in enumerate(parts, 1))
        cut = depths[0] if depths else 0
        row = Row(".".join(shown[:cut]), ".".join(shown[cut:]))
        rows.setdefault((shown, layer.dtype, layer.inner and (layer.location,)), row).layers.append(layer)
    together: dict[object, list[Row]] = defaultdict(list)
    for key, row in rows.items():
        together[row.block or key].append(row)
    return [row for group in together.values() for row in group]


def hull(bounds: Sequence[Bounds]) -> Bounds:
    lows, highs = [each.min for each in bounds], [each.max for each in bounds]
    return Bounds(
        None if None in lows else min(low for low in lows if low is not None),
        None if None in highs else max(high for high in highs if high is not None),
        any(each.nan for each in bounds),
        any(each.inf for each in bounds),
    )


def _labels(paths: Iterable[Parts]) -> dict[Parts, str]:
    """For each numbered module that has siblings with the same parts, the numbers of them all."""
    contents: dict[Parts, set[Parts]] = defaultdict(set)
    for path in paths:
        for depth, part in enumerate(path, 1):
            if part.isdecimal():
                contents[path[:depth]] |= {path[depth:]} - {()}
    alike: dict[tuple[Parts, frozenset[Parts]], list[Parts]] = defaultdict(list)
    for path, inside in contents.items():
        alike[path[:-1], frozenset(inside)].append(path)
    labels: dict[Parts, str] = {}
    for (_, shape), siblings in alike.items():
        if len(siblings) > (1 if shape else _MAX_PLAIN_LAYERS):
            labels |= dict.fromkeys(siblings, _numbers(sorted(int(path[-1]) for path in siblings)))
    return labels


def _numbers(numbers: list[int]) -> str:
    """Such as `0–31`, `{0,2}` or `{0,2,…,30}`."""
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}–{numbers[-1]}"
    shown = numbers if len(numbers) <= 4 else [*numbers[:2], "…", numbers[-1]]
    return "{" + ",".join(map(str, shown)) + "}"
