"""Branches, state over many steps, named sizes and other dtypes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from tests.checking import line_of, only_warning, proven, warnings_in

torch.manual_seed(0)
X = torch.randn(4, 6)


def rarely_divides(x):
    if x.max() > 100:
        return x / x.sum(0)
    return x


def test_the_side_that_the_example_skips_is_analysed():
    finding = only_warning(lambda x, y: x / y if x.max() > 100 else x, X, X + 1)
    assert finding.rule == "div-by-zero"
    assert "the example does not come this way" in finding.notes[0]


def test_outputs_cover_every_side():
    assert proven(lambda x: x.sigmoid() if x.sum() > 0 else x.sigmoid() + 2, X) == fxlint.Bounds(0, 3)


def test_a_side_that_is_proven_unreachable_is_left_out():
    assert warnings_in(lambda x: 1 / x if x.sigmoid().max() > 2 else x, X) == []


def test_sides_past_the_budget_are_unchecked():
    report = fxlint.check(rarely_divides, (X,), max_paths=0)
    assert [(gap.kind, gap.line) for gap in report.unchecked] == [("branch", line_of(rarely_divides, "if"))]
    assert report.outputs[0].nan


def test_a_side_that_cannot_run_on_the_example_is_unchecked():
    report = fxlint.check(lambda x: x[x > 100].max() if x.max() > 100 else x.max(), (X,))
    assert [gap.kind for gap in report.unchecked] == ["branch"]


def test_a_loop_on_a_tensor_ends():
    def halve(x):
        while x.abs().max() > 0.1:
            x = x / 2
        return x

    report = fxlint.check(halve, (X,))
    assert report.shown == ()
    # Not every number of rounds was seen, so no range is claimed.
    assert report.outputs[0].max is None


class Stateful(nn.Module):
    def __init__(self, start, update, read):
        super().__init__()
        self.register_buffer("state", start)
        self.update, self.read = update, read

    def forward(self, x):
        result = self.read(self.state.clone(), x)
        with torch.no_grad():
            self.state.copy_(self.update(self.state, x))
        return result


def usage(state, x):
    return 0.9 * state + 0.1 * (x > 0).float().sum(0)


@pytest.mark.parametrize(
    ("start", "update", "read", "expected"),
    [
        (torch.ones(6), lambda state, x: state, lambda state, x: x / state, []),
        (torch.ones(6), usage, lambda state, x: x / state, ["div-by-zero"]),
        (torch.ones(6), usage, lambda state, x: x / (state + 1e-5), []),
        (torch.ones(6), lambda state, x: x.mean(0), lambda state, x: x * state.sqrt(), ["domain"]),
        (
            torch.ones(6),
            lambda state, x: 0.9 * state + 0.1 * x.var(0, correction=0),
            lambda state, x: x * state.sqrt(),
            [],
        ),
        (torch.tensor(0), lambda state, x: (state + 1) % 4, lambda state, x: x[state], []),
        (torch.tensor(0), lambda state, x: state + 1, lambda state, x: x[state], ["index-out-of-bounds"]),
        (
            torch.tensor(0, dtype=torch.int16),
            lambda state, x: state + 1,
            lambda state, x: x,
            ["int-overflow"],
        ),
        (torch.zeros(6).bfloat16(), lambda state, x: state + 1, lambda state, x: x, ["lossy-accumulation"]),
        (
            torch.zeros(6).bfloat16(),
            lambda state, x: state.lerp(x[0].bfloat16(), 1e-3),
            lambda state, x: x,
            ["lossy-accumulation"],
        ),
        (
            torch.zeros(6).bfloat16(),
            lambda state, x: state.lerp(x[0].bfloat16(), 0.1),
            lambda state, x: x,
            [],
        ),
    ],
)
def test_a_buffer_is_analysed_for_later_steps(start, update, read, expected):
    assert warnings_in(Stateful(start, update, read), X) == expected


def test_the_proof_for_a_buffer_covers_every_step():
    ring = Stateful(torch.tensor(0), lambda state, x: (state + 1) % 4, lambda state, x: state)
    assert proven(ring, X) == fxlint.Bounds(0, 3)
    doubling = Stateful(torch.ones(()), lambda state, x: state * 2, lambda state, x: state)
    assert proven(doubling, X, assume_no_overflow=False).inf


def flat_index(x):
    n = x.shape[0]
    positions = torch.arange(n, dtype=torch.int32)
    return positions[:, None] * n + positions


def twice_each(x):
    slot = torch.cat([torch.arange(len(x)), torch.arange(len(x))])
    return x / torch.zeros_like(x).index_add(0, slot, torch.ones_like(x)[slot])


def sized(high):
    return {"inputs": ["x=float32[N,6]"], "dims": {"N": (1, high)}}


def test_the_size_from_which_an_index_wraps_is_solved():
    assert "wraps from N = 46,341" in only_warning(flat_index, torch.randn(5, 6), **sized(100_000)).message
    assert warnings_in(flat_index, torch.randn(5, 6), **sized(46_340)) == []
    assert proven(flat_index, torch.randn(5, 6), **sized(100)) == fxlint.Bounds(0, 9999)


def test_a_table_of_positions_runs_out_at_a_size():
    table = nn.Embedding(512, 6)
    finding = only_warning(lambda x: x + table(torch.arange(len(x))), torch.randn(5, 6), **sized(4096))
    assert "N = 513" in finding.message


def test_an_index_that_covers_every_slot_does_so_at_every_size():
    report = fxlint.check(twice_each, (torch.randn(5, 6),), strict=True, **sized(100_000))
    assert (report.status, report.findings) == ("complete", ())


def test_a_size_of_one_is_among_the_sizes():
    assert warnings_in(lambda x: x.sum(0) / (x.shape[0] - 1), torch.randn(5, 6), **sized(64)) == [
        "div-by-zero"
    ]
    assert warnings_in(lambda x: x.var(0), torch.randn(5, 6), **sized(64)) == ["empty-reduction"]


def test_a_size_that_the_program_fixes_is_reported():
    report = fxlint.check(
        lambda x: sum(x[row] for row in range(x.shape[0])), (torch.randn(5, 6),), **sized(64)
    )
    assert [(gap.kind, gap.detail) for gap in report.unchecked] == [
        ("scalar", "the size N is fixed to the example's")
    ]


def test_iterating_over_a_named_size_fixes_it_too():
    report = fxlint.check(lambda x: sum(row.sigmoid() for row in x), (torch.randn(5, 6),), **sized(64))
    assert report.status == "partial"


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x):
        h = self.linear(x)
        return h * (h.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()


def test_dtype_asks_whether_a_model_survives_half_precision():
    assert warnings_in(Normalised(), X) == []
    assert warnings_in(Normalised(), X, dtype="bfloat16") == []
    assert warnings_in(Normalised(), X, dtype="float16") == ["half-overflow"]


def test_autocast_follows_the_gpu_in_running_powers_and_sums_in_float32():
    assert warnings_in(Normalised(), X, autocast="float16") == []
    linear = nn.Linear(6, 6)
    assert warnings_in(lambda x: linear(x) * linear(x + 1), X, autocast="float16") == ["half-overflow"]
    assert warnings_in(lambda x: F.normalize(linear(x)).sum() + linear(x).sum(), X, autocast="float16") == []


def test_a_block_that_turns_cuda_autocast_off_is_respected():
    linear = nn.Linear(6, 6)

    def scores(x):
        h = linear(x)
        with torch.autocast("cuda", enabled=False):
            return (h.float() @ h.float().T).softmax(-1)

    assert warnings_in(scores, X, autocast="float16") == []
    assert warnings_in(lambda x: (linear(x) @ linear(x).T).softmax(-1), X, autocast="float16") == [
        "fp16-attention"
    ]
    with torch.autocast("cpu", torch.bfloat16):
        assert X.bfloat16().exp().dtype is torch.bfloat16
