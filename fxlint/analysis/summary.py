"""What the analysis proved and assumed, in the terms of a report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fxlint.analysis.engine.paths import Exploration
from fxlint.analysis.ir import Value
from fxlint.analysis.result import Analysis
from fxlint.config import Options
from fxlint.domain.arrays import anywhere
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.ranges import Range, union
from fxlint.domain.sizes import size_symbol
from fxlint.finding import Bounds, Phase, TensorRange
from fxlint.sandbox.gpu import usage
from fxlint.source.syntax import assigned_name, expression_at, short_text
from fxlint.spelling import number


def bounds_of(r: Range) -> Bounds:
    def end(value: Any, limit: Any) -> Any:
        if not anywhere(r.has_finite) or (
            value == limit and (r.dtype.is_float or abs(limit) >= (1 << 63) - 1)
        ):
            return None
        return float(value) if r.dtype.is_float else value

    return Bounds(end(r.min, r.dtype.min), end(r.max, r.dtype.max), anywhere(r.nan), anywhere(r.inf))


def output_bounds(found: Exploration) -> tuple[Bounds, ...]:
    """The proven range of each output over all paths. With any path unseen, nothing is proven."""
    finished = [path for path in found.paths if path.recording.error is None]
    finished = [path for path in finished if not path.recording.is_cut_off] or finished
    rows = [[path.by_node[node].fact.proven.merged() for node in path.recording.outputs] for path in finished]
    dtypes = [[each.dtype.is_float for each in row] for row in rows]
    is_whole = found.is_exhaustive and all(gap.kind == "op" for gap in found.unchecked)
    if any(row != dtypes[0] for row in dtypes):
        return tuple(bounds_of(Range.anything(FLOAT64)) for _ in rows[0])
    if not is_whole:
        return tuple(bounds_of(Range.anything(each.dtype)) for each in rows[0])
    widest = [sorted(column, key=lambda each: -each.dtype.max) for column in zip(*rows, strict=True)]
    return tuple(bounds_of(union(*column)) for column in widest)


def assumptions_of(found: Exploration, options: Options) -> tuple[str, ...]:
    spans = ", ".join(_span_of_size(name, declared, found) for name, declared in options.dims.items())
    assumptions = [
        "finite inputs and weights",
        f"{spans}, other sizes as in the example" if spans else "the example's sizes",
    ]
    if options.assume_no_overflow:
        assumptions.append("no overflow in wide sums and products unless it is likely")
    if any(path.assumed for path in found.paths):
        assumptions.append("the ranges given to `fxlint.assume`")
    assumptions += [
        *(usage.used() or ()),
        *(each for path in found.paths for each in path.recording.assumptions),
    ]
    return tuple(dict.fromkeys(assumptions))


def _span_of_size(name: str, declared: tuple[int, int], found: Exploration) -> str:
    """The values of a named size that get past the program's own checks."""
    paths = (path for path in found.paths if path.recording.error is None)
    sizes = [
        each.fact.proven for path in paths for each in path.values if each.info.symbol == size_symbol(name)
    ]
    low, high = (min(each.min for each in sizes), max(each.max for each in sizes)) if sizes else declared
    span = f"{name} from {number(low)} to {number(high)}"
    return (
        span
        if (low, high) == declared or not found.is_exhaustive
        else f"{span} (the model rejects other values)"
    )


def tensor_ranges(analysis: Analysis) -> tuple[TensorRange, ...]:
    """The inputs, the result of each source expression over all its calls, and the gradients."""
    return tuple(_rows(analysis))


def _rows(analysis: Analysis) -> Iterator[TensorRange]:
    # An expression may run several ops, of which the last gives its result.
    results: dict[Any, list[Value]] = {}
    previous = None
    for node, value in analysis.by_node.items():
        info = node.meta["fxlint"]
        if info.source and info.source.kind in ("input", "size"):
            yield _row(None, info.source.name, "forward", [value])
        elif info.phase == "forward" and not info.source and (location := info.site.location):
            calls = results.setdefault(location, [])
            if previous == info.site:
                if value.position and info.name == "getitem":
                    continue
                calls.pop()
            calls.append(value)
            previous = info.site
    for location, calls in results.items():
        name = assigned_name(location) or short_text(expression_at(location)) or calls[0].name
        yield _row(location, name, "forward", calls)
    for node, gradient in analysis.recording.gradients.items():
        source = node.meta["fxlint"].source
        if gradient is not None:
            yield _row(None, f"{source.name}.grad", "backward", [analysis.by_node[gradient]])


def _row(location: Any, name: str, phase: Phase, calls: list[Value]) -> TensorRange:
    first = calls[0]
    facts = [each.fact for each in calls if each.dtype is first.dtype]
    specials = [
        f"{number(special.value)}, since {'; '.join(sorted({cause.text for cause in special.causes}))}"
        if any(cause.origin != first.index for cause in special.causes)
        else f"{number(special.value)}: {next(iter(special.causes)).text}"
        for special in (() if first.is_movement else first.fact.specials)
    ]
    return TensorRange(
        location, name, phase, first.dtype.name, tuple(str(size).replace("n#", "n") for size in first.shape),
        bounds_of(union(*(fact.proven.merged() for fact in facts))),
        bounds_of(union(*(fact.likely.merged() for fact in facts))), tuple(dict.fromkeys(specials)),
    )  # fmt: skip
