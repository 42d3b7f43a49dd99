"""Fused recurrent layers and cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain.dtypes import FLOAT64, INT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.estimates import (
    any_nonfinite,
    output,
    product,
    silent_output,
    size_of,
    with_rest_unknown,
    within,
)
from fxlint.ops.table import model
from fxlint.ops.tf32 import product_error
from fxlint.ops.traits import Trait

_RELU, _TANH, _LSTM, _GRU = range(4)


def _state(op: Call, position: int, wild: bool) -> Range:
    """A hidden state that tanh bounds. Gates that are NaN make it NaN, and never inf."""
    return output(op, position).floats(-1.0, 1.0, nan=wild)


def _gates_are_wild(op: Call, width: int, inputs: Sequence[Range | None], weights: Sequence[Range]) -> bool:
    """Whether a sum that feeds a gate can be NaN."""
    largest_input = max(1.0, *(size_of(x, 0) for x in inputs))
    reach = product(2 * (width + 2), largest_input, max(size_of(weight) for weight in weights))
    if product_error(op):  # A factor next to the largest float can round to infinity.
        reach = max(reach, 2 * largest_input)
    overflows = bool(op.proving and op.may_overflow and reach > op.dtype.opmath.max)
    if overflows:
        op.flag(Hazard.OVERFLOW, True, reach=reach, limit=op.dtype.opmath.max)
    return overflows or any_nonfinite(*inputs, *weights)


def _cell(op: Call, position: int, start: Range, steps: int, wild: bool) -> Range:
    """Each step adds at most 1 to the cell of an LSTM."""
    return within(output(op, position), size_of(start) + steps, start, count=steps, wild=wild)


@model("mkldnn_rnn_layer")
def lstm_layer(
    op: Call,
    x: Range,
    w_input: Range,
    w_hidden: Range,
    b_input: Range,
    b_hidden: Range,
    hidden: Range,
    cell: Range,
    *_: Any,
) -> list[Range | None]:
    op.map_axes(x, [None, (1,), None])
    width = op.span(x.shape[-1] + hidden.shape[-1])[1]
    # A layer without biases is handed its weights in their place.
    wild = (
        _gates_are_wild(op, width, [x, hidden], [w_input, w_hidden, b_input, b_hidden]) or not cell.is_finite
    )
    states = _state(op, 0, wild), _state(op, 1, wild)
    return with_rest_unknown(op, *states, _cell(op, 2, cell, op.span(x.shape[0])[1], wild))


def _through_time(
    op: Call, grads: Sequence[Range | None], sources: Sequence[Range | None]
) -> list[Range | None]:
    """Gradients through many steps. Ordinarily they do not grow with each, but that is not proven."""
    incoming = sum(size_of(grad, 0) for grad in grads)
    size = (
        np.inf if op.proving and incoming else product(incoming, max(1.0, *(size_of(x, 0) for x in sources)))
    )
    return [
        within(output(op, position), size, *grads, *sources, wild=op.proving and op.may_overflow)
        for position in range(len(op.results))
    ]


@model("mkldnn_rnn_layer_backward")
def lstm_layer_backward(op: Call, *arguments: Any) -> list[Range | None]:
    return _through_time(op, arguments[10:13], arguments[:10])


@model("_cudnn_rnn", Trait.UNDETERMINED)
def cudnn_rnn(
    op: Call,
    x: Range,
    weights: Sequence[Range],
    weights_per_layer: int,
    flat_weights: Range | None,
    hidden: Range,
    cell: Range | None,
    mode: int,
    hidden_size: Any,
    projection_size: Any,
    layers: int,
    batch_first: bool,
    dropout: float,
    *_: Any,
) -> list[Range | None]:
    units = op.span(hidden_size)[1]
    largest_weight = max(size_of(weight) for weight in weights)
    size = max(size_of(hidden), 1.0) if mode == _GRU else 1.0
    if projection_size != 0:
        size = product(units, largest_weight, 1 + product_error(op))
    width = op.span(x.shape[-1])[1] + 3 * units
    boosted = Range.exactly(FLOAT64, min(size / (1 - dropout if dropout < 1 else 1), FLOAT64.max))
    wild = _gates_are_wild(op, width, [x, hidden, boosted], weights) or any_nonfinite(cell)
    if mode == _RELU:
        size = (
            np.inf
            if op.proving
            else product(math.sqrt(width), max(size_of(x), size_of(hidden), 1.0), largest_weight)
        )
        return with_rest_unknown(
            op, *(within(output(op, each), size, wild=wild, signed=False) for each in (0, 1))
        )
    is_squashed = mode != _GRU and projection_size == 0
    states = [
        _state(op, each, wild) if is_squashed else within(output(op, each), size, count=width, wild=wild)
        for each in (0, 1)
    ]
    if cell is not None:
        states.append(_cell(op, 2, cell, op.span(x.shape[int(batch_first and len(x.shape) > 2)])[1], wild))
    return with_rest_unknown(op, *states)


@model("_cudnn_rnn_backward", Trait.UNDETERMINED)
def cudnn_rnn_backward(op: Call, x: Range, weights: Sequence[Range], *arguments: Any) -> list[Range | None]:
    return _through_time(op, arguments[5:8], [x, *weights, *arguments[2:5]])


def _sums_are_wild(op: Call, *parts: Range | None) -> bool:
    overflows = (
        op.proving and op.may_overflow and sum(size_of(part, 0) for part in parts) > op.dtype.opmath.max
    )
    return bool(overflows) or any_nonfinite(*parts)


def _workspace(op: Call, position: int, size: Any, wild: bool) -> Range:
    """The gates, and for a GRU the values that they were applied to."""
    return within(silent_output(op, position), size, wild=wild)


@model("_thnn_fused_lstm_cell")
def lstm_cell(
    op: Call, from_input: Range, from_hidden: Range, cell: Range, *biases: Range | None
) -> list[Range]:
    wild = _sums_are_wild(op, from_input, from_hidden, *biases) or not cell.is_finite
    return [_state(op, 0, wild), _cell(op, 1, cell, 1, wild), _workspace(op, 2, 1.0, wild)]


@model("_thnn_fused_gru_cell")
def gru_cell(
    op: Call, from_input: Range, from_hidden: Range, hidden: Range, *biases: Range | None
) -> list[Range]:
    wild = _sums_are_wild(op, from_input, from_hidden, *biases) or not hidden.is_finite
    size = max(size_of(hidden), 1.0)
    saved = size + size_of(from_hidden) + sum(size_of(bias, 0) for bias in biases)
    return [within(op, size, wild=wild), _workspace(op, 1, saved, wild)]


@model("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    op: Call,
    grad_hidden: Range | None,
    grad_cell: Range | None,
    cell: Range,
    new_cell: Range,
    gates: Range,
    has_bias: bool,
) -> list[Range]:
    incoming = size_of(grad_hidden, 0) + size_of(grad_cell, 0)
    to_gates, rows = product(incoming, max(size_of(cell), 1.0)), op.span(cell.shape[0])[1]
    sources = grad_hidden, grad_cell, cell, new_cell, gates
    sizes = to_gates, incoming, product(to_gates, rows)
    return [within(output(op, position), size, *sources, count=rows) for position, size in enumerate(sizes)]


@model("_thnn_fused_gru_cell_backward")
def gru_cell_backward(op: Call, grad: Range, saved: Range, has_bias: bool) -> list[Range]:
    to_gates, rows = product(size_of(grad), size_of(saved) + 1), op.span(grad.shape[0])[1]
    sizes = to_gates, to_gates, size_of(grad), product(to_gates, rows), product(to_gates, rows)
    return [
        within(output(op, position), size, grad, saved, count=rows) for position, size in enumerate(sizes)
    ]


@model("_pack_padded_sequence", complex=True)
def pack_padded_sequence(op: Call, x: Range, lengths: Range, batch_first: bool) -> list[Range]:
    op.map_axes(x, [(0,), (0,), *((axis,) for axis in range(1, len(x.shape) - 1))])
    op.flag(Hazard.EMPTY, lengths.lo <= 0, lengths.hi <= 0, operand=1, raises=True, limit=1)
    rows = x.merged([0, 1]).rearranged(lambda bound: bound[0])
    return [rows, Range(INT64, 1, max(op.span(x.shape[0 if batch_first else 1])[1], 1))]
