"""Attention and recurrent layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxlint.ops.tensors import range_of
from tests.ops.harness import assert_sound, escapes, with_extremes
from tests.ops.layers import FLOATS, N, bounds, call, constant, filled, random, span
from tests.ops.models import hazards

KEEP = torch.tensor([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]]).bool()
ATTENTION_OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 3.0},
    "boolean mask": {"attn_mask": KEEP},
    "infinite mask": {"attn_mask": KEEP.float().log()},
    "finite mask": {"attn_mask": KEEP.float().log().nan_to_num()},
    "dropout": {"dropout_p": 0.5},
}


def heads(dtype):
    return (
        random(2, 4, 3, 8, dtype=dtype),
        random(2, 2, 5, 8, dtype=dtype),
        random(2, 2, 8, 5, dtype=dtype).mT.contiguous() + 5,
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", [name for name in ATTENTION_OPTIONS if name != "dropout"])
def test_the_flash_kernel_is_sound(name, dtype):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **ATTENTION_OPTIONS[name])

    q, k, v = heads(dtype)
    assert_sound(attend, q, k, v.detach().requires_grad_(), rounds=16)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ATTENTION_OPTIONS)
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], ids=["math", "flash"])
def test_whole_attention_is_sound_on_each_kernel(backend, name, dtype):
    options, generator = ATTENTION_OPTIONS[name], torch.Generator().manual_seed(0)
    mask = range_of(options["attn_mask"]) if "attn_mask" in options else None
    rest = mask, options.get("dropout_p", 0.0), options.get("is_causal", False), options.get("scale"), True
    for attempt in range(12):
        tensors = [t.detach().requires_grad_() for t in heads(dtype)]
        if attempt:
            tensors[attempt % 3] = with_extremes(tensors[attempt % 3], generator)
        with sdpa_kernel([backend, SDPBackend.MATH]):
            out = F.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)
        grad, ranges = torch.randn_like(out), [range_of(t) for t in tensors]
        how = {"dtype": str(dtype), "proving": True}
        _, claim = call("fxlint::attention", tuple(out.shape), *ranges, *rest, **how)
        shapes = [*(each.shape for each in ranges), None]
        _, claims = call("fxlint::attention_backward", shapes, range_of(grad), *ranges, *rest, **how)
        for real, each in zip(
            [out, *torch.autograd.grad(out, tensors, grad)], [claim, *claims], strict=False
        ):
            assert escapes(real, each) is None


def attention(mask=None, dropout=0.0, dtype="float32", size=1000, **options):
    q, v = span(-size, size, N, 4, 3, 8, dtype=dtype), span(1, 2, N, 4, 5, 8, dtype=dtype)
    k = q.but(shape=v.shape)
    return call(
        "fxlint::attention", q.shape, q, k, v, mask, dropout, False, None, False, dtype=dtype, **options
    )


def test_attention_mixes_its_values():
    op, result = attention()
    assert (bounds(result), op.flags, op.proposals) == ((1, 2), [], [])
    assert bounds(attention(dropout=0.5)[1]) == (0, 4)
    assert bounds(attention(size=3e38, proving=True, may_overflow=False)[1]) == pytest.approx(
        (1, 2), rel=1e-4
    )


def test_scores_do_not_overflow_half_precision():
    op, result = attention(dtype="float16", size=65504, proving=True)
    assert result.is_finite
    assert not op.flags


@pytest.mark.parametrize("mask", [KEEP, KEEP.float().log()], ids=["boolean", "additive"])
def test_a_fully_masked_row_is_zero(mask):
    op, result = attention(range_of(mask))
    assert (result.lo.tolist(), result.hi.tolist()) == ([[1], [0], [1]], [[2], [0], [2]])
    assert ([each.value for each in op.proposals], op.flags) == ([0], [])


def test_a_mask_that_keeps_a_key_in_each_row_proposes_nothing():
    op, result = attention(constant(torch.ones(3, 5).tril().bool()))
    assert (bounds(result), op.proposals) == ((1, 2), [])


def test_an_infinite_bias_is_invalid():
    assert hazards(attention(filled(np.inf, 3, 5))[0]) == {"INVALID": True}


@pytest.mark.parametrize(
    ("name", "before", "saved"),
    [
        ("flash_attention", [], [None] * 4 + [3, 5, 0.5, False, None, None]),
        ("efficient_attention", [None, True], [None] * 5 + [0.5, [True] * 4]),
        ("cudnn_attention", [None, True], [None] * 7 + [3, 5, 0.5, False]),
    ],
)
def test_gpu_kernels_find_their_dropout_rate(name, before, saved):
    x, name = span(0, 1, 1, 1, 3, 8), f"_scaled_dot_product_{name}"
    _, (result, _, seed) = call(
        name, [x.shape, (1, 1, 3), ()], x, x, x, *before, 0.5, dtype=["float32", "float32", "int64"]
    )
    assert (bounds(result), seed.dtype.name) == ((0, 2), "int64")
    assert bounds(call(f"{name}_backward", [x.shape] * 3, x, x, x, x, *saved)[1][2]) == (-6, 6)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("padding", [None, KEEP], ids=["unmasked", "masked"])
def test_fused_transformer_layers_are_sound(padding, norm_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    mask = None if padding is None else ~padding

    @torch.no_grad()
    def run(x):
        return [layer(x, src_key_padding_mask=mask), *layer.self_attn(x, x, x, key_padding_mask=mask)]

    assert_sound(run, random(3, 5, 8, grad=False))


def test_the_fused_attention_layer_flags_a_fully_padded_row():
    x, parameters = span(-1, 1, 3, 5, 4), [span(-1, 1, *shape) for shape in [(12, 4), (12,), (4, 4), (4,)]]
    shapes = [x.shape, (3, 5, 5)]
    op, (result, weights) = call("_native_multi_head_attention", shapes, x, x, x, 4, 2, *parameters)
    assert (bounds(result), bounds(weights), op.flags) == ((-7, 7), (0, 1), [])
    op, _ = call("_native_multi_head_attention", shapes, x, x, x, 4, 2, *parameters, range_of(~KEEP))
    assert hazards(op) == {"ALL_MASKED": True}


@pytest.mark.parametrize("bias", [False, True])
def test_an_lstm_is_sound(bias):
    lstm = torch.nn.LSTM(4, 3, bias=bias, bidirectional=True)

    def run(x, hidden, cell):
        out, states = lstm(x, (hidden, cell))
        return [out, *states]

    assert_sound(run, random(6, 2, 4), random(2, 2, 3), random(2, 2, 3, scale=5))


def test_packing_is_sound():
    assert_sound(lambda x: torch._pack_padded_sequence(x, torch.tensor([4, 2]), True), random(2, 5, 3))


def test_an_lstm_stays_within_one():
    huge, state = span(-3e38, 3e38, 12, 3), span(0, 0, 2, 3)
    shapes = [(N, 2, 3), (2, 3), (2, 3), None]
    arguments = huge.but(shape=(N, 2, 3)), huge, huge, huge, huge, state, state
    op, (out, hidden, cell, _) = call(
        "mkldnn_rnn_layer", shapes, *arguments, proving=True, may_overflow=False
    )
    assert (bounds(out), bounds(hidden), op.flags) == ((-1, 1), (-1, 1), [])
    assert bounds(cell) == pytest.approx((-100, 100), rel=1e-4)


def test_fused_cells_bound_their_states_and_gradients():
    gates, state = span(-1000, 1000, N, 12), span(-5, 5, N, 3)
    _, (hidden, cell, saved) = call("_thnn_fused_lstm_cell", [(N, 3), (N, 3), (N, 12)], gates, gates, state)
    assert (bounds(hidden), bounds(cell)) == ((-1, 1), (-6, 6))
    _, grads = call(
        "_thnn_fused_lstm_cell_backward_impl",
        [(N, 12), (N, 3), None],
        hidden,
        None,
        state,
        cell,
        saved,
        False,
    )
    assert [bounds(each) for each in grads[:2]] == [(-5, 5), (-1, 1)]
    _, (hidden, saved) = call("_thnn_fused_gru_cell", [(N, 3), (N, 15)], gates, gates, state)
    assert bounds(hidden) == (-5, 5)
    _, grads = call(
        "_thnn_fused_gru_cell_backward", [(N, 9), (N, 9), (N, 3), None, None], hidden, saved, False
    )
    assert bounds(grads[2]) == (-5, 5)


@pytest.mark.parametrize(
    ("mode", "expected"), [(1, (-1, 1)), (2, (-1, 1)), (3, (-5, 5))], ids=["tanh", "lstm", "gru"]
)
def test_cudnn_layers_bound_their_states(mode, expected):
    x, state = span(-1000, 1000, N, 2, 3), span(-5, 5, 1, 2, 3)
    arguments = (
        x,
        [span(-1, 1, 12, 3)],
        1,
        None,
        state,
        state if mode == 2 else None,
        mode,
        3,
        0,
        1,
        False,
        0.0,
    )
    assert (
        bounds(call("_cudnn_rnn", [x.shape, state.shape, state.shape, None, None], *arguments)[1][0])
        == expected
    )
