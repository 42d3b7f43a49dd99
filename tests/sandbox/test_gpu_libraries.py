"""The stand-ins for flash-attn and xformers compute what those do, and are checked."""

import importlib.util
import inspect
import math
import sys

import pytest
import torch
from torch import nn

import fxlint
from fxlint.sandbox.gpu.stand_in import cpu_as_gpu
from tests.checking import line_of, only_warning, proven, warnings_in

pytestmark = pytest.mark.skipif(
    any(map(importlib.util.find_spec, ("flash_attn", "flash_attn_interface", "xformers"))),
    reason="the tests import packages of their own under these names",
)


@pytest.fixture(autouse=True)
def same_draws():
    torch.manual_seed(0)


def assert_close(result, expected):
    torch.testing.assert_close(result, expected, atol=5e-3, rtol=5e-3)


def is_clean(report):
    return (report.status, report.shown) == ("complete", ())


class PointBlock(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.q, self.kv, self.dtype = nn.Linear(32, 32), nn.Linear(32, 64), dtype

    def forward(self, points, offsets):
        from flash_attn import flash_attn_varlen_kvpacked_func as attend

        counts, patch = torch.diff(offsets, prepend=torch.tensor([0]).cuda()), 16
        if int(counts.min()) <= patch:
            patch = int(counts.min())
        starts = nn.functional.pad(offsets, (1, 0)).int().cuda()
        q, kv = self.q(points).view(-1, 4, 8), self.kv(points).view(-1, 2, 4, 8)
        mixed = attend(q.to(self.dtype), kv.to(self.dtype), starts, starts, patch, patch)
        return mixed.view(-1, 32).float()


def test_a_half_cast_before_packed_flash_attention_is_found_at_the_cast():
    inputs = torch.randn(64, 32), torch.tensor([24, 64])
    finding = only_warning(PointBlock(torch.float16), *inputs)
    assert (finding.rule, finding.line) == ("fp16-attention", line_of(PointBlock, "mixed = attend"))
    report = fxlint.check(PointBlock(torch.bfloat16), inputs)
    assert (report.status, report.shown) == ("complete", ())
    assert "torch's attention in place of `flash_attn`" in report.assumptions


def by_hand(q, k, v, visible=lambda row, column: True, change=lambda score, head, distance: score):
    """One sequence, each tensor [length, heads, channels]; the last query lines up with the last key."""
    result = torch.zeros(q.shape)
    for row, position in enumerate(range(len(k) - len(q), len(k))):
        keys = [column for column in range(len(k)) if visible(position, column)]
        for head in range(q.shape[1]) if keys else ():
            shared = head * k.shape[1] // q.shape[1]
            scores = k[keys, shared].float() @ q[row, head].float() / math.sqrt(q.shape[-1])
            scores = change(scores, head, (torch.tensor(keys) - position).abs())
            result[row, head] = scores.softmax(0) @ v[keys, shared].float()
    return result.to(q.dtype)


SLOPES = torch.tensor([0.1, 0.2, 0.4, 0.8])


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"causal": True}, {"visible": lambda row, column: column <= row}),
        ({"window_size": (1, 2)}, {"visible": lambda row, column: -1 <= column - row <= 2}),
        ({"softmax_scale": 1.0}, {"change": lambda score, *_: score * math.sqrt(8)}),
        ({"softcap": 0.5}, {"change": lambda score, *_: (score / 0.5).tanh() * 0.5}),
        ({"alibi_slopes": SLOPES}, {"change": lambda score, head, distance: score - SLOPES[head] * distance}),
    ],
)
def test_the_stand_ins_for_flash_attn_compute_attention(options, meaning):
    torch.manual_seed(0)
    q, kv, qkv = torch.randn(9, 4, 8).half(), torch.randn(8, 2, 2, 8).half(), torch.randn(9, 3, 4, 8).half()
    q_starts, k_starts = torch.tensor([0, 6, 9]), torch.tensor([0, 3, 8])
    apart = torch.cat(
        [by_hand(q[:6], *kv[:3].unbind(1), **meaning), by_hand(q[6:], *kv[3:].unbind(1), **meaning)]
    )
    with cpu_as_gpu():
        import flash_attn.flash_attn_interface as flash

        pairs = [
            (flash.flash_attn_varlen_kvpacked_func(q, kv, q_starts, k_starts, 6, 5, **options), apart),
            (
                flash.flash_attn_kvpacked_func(q[None], kv[None], **options)[0],
                by_hand(q, *kv.unbind(1), **meaning),
            ),
            (flash.flash_attn_qkvpacked_func(qkv[None], **options)[0], by_hand(*qkv.unbind(1), **meaning)),
            (
                flash.flash_attn_varlen_qkvpacked_func(qkv, q_starts, 6, **options)[6:],
                by_hand(*qkv[6:].unbind(1), **meaning),
            ),
        ]
    for result, expected in pairs:
        torch.testing.assert_close(result, expected, atol=3e-3, rtol=3e-3)


def test_a_packed_sequence_without_keys_is_within_the_proven_range():
    def model(x, starts):
        import flash_attn

        x = x.bfloat16().tanh() + 3
        return flash_attn.flash_attn_varlen_func(x, x, x, starts, starts.clamp(max=2), 2, 2)

    inputs = torch.randn(4, 2, 8), torch.tensor([0, 2, 4])
    with cpu_as_gpu():
        assert model(*inputs).min() == 0
    assert proven(model, *inputs).min <= 0


def test_flash_attn_rejects_float32_as_it_does_on_a_gpu():
    def model(x):
        from flash_attn import flash_attn_func

        return flash_attn_func(x, x, x)

    with pytest.raises(fxlint.FxlintError, match="fp16 and bf16"):
        fxlint.check(model, (torch.randn(1, 4, 2, 8),))


def test_the_stand_in_for_xformers_computes_attention_and_is_checked():
    def model(x, bias=None):
        import xformers.ops

        return xformers.ops.memory_efficient_attention(*x.half().unbind(), attn_bias=bias)

    x = torch.randn(3, 1, 6, 2, 8)
    with cpu_as_gpu():
        from xformers.ops import LowerTriangularMask, fmha

        masks = {
            lambda row, column: column <= row: LowerTriangularMask(),
            lambda row, column: (row < 2) == (column < 2): fmha.BlockDiagonalMask.from_seqlens([2, 4]),
        }
        for visible, bias in masks.items():
            expected = by_hand(*x.half()[:, 0], visible=visible)
            torch.testing.assert_close(model(x, bias)[0], expected, atol=3e-3, rtol=3e-3)
    assert warnings_in(model, x) == ["fp16-attention"]


def test_a_library_that_looks_for_flash_attn_does_not_find_it():
    with cpu_as_gpu():
        import flash_attn

        assert importlib.util.find_spec("flash_attn") is None
        assert "flash_attn" not in sys.modules
        with pytest.raises(ModuleNotFoundError):
            import flash_attn.modules.mha  # noqa: F401


def test_log_sums_and_weights_have_the_layout_of_the_kernels():
    q, k = torch.randn(2, 5, 4, 8).half(), torch.randn(2, 3, 4, 8).half()
    scores = torch.einsum("bqhc,bkhc->bhqk", q.float(), k.float()) / math.sqrt(8)
    starts = torch.tensor([0, 5, 10]), torch.tensor([0, 3, 6])
    with cpu_as_gpu():
        from flash_attn import flash_attn_func, flash_attn_varlen_func

        _, sums, nothing = flash_attn_func(q, k, k, return_attn_probs=True)
        _, causal, _ = flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
        _, _, weights = flash_attn_func(q, k, k, 0.1, return_attn_probs=True)
        q, k = q.flatten(0, 1), k.flatten(0, 1)
        _, packed, tiles = flash_attn_varlen_func(q, k, k, *starts, 5, 3, 0.1, return_attn_probs=True)
    assert_close(sums, scores.logsumexp(-1))
    assert_close(packed, sums.transpose(0, 1).flatten(1))
    assert_close(weights[:, :, :5, :3], scores.softmax(-1).half())
    assert_close(tiles, weights)
    assert (nothing.shape, weights.shape) == ((0,), (2, 4, 128, 128))
    assert causal.isposinf()[0, 0].tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_log_sums_are_checked(dropout):
    def merged(x, weigh):
        from flash_attn import flash_attn_qkvpacked_func as attend

        (a, first, weights), (b, second, _) = (attend(each, dropout, return_attn_probs=True) for each in x)
        return a + (b - a) * weigh(first, second).mT[..., None], weights

    x = torch.randn(2, 1, 4, 3, 2, 8).bfloat16()
    assert is_clean(fxlint.check(lambda x: merged(x, lambda a, b: (b - a).sigmoid()), (x,)))
    assert "exp-overflow" in warnings_in(lambda x: merged(x, lambda a, b: b.exp() / (a.exp() + b.exp())), x)


def test_the_log_sum_of_a_row_without_keys_can_be_infinite():
    def sums(x, starts, other):
        import flash_attn

        x = x.tanh()
        other = starts if other is None else other
        return flash_attn.flash_attn_varlen_func(x, x, x, starts, other, 2, 2, return_attn_probs=True)[1]

    x, starts = torch.randn(4, 2, 8).bfloat16(), torch.tensor([0, 2, 4])
    assert proven(sums, x, starts, starts.clone()).inf
    assert not proven(sums, x, starts, None).inf


class Unpadded(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.qkv, self.dtype = nn.Linear(16, 48), dtype

    def forward(self, x, mask):
        from flash_attn import flash_attn_varlen_qkvpacked_func
        from flash_attn.bert_padding import pad_input, unpad_input

        tokens, indices, starts, longest, _ = unpad_input(x, mask)
        qkv = self.qkv(tokens).view(-1, 3, 2, 8).to(self.dtype)
        return pad_input(flash_attn_varlen_qkvpacked_func(qkv, starts, longest), indices, *mask.shape)


MASK = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 0]])


def test_padding_is_taken_out_and_put_back():
    x = torch.randn(2, 4, 3)
    with cpu_as_gpu():
        from flash_attn import bert_padding

        tokens, indices, starts, longest = bert_padding.unpad_input(x, MASK)
        assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), x * MASK[..., None])
        assert (starts.tolist(), starts.dtype, longest) == ([0, 3, 5], torch.int32, 3)
        results = bert_padding.unpad_input(x, MASK, 1 - MASK)
        assert (results[2].tolist(), results[4].tolist()) == ([0, 4, 8], [3, 2])
        lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
        _, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
        assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("mask", [MASK, MASK.bool()])
def test_a_model_that_unpads_is_checked(mask):
    x = torch.randn(2, 4, 16)
    assert is_clean(fxlint.check(Unpadded(torch.bfloat16), (x, mask)))
    assert warnings_in(Unpadded(torch.float16), x, mask) == ["fp16-attention"]
    assert "div-by-zero" in warnings_in(lambda *each: 1 / Unpadded(torch.bfloat16)(*each), x, mask)


ANGLES = torch.arange(12.0)[:, None] * 10000 ** -(torch.arange(2) / 2)


def turned(x, positions, interleaved=False):
    """The first four channels as two complex numbers, each multiplied by one of length 1."""
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    angles = ANGLES[positions].unsqueeze(-2)
    pairs = torch.complex(x[..., real].float(), x[..., imaginary].float()) * torch.exp(1j * angles)
    result = x.clone()
    result[..., real], result[..., imaginary] = pairs.real.to(x.dtype), pairs.imag.to(x.dtype)
    return result


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_embedding_turns_pairs_of_channels(interleaved):
    qkv, steps, offsets = torch.randn(2, 3, 3, 2, 8), torch.arange(3), torch.tensor([1, 5])
    q, k, v = qkv.unbind(2)
    tables = ANGLES.cos(), ANGLES.sin(), interleaved
    both = torch.stack([turned(q, steps + 2, interleaved), turned(k, steps + 2, interleaved), v], 2)
    with cpu_as_gpu():
        from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb

        shifted = apply_rotary_emb(q, *tables, seqlen_offsets=offsets)
        assert_close(shifted, turned(q, steps + offsets[:, None], interleaved))
        packed = apply_rotary_emb(
            q.flatten(0, 1), *tables, cu_seqlens=torch.tensor([0, 2, 2, 6]), max_seqlen=4
        )
        assert_close(packed, turned(q.flatten(0, 1), [0, 1, 0, 1, 2, 3], interleaved))
        layer, written = RotaryEmbedding(4, interleaved=interleaved), qkv.clone()
        assert_close(layer(written, seqlen_offset=2), both)
        assert_close(written, both)
        assert_close(layer(qkv.flatten(2, 3).clone(), seqlen_offset=2, num_heads_q=2), both.flatten(2, 3))
        assert_close(layer(q.clone(), qkv[:, :, 1:].clone(), 2), (both[:, :, 0], both[:, :, 1:]))


def test_a_rotary_embedding_in_place_has_the_gradient_of_a_turn():
    x, seed = torch.randn(1, 3, 2, 2, 8, requires_grad=True), torch.randn(1, 3, 2, 8)
    with cpu_as_gpu():
        from flash_attn.layers.rotary import apply_rotary_emb

        result = apply_rotary_emb((x * 1).unbind(2)[0], ANGLES.cos(), ANGLES.sin(), inplace=True)
    expected = turned(x[:, :, 0], torch.arange(3))
    assert_close(torch.autograd.grad(result, x, seed), torch.autograd.grad(expected, x, seed))


@pytest.mark.parametrize("scale_base", [None, 512])
def test_a_half_cast_is_found_through_a_rotary_embedding(scale_base):
    with cpu_as_gpu():
        from flash_attn import flash_attn_qkvpacked_func
        from flash_attn.layers.rotary import RotaryEmbedding

    class Block(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            self.qkv, self.rotary, self.dtype = (
                nn.Linear(16, 48),
                RotaryEmbedding(8, scale_base=scale_base),
                dtype,
            )

        def forward(self, x):
            qkv = self.qkv(x).unflatten(-1, (3, 2, 8)).to(self.dtype)
            return flash_attn_qkvpacked_func(self.rotary(qkv), causal=True)

    x = torch.randn(2, 4, 16)
    assert is_clean(fxlint.check(Block(torch.bfloat16), (x,)))
    finding = only_warning(Block(torch.float16), x)
    assert (finding.rule, finding.line) == ("fp16-attention", line_of(Block, "qkv = self.qkv"))


@pytest.mark.parametrize("layout", ["number", "tensor", "rows", "pages", "left padding"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_cache_is_appended_to_and_read_up_to_its_length(layout, causal):
    q, (k, v), old = (
        torch.randn(2, 2, 4, 8).half(),
        torch.randn(2, 2, 2, 2, 8).half(),
        torch.randn(2, 2, 8, 2, 8).half(),
    )
    lengths = [3, 3] if layout == "number" else [3, 5]
    skipped = [1, 2] if layout == "left padding" else [0, 0]
    for row, length in enumerate(lengths):
        old[:, row, length:] = math.nan
    order = torch.tensor([3, 2, 1, 0])
    cache, options = {
        "rows": (old.flip(1), {"cache_batch_idx": order[2:].int()}),
        "pages": (old.view(2, 4, 4, 2, 8).flip(1), {"block_table": order.view(2, 2).int()}),
        "left padding": (old.clone(), {"cache_leftpad": torch.tensor(skipped).int()}),
    }.get(layout, (old.clone(), {}))
    with cpu_as_gpu():
        from flash_attn import flash_attn_with_kvcache

        given = 3 if layout == "number" else torch.tensor(lengths).int()
        tables = ANGLES.cos().half(), ANGLES.sin().half()
        result, sums = flash_attn_with_kvcache(
            q, *cache, k, v, *tables, given, causal=causal, return_softmax_lse=True, **options
        )
    cache = cache.flip(1).view(old.shape) if layout in ("rows", "pages") else cache
    for row, (start, length) in enumerate(zip(skipped, lengths, strict=True)):
        steps = length + torch.arange(2)
        keys = torch.cat([old[0, row, start:length], turned(k[row], steps, True)])
        values = torch.cat([old[1, row, start:length], v[row]])
        queries = turned(q[row], steps if causal else [length] * 2, True)
        assert_close(cache[:, row, start : length + 2], torch.stack([keys, values]))
        assert_close(result[row], by_hand(queries, keys, values, lambda i, j: j <= i or not causal))
        assert_close(sums[row, 0, 1], (keys[:, 0].float() @ queries[1, 0].float() / 8**0.5).logsumexp(0))


def test_packed_queries_can_read_a_paged_cache():
    q, (k, v) = torch.randn(3, 2, 8).half(), torch.randn(2, 3, 4, 2, 8).half()
    starts, pages = (torch.tensor([0, 1, 3]), torch.tensor([0, 2, 8])), torch.tensor([[1, -1], [2, 0]])
    with cpu_as_gpu():
        from flash_attn import flash_attn_varlen_func

        result = flash_attn_varlen_func(q, k, v, *starts, 2, 6, block_table=pages)
    assert_close(result[:1], by_hand(q[:1], k[1, :2], v[1, :2]))
    assert_close(result[1:], by_hand(q[1:], *(torch.cat([each[2], each[0, :2]]) for each in (k, v))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.register_buffer("cache", torch.zeros(2, 2, 8, 2, 8, dtype=torch.bfloat16))

    def forward(self, x, lengths):
        from flash_attn import flash_attn_with_kvcache

        q, k, v = self.qkv(x).bfloat16().unflatten(-1, (3, 2, 8)).unbind(2)
        return flash_attn_with_kvcache(q, *self.cache, k, v, cache_seqlens=lengths, causal=True)


@pytest.mark.parametrize("lengths", [3, torch.tensor([3, 5]).int()])
def test_a_decoder_with_a_cache_is_checked_and_left_as_it_was(lengths):
    model, x = Decoder(), torch.randn(2, 1, 16)
    assert is_clean(fxlint.check(model, (x, lengths)))
    assert "exp-overflow" in warnings_in(lambda *each: model(*each).exp(), x, lengths)
    assert not model.cache.any()


@pytest.mark.parametrize("lengths", [0, torch.zeros(2).int()])
def test_the_unwritten_end_of_a_cache_is_not_read(lengths):
    def prefill(x):
        from flash_attn import flash_attn_with_kvcache

        k, v = torch.empty(2, 2, 8, 2, 8, dtype=x.dtype)
        return flash_attn_with_kvcache(x, k, v, x, x, cache_seqlens=lengths, causal=True)

    assert is_clean(fxlint.check(prefill, (torch.randn(2, 3, 2, 8).bfloat16(),)))


def test_flash_attention_3_has_its_own_arguments_and_both_kinds_of_result():
    q, k, v = torch.randn(3, 1, 6, 2, 8).half()
    starts, used = torch.tensor([0, 6]), torch.tensor([4])
    expected = by_hand(q[0], k[0], v[0], lambda row, column: column <= row)[None]
    with cpu_as_gpu():
        import flash_attn_interface as flash

        assert_close(flash.flash_attn_func(q, k, v, None, True, num_splits=1, q_descale=None), expected)
        assert_close(flash.flash_attn_func(q, k, v, causal=True)[0], expected)
        result, sums = flash.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), causal=True)
        assert_close(result, expected)
        assert sums.shape == (1, 2, 6)
        shorter = flash.flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 6, 6, seqused_k=used)
        assert_close(shorter, by_hand(q[0], k[0, :4], v[0, :4]))
        assert_close(flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=used, pack_gqa=True), shorter[None])
        with pytest.raises(RuntimeError, match="takes no `attention_chunk`"):
            flash.flash_attn_func(q, k, v, attention_chunk=2)


def efficient(q, k, v, bias=None):
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q, k, v, bias)


def test_xformers_takes_no_part_in_autocast():
    x = torch.randn(1, 4, 2, 8)
    with cpu_as_gpu(), torch.autocast("cuda"):
        assert [efficient(*[each] * 3).dtype for each in (x, x.bfloat16())] == [x.dtype, torch.bfloat16]
    report = fxlint.check(lambda x: efficient(x, x, x), (x,), autocast="float16")
    assert is_clean(report)
    assert "fp16-attention" not in [each.rule for each in report.findings]


def test_xformers_rejects_mixed_dtypes_as_it_does_on_a_gpu():
    layer, norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def normalised(x):
        return efficient(norm(layer(x)), norm(layer(x)), layer(x))

    def biased(x):
        return efficient(layer(x), layer(x), layer(x), torch.zeros(1, 2, 4, 4))

    for model in (normalised, biased):
        assert is_clean(fxlint.check(model, (torch.randn(1, 4, 2, 8),)))
        with pytest.raises(fxlint.FxlintError, match=r"the model raised .* in one dtype"):
            fxlint.check(model, (torch.randn(1, 4, 2, 8),), autocast="bfloat16")


def test_the_other_masks_of_xformers():
    q, k, v = torch.randn(3, 1, 4, 2, 8)
    causal = by_hand(q[0], k[0], v[0], lambda row, column: column <= row)[None]
    with cpu_as_gpu():
        from xformers.ops.fmha import attn_bias

        assert_close(efficient(q[:, 2:], k, v, attn_bias.LowerTriangularFromBottomRightMask()), causal[:, 2:])
        assert_close(
            efficient(q, k, v, attn_bias.LowerTriangularMask().add_bias(torch.ones(1, 2, 4, 4))), causal
        )
        parts = [q.view(2, 2, 2, 8), k]
        mask, joined = attn_bias.BlockDiagonalMask.from_tensor_list(parts)
        assert_close(
            mask.split(efficient(joined, joined, joined, mask)), [efficient(*[x] * 3) for x in parts]
        )


INTERFACE = """
import flash_attn_2_cuda

def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    return flash_attn_2_cuda.fwd(q, k, v)
"""
EXTENSIONS = {
    "loads": "def fwd(*args): raise RuntimeError('q must be on CUDA')",
    "misses its driver": "raise ImportError('libcuda.so.1: cannot open shared object file')",
    "raises": "raise RuntimeError('Found no NVIDIA driver')",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [each for each in sys.modules if each.startswith(("flash_attn", "xformers"))]:
        del sys.modules[name]


def flash_attn_with(extension):
    return {
        "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import flash_attn_func",
        "flash_attn/flash_attn_interface.py": INTERFACE,
        "flash_attn/layer.py": "from flash_attn import flash_attn_func as f\nattend = lambda x: f(x, x, x)",
        "flash_attn_2_cuda.py": EXTENSIONS[extension],
    }


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_an_installed_flash_attn_keeps_its_own_layers_and_is_left_as_it_was(install, extension):
    def model(x):
        from flash_attn.layer import attend

        return attend(x.half())

    install(flash_attn_with(extension))
    x = torch.randn(1, 4, 2, 8)
    report = fxlint.check(model, (x,))
    assert (report.status, [each.rule for each in report.shown]) == ("complete", ["fp16-attention"])
    assert "torch's attention in place of `flash_attn`" in report.assumptions
    with pytest.raises((ImportError, RuntimeError), match=r"CUDA|libcuda|driver"):
        model(x)


def test_a_kernel_that_was_imported_before_the_check_is_replaced_too(install):
    install(flash_attn_with("loads"))
    from flash_attn import flash_attn_func

    def model(x):
        assert "softcap" not in inspect.signature(flash_attn_func).parameters
        return flash_attn_func(x, x, x, causal=True)

    x = torch.randn(1, 4, 2, 8).bfloat16()
    assert is_clean(fxlint.check(model, (x,)))
    with pytest.raises(RuntimeError, match="must be on CUDA"):
        model(x)


def test_an_installed_xformers_keeps_its_own_masks(install):
    source = """
import torch

class Diagonal:
    def materialize(self, shape):
        return torch.eye(*shape).log()

def memory_efficient_attention(query, key, value, attn_bias=None):
    raise NotImplementedError("No operator found")
"""
    install({"xformers/__init__.py": "", "xformers/ops.py": source})
    from xformers.ops import Diagonal

    x = torch.randn(1, 4, 2, 8)
    with cpu_as_gpu():
        assert_close(efficient(x, x, x, Diagonal()), x)
    assert is_clean(fxlint.check(lambda x: efficient(x, x, x, Diagonal()), (x,)))


def test_the_indexing_ops_of_xformers():
    x, index = torch.arange(6.0).view(3, 1, 2), torch.tensor([2, 0])
    with cpu_as_gpu():
        from xformers.ops import index_select_cat, scaled_index_add

        assert index_select_cat([x, -x], [index, index[:1]]).tolist() == [4, 5, 0, 1, -4, -5]
        added = scaled_index_add(x, index, torch.ones(2, 1, 2), torch.tensor([1.0, 2.0]), 10)
    assert added.flatten().tolist() == [10, 21, 2, 3, 14, 25]


def test_a_half_cast_of_queries_alone_is_found_through_a_turn_in_float32():
    def model(x):
        from flash_attn import flash_attn_func
        from flash_attn.layers.rotary import apply_rotary_emb

        narrow = x.half()
        q = apply_rotary_emb(narrow, ANGLES.cos().half(), ANGLES.sin().half())
        return flash_attn_func(q, q, x.tanh().half())

    x = torch.randn(2, 4, 2, 8)
    finding = only_warning(model, x)
    assert (finding.rule, finding.line) == ("fp16-attention", line_of(model, "narrow = "))
    assert not warnings_in(model, x.half())


@pytest.mark.parametrize(
    "options", [{}, {"alibi_slopes": SLOPES * 50}, {"softmax_scale": 9.0, "softcap": 30.0}]
)
def test_real_log_sums_and_weights_are_within_their_proven_ranges(options):
    def results(q, k):
        from flash_attn import flash_attn_func

        q, k = q.clamp(-3, 3), k.clamp(-3, 3)
        return flash_attn_func(q, k, k, 0.1, return_attn_probs=True, **options)[1:]

    q = torch.full((1, 9, 4, 8), 3.0).bfloat16()
    claims = fxlint.check(results, (q, q[:, :2].clone())).outputs
    for k in (q[:, :2], -q[:, :2]):
        with cpu_as_gpu():
            for result, claim in zip(results(q, k), claims, strict=True):
                assert -2000 < claim.min <= result.min() <= result.max() <= claim.max < 2000
