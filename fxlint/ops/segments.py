"""Reductions over runs of neighbouring elements: segments, and bags of embeddings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain.arrays import anywhere, with_rank
from fxlint.domain.dtypes import INT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, union
from fxlint.ops.accumulation import evenly, reduced, summed, weighted
from fxlint.ops.addressing import check_index, looked_up, slice_by_slice
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, convert
from fxlint.ops.positions import axis_of, fits, placed, zeros
from fxlint.ops.table import model
from fxlint.ops.views import sliced
from fxlint.ops.writes import Writes

_OF_NOTHING = {"sum": 0.0, "prod": 1.0, "mean": math.nan, "max": -math.inf, "min": math.inf}
_BAG_MODES = ("sum", "mean", "max")


def _known_list(x: Range) -> Any | None:
    """The values of a 1-D constant."""
    if len(x.shape) == 1 and fits(*x.shape) and x.is_constant:
        return np.broadcast_to(with_rank(x.values, 1), x.shape)
    return None


def _in_runs(
    op: Call, start: Range, data: Range, axis: int, edges: Any | None, lengths: Range | None
) -> Writes:
    """Each slot gets the elements between two `edges`. Failing those, `lengths` bounds how many."""
    count = data.shape[axis]
    if edges is not None and fits(count) and len(edges) == op.shape[axis] + 1:
        runs, used = np.diff(edges), int(edges[-1] - edges[0])
        if edges[0] >= 0 and edges[-1] <= count and runs.min() >= 0 and used:
            index = Range.exactly(INT64, np.repeat(np.arange(len(runs)), runs)).but(shape=(used,))
            addressing = slice_by_slice(start, axis, index, index.shape)
            return Writes(op, start, addressing, sliced(op, data, axis, int(edges[0]), used))
    longest = op.span(count)[1]
    fewest, most = (
        (0, longest) if lengths is None else (min(max(end, 0), longest) for end in (lengths.min, lengths.max))
    )
    return evenly(op, start, data, [axis], (fewest, most))


@model("segment_reduce")
def segment_reduce(
    op: Call,
    data: Range,
    reduce: str,
    *,
    lengths: Range | None = None,
    offsets: Range | None = None,
    axis: int = 0,
    initial: Operand | None = None,
    **_: Any,
) -> Range:
    (axis,) = op.mixes(data, axis_of(axis, data.shape))
    reduce = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if reduce == "mean" and initial is not None and as_range(initial).value != 0:
        return Range.anything(op.dtype)  # It is added to the sum, and not counted.
    start = convert(op, _OF_NOTHING[reduce] if initial is None else initial).but(shape=op.shape)
    edges = None
    if offsets is not None:
        edges, lengths = _known_list(offsets), None
    elif lengths is not None and (runs := _known_list(lengths)) is not None:
        edges = np.concatenate([[0], runs.cumsum()])
    writes = _in_runs(op, start, data, axis, edges, lengths)
    if not start.is_finite and initial is None:
        op.flag(Hazard.EMPTY, np.asarray(writes.fewest == 0)[()], np.asarray(writes.most == 0)[()])
    if anywhere(writes.fewest == 0) and start.value is not None:
        op.propose(start.value, "an empty segment gives {value}", [axis])
    return reduced(op, writes, reduce, include_start=reduce != "mean")


@model("_segment_reduce_backward")
def segment_reduce_backward(
    op: Call, grad: Range, _: Range, __: Range, reduce: str, *, axis: int = 0, **___: Any
) -> Range:
    axes = op.mixes(grad, axis)
    if reduce == "prod":
        return Range.anything(op.dtype)
    # Each element gets all of its segment's gradient, a share of it, or none.
    return union(grad.merged(axes), zeros(op)).but(whole=grad.whole and reduce == "sum")


@model("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    op: Call,
    weight: Range,
    index: Range,
    offsets: Range,
    _scale_grad_by_freq: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    sample_weights: Range | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Range | None]:
    """The other results are bookkeeping for the backward pass, which some kernels leave unwritten."""
    check_index(op, index, weight.shape[0], 1, negative_ok=False)
    op.map_axes(weight, [None, (1,)])
    index = index.merged().but(shape=(math.prod(index.shape),)) if len(index.shape) != 1 else index
    rows = looked_up(weight, slice_by_slice(weight, 0, index, index.shape))
    if sample_weights is not None:
        rows = weighted(op, rows, placed(sample_weights, [0], rows.shape)).but(shape=rows.shape)
    edges = None if padding_idx >= 0 and anywhere(index.contains(padding_idx)) else _known_list(offsets)
    if edges is not None and isinstance(index.shape[0], int):
        if not include_last_offset:
            edges = np.append(edges, index.shape[0])
        elif edges[-1] != index.shape[0]:
            edges = None  # Kernels differ on whether the rest belongs to the last bag.
    writes = _in_runs(op, zeros(op), rows, 0, edges, None)
    if anywhere(writes.fewest == 0):
        op.propose(0, "an empty bag gives all 0", [0])
    if _BAG_MODES[mode] == "max" and anywhere(rows.nan):
        # The kernel keeps a NaN that comes first in its bag, and passes over any other.
        bags = writes.or_untouched(writes.incoming)
    else:
        bags = reduced(op, writes, _BAG_MODES[mode], include_start=mode == 0)
    return [bags, *op.anything()[1:]]


def _bag_gradient(op: Call, grad: Range, index: Range, sample_weights: Range | None) -> Range:
    start = zeros(op)
    op.map_axes(grad, [None, (1,)])
    if 0 in index.shape:
        return start
    # Each use of a row adds all of some bag's gradient, a share of it, or none.
    shares = union(grad.merged([0]), start).but(whole=False)
    if sample_weights is not None:
        shares = weighted(op, shares, sample_weights.merged())
    return summed(op, Writes(op, start, slice_by_slice(start, 0, index, index.shape), shares), start)


@model("_embedding_bag_backward", "_embedding_bag_dense_backward")
def embedding_bag_backward(op: Call, grad: Range, index: Range, *others: Any) -> Range:
    sample_weights = others[6 if "dense" in op.name else 8]
    return _bag_gradient(op, grad, index, sample_weights)


@model("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(op: Call, grad: Range, weight: Range, *_: Any) -> Range:
    products = weighted(op, grad.merged(), weight.merged()).but(shape=op.shape)
    writes = evenly(op, zeros(op), products, range(len(op.shape)), (0, op.span(weight.shape[1])[1]))
    return summed(op, writes, writes.start, stalls=False)
