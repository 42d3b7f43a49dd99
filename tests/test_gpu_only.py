"""Code that was written for a GPU runs, and is checked, on a machine that has none."""

import builtins
import importlib.util
import math
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxlint
from fxlint.capture.environment import environment
from fxlint.capture.gpu.stand_in import cpu_as_gpu
from tests.checking import line_of, only_warning, proven, warnings_in

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or any(map(importlib.util.find_spec, ("flash_attn", "xformers"))),
    reason="nothing needs a stand-in here",
)


def in_default_device(x):
    with torch.device("cuda"):
        return x + torch.zeros(3)


def with_streams_and_events(x):
    start, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    torch.cuda.set_device(0)
    with torch.cuda.device(0), torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.nvtx.range_push(torch.cuda.get_device_properties(0).name)
    return x.to(torch.cuda.current_device())


def demanding_a_gpu(x):
    assert torch.cuda.is_available()
    if not x.is_cuda:
        raise ValueError
    assert x.device.type == "cuda"
    if x.device.type != "cuda":
        raise ValueError
    return x.to(x.device)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(),
        lambda x: x.pin_memory().cuda(0, non_blocking=True),
        lambda x: x.to("cuda:1", torch.float32),
        lambda x: x.to(device=torch.device("cuda")),
        lambda x: x.to(torch.device(0)),
        lambda x: x + torch.zeros(3, device=0),
        lambda x: x + torch.tensor([0.0], device="cuda") + x.new_zeros(3, device="cuda"),
        lambda x: x + 0 * torch.randn(3, device="cuda", generator=torch.Generator(device="cuda")),
        lambda x: x.type(torch.cuda.FloatTensor).type("torch.cuda.FloatTensor"),
        lambda x: x + torch.cuda.FloatTensor(3).fill_(0),
        lambda x: nn.PReLU(init=1.0, device="cuda").cuda().to("cuda").to(0)(x),
        in_default_device,
        with_streams_and_events,
        demanding_a_gpu,
    ],
)
def test_tensors_stay_on_the_cpu(move):
    x = torch.tensor([-1.0, 0.5, 2.0])
    with cpu_as_gpu():
        assert torch.equal(move(x), x)
    report = fxlint.check(lambda x: move(x).exp(), (x,))
    assert "exp-overflow" in [each.rule for each in report.shown]
    assert "the CPU in place of CUDA" in report.assumptions


def test_code_with_a_fallback_takes_it_and_assumes_nothing():
    def model(x):
        return x.exp() if x.is_cuda or torch.cuda.is_available() else x

    report = fxlint.check(model, (torch.randn(3),))
    assert not report.findings
    assert not [each for each in report.assumptions if "CUDA" in each]


def test_a_table_that_a_library_fills_meanwhile_still_knows_the_originals():
    with cpu_as_gpu():
        table = {torch.cuda.is_available, torch.cuda.synchronize, torch.Generator}
    assert table == {torch.cuda.is_available, torch.cuda.synchronize, torch.Generator}


def test_everything_is_undone():
    def state():
        patched = (builtins.__import__, torch.save, torch.load, torch.autocast.__init__, torch.Generator)
        return [*map(id, (*patched, *vars(torch.cuda).values())), torch.is_autocast_enabled("cuda")]

    before = state()
    with environment(), torch.autocast("cuda"):
        import flash_attn
    assert state() == before
    with pytest.raises((AssertionError, RuntimeError)):
        torch.zeros(1).cuda()
    with pytest.raises(ModuleNotFoundError):
        import flash_attn  # noqa: F401
    with torch.autocast("cpu"):
        assert torch.ones(2, dtype=torch.bfloat16).exp().dtype is torch.bfloat16


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("block", "dtype"),
    [
        (lambda: torch.autocast("cuda"), torch.float16),
        (lambda: torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (lambda: torch.cuda.amp.autocast(), torch.float16),
    ],
)
def test_autocast_follows_the_policy_of_cuda(block, dtype):
    def dtypes(x):
        product = x @ x
        with torch.autocast("cuda", enabled=False):
            exact = x @ x
        return product.dtype, product.softmax(-1).dtype, exact.dtype, torch.is_autocast_enabled()

    with cpu_as_gpu():
        assert block()(dtypes)(torch.ones(2, 2)) == (dtype, torch.float32, torch.float32, True)
        assert dtypes(torch.ones(2, 2)) == (torch.float32, torch.float32, torch.float32, False)


def test_a_fault_inside_the_programs_own_autocast_is_found_through_checkpointing():
    layer = nn.Linear(4, 4)

    def model(x):
        with torch.autocast("cuda"):
            scores = checkpoint(lambda x: layer(layer(x).softmax(-1)), x, use_reentrant=False)
            return scores * scores

    report = fxlint.check(model, (torch.randn(2, 4),))
    assert (report.status, [each.rule for each in report.shown]) == ("complete", ["half-overflow"])
    assert "CUDA's autocast policy on the CPU" in report.assumptions


def test_a_custom_function_gets_its_inputs_cast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with cpu_as_gpu(), torch.autocast("cuda"):
        assert Square.apply(torch.ones(2, 2).half()).dtype is torch.float32


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_decorator_that_torch_turned_off_before_the_check_means_what_it_says():
    @torch.autocast("cuda")
    def on(x):
        return x @ x

    @torch.autocast("cuda", enabled=False)
    def off(x):
        return x @ x

    x = torch.tensor([[-1.0, 2.0], [3.0, 0.5]])
    assert warnings_in(on, x) == ["half-overflow"]
    assert warnings_in(off, x) == warnings_in(off, x, autocast="float16") == []
    unreadable = torch.autocast("cuda")(torch.matmul)
    assert "before the check is off" in fxlint.check(unreadable, (x, x)).assumptions[-1]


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
