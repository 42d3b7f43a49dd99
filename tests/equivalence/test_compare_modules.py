"""Comparing modules: shared weights, buffers, state and dropout."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxlint import compare
from fxlint.errors import FxlintError


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def quick(f, g, *args, **options):
    return compare(f, g, args, edges=False, **options)


class Norm(nn.Module):
    def __init__(self, adds_shift=True):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))
        self.adds_shift = adds_shift

    def forward(self, x):
        x = (x - x.mean(-1, keepdim=True)) * (x.var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt()
        return x * self.gain + self.shift if self.adds_shift else x * self.gain


class BatchNorm(nn.BatchNorm1d):
    unbiased = True

    def forward(self, x):
        with torch.no_grad():
            self.running_mean.lerp_(x.mean(0), 0.1)
            self.running_var = self.running_var.lerp(x.var(0, unbiased=self.unbiased), 0.1)
        return (x - x.mean(0)) / (x.var(0, unbiased=False) + self.eps).sqrt() * self.weight + self.bias


class Table(nn.Module):
    def __init__(self, step=0.1, stored=True):
        super().__init__()
        self.linear, self.step = nn.Linear(8, 8), step
        self.register_buffer("table", (torch.arange(8) * step).exp() if stored else None)

    def forward(self, x):
        table = (torch.arange(8) * self.step).exp().to(x.dtype) if self.table is None else self.table
        return self.linear(x) * table


def test_weights_are_shared_by_name_on_copies():
    f, g = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(2))
    before = copy.deepcopy([f.state_dict(), g.state_dict()])
    result = quick(f, g, torch.randn(4, 8))
    assert (result.equivalent, result.gradients) == (True, 4)
    assert result.notes == ("`g` took 4 parameters and 2 running statistics from `f`, by name",)
    torch.testing.assert_close([f.state_dict(), g.state_dict()], before, rtol=0, atol=0)
    assert f.training
    assert f[0].weight.grad is None


def test_weights_are_shared_by_order_and_shape():
    result = quick(Norm(), nn.LayerNorm(8), torch.randn(4, 8), dtype="fp16")
    assert result.equivalent
    assert "by order and shape: `gain` as `weight`, `shift` as `bias`" in result.notes[0]


def test_a_fresh_bias_does_not_hide_that_it_is_unused():
    f, g = Norm(adds_shift=False).requires_grad_(False), nn.LayerNorm(8).requires_grad_(False)
    assert "constant weights have moved" in quick(f, g, torch.randn(4, 8)).differences[0].when


def test_weights_that_do_not_match_are_refused():
    with pytest.raises(FxlintError, match=r"only `f` has `bias \[8\]`\nhelp: .* share_weights=False"):
        quick(nn.Linear(8, 8), nn.Linear(8, 8, bias=False), torch.randn(4, 8))


def test_each_can_keep_its_own_weights():
    whole, halves = nn.Linear(8, 4), nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)])

    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.halves = halves

        def forward(self, x):
            return torch.cat([half(x) for half in self.halves], -1)

    result = quick(whole, Split(), torch.randn(4, 8), share_weights=False)
    assert not result.equivalent
    assert "kept its own weights" in str(result)
    whole.weight.data, whole.bias.data = (
        torch.cat([getattr(h, name).data for h in halves]) for name in ("weight", "bias")
    )
    assert quick(whole, Split(), torch.randn(4, 8), share_weights=False).equivalent


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_a_module_and_a_function_of_its_weights(dtype):
    layer = nn.Linear(8, 8)
    if dtype:
        with pytest.raises(FxlintError, match="cast it yourself"):
            quick(layer, lambda x: x @ layer.weight.t() + layer.bias, torch.randn(4, 8), dtype=dtype)
        return
    result = quick(layer, lambda x: x @ layer.weight.t() + layer.bias, torch.randn(4, 8))
    assert (result.equivalent, result.gradients) == (True, 2)


def test_a_wrong_table_is_not_shared_away():
    result = quick(Table(), Table(0.2), torch.randn(4, 8))
    assert not result.equivalent
    assert "other values in `table`" in str(result)


def test_a_table_is_read_as_it_was_before_the_cast():
    assert quick(Table(), Table(stored=False), torch.randn(4, 8), dtype="bf16").equivalent
    assert not quick(Table(0.10001), Table(stored=False), torch.randn(4, 8), dtype="bf16").equivalent


def test_running_statistics_are_compared():
    f, x = BatchNorm(8), torch.randn(16, 8)
    assert quick(f, nn.BatchNorm1d(8), x).equivalent
    f.unbiased = False
    (difference,) = quick(f, nn.BatchNorm1d(8), x).differences
    assert difference.message.startswith("the updated `running_var` differs")


def test_dropout_in_one_is_refused_unless_in_eval_mode():
    f, g = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(FxlintError, match="eval=True turns"):
        quick(f, g, torch.randn(4, 8))
    assert quick(f, g, torch.randn(4, 8), eval=True).equivalent
    assert f[1].training


def test_a_fused_recurrent_layer_against_its_cell():
    class Unrolled(nn.LSTMCell):
        def forward(self, x):
            state = None
            for step in x:
                state = super().forward(step, state)
            return state[0]

    class Fused(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][-1]

    result = quick(Fused(4, 6), Unrolled(4, 6), torch.randn(3, 2, 4))
    assert result.equivalent
    assert not result.unchecked


def test_autocast_shows_in_the_error_and_not_in_the_verdict():
    result = quick(lambda x, w: x @ w.t(), F.linear, torch.randn(4, 8), torch.randn(3, 8), autocast="bf16")
    assert result.equivalent
    assert result.accuracy[0].dtype == "bfloat16"
    assert result.accuracy[0].error > 1e-3


def test_an_exported_program_brings_its_example():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    assert compare(torch.export.export(model, (torch.randn(4, 8),)), model, edges=False).equivalent


def test_a_module_takes_the_weights_of_one_that_a_function_refers_to():
    inner, other = nn.Linear(8, 8), nn.Linear(8, 8)
    before = copy.deepcopy([inner.state_dict(), other.state_dict()])
    assert quick(other, lambda x: inner(x), torch.randn(4, 8)).equivalent
    assert quick(lambda x: inner(x), other, torch.randn(4, 8)).equivalent
    torch.testing.assert_close([inner.state_dict(), other.state_dict()], before, rtol=0, atol=0)


def test_the_state_of_spectral_norm_is_shared():
    f, g = (nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)) for _ in range(2))
    assert quick(f, g, torch.randn(4, 8)).equivalent


def test_a_fast_path_that_both_take_is_listed_and_is_no_difference():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)
    padding = {"src_key_padding_mask": torch.tensor([[False, False, True], [False] * 3])}
    result = compare(model, model, torch.randn(2, 3, 8), padding, edges=False)
    assert result.equivalent
    assert result.unchecked[0].detail.startswith("a fast path")
