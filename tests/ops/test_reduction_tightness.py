"""What the reductions and softmax say exactly: ranges, hazards and special values."""

import math

import numpy as np
import pytest
import torch

from fxlint.domain.dtypes import FLOAT32
from tests.ops.models import N, constant, hazards, run, span

aten = torch.ops.aten
INF = np.inf
both_ways = pytest.mark.parametrize("proving", [False, True])


def bounds(x):
    return x.min, x.max


def masked(lo, hi, always, dtype="float32"):
    """Logits that are -inf, and nothing else, where `always` is set."""
    always = np.array(always, dtype=bool)
    return span(np.where(always, INF, lo), np.where(always, -INF, hi), always.shape, dtype, ninf=always)


@both_ways
def test_a_count_is_exact(proving):
    _, count = run(aten.sum.default, span(0, 1, (30, 100), whole=True), proving=proving)
    assert bounds(count) == (0, 3000)
    assert count.whole


@both_ways
def test_sums_go_position_by_position(proving):
    _, rows = run(aten.sum.dim_IntList, constant(np.tril(np.ones((4, 4)))), [1], proving=proving)
    assert rows.is_constant
    assert rows.values.tolist() == [1, 2, 3, 4]


def test_a_power_sum_is_a_norm_without_its_root():
    _, squares = run(aten.linalg__powsum.default, span(-3, 2, (5, 4)), 2, [1])
    assert bounds(squares) == (0, 36)
    _, cubes = run(aten.linalg__powsum.default, constant([[1, -2], [3, 0]]), 3, [1])
    assert cubes.values.tolist() == [9, 27]
    call, _ = run(aten.linalg__powsum.default, span(-100, 100, (8,), "float16"))
    assert hazards(call) == {"OVERFLOW": False}


def test_a_sum_of_positive_terms_stays_positive_however_long():
    _, summed = run(aten.sum.default, span(1e-8, 1, (N,)), proving=True, n=(1, 1 << 40))
    assert summed.min >= np.float32(1e-8)


def test_a_count_is_bounded_by_its_size_and_can_wrap():
    _, count = run(aten.sum.default, span(0, 1, (N,), "bool"), proving=True)
    assert count.symbolic == (0, N)
    call, _ = run(aten.sum.default, span(0, 1, (N,), "bool"), dtype=torch.int8)
    assert hazards(call) == {"WRAP": False}
    assert call.flags[0].symbolic_reach == N


def test_opposite_infinities_are_invalid():
    call, summed = run(aten.sum.default, constant([INF, 1, -INF]))
    assert hazards(call) == {"INVALID": True}
    assert summed.is_only(np.nan)
    call, summed = run(aten.sum.default, constant([INF, 1, INF]))
    assert not call.flags
    assert summed.is_only(INF)


@both_ways
def test_a_half_sum_overflows_where_the_mean_does_not(proving):
    x = span(0, 1000, (100,), "float16")
    assert hazards(run(aten.sum.default, x, proving=proving)[0]) == {"OVERFLOW": False}
    call, mean = run(aten.mean.default, x, proving=proving)
    assert not call.flags
    assert bounds(mean) == (0, 1000)


def test_the_mean_of_probabilities_is_a_probability():
    assert bounds(run(aten.mean.default, span(0, 1, (1000, 77)), proving=True)[1]) == (0, 1)


@pytest.mark.parametrize(
    ("func", "n", "certain", "limit", "raises"),
    [
        (aten.mean.default, (0, 9), False, 1, False),
        (aten.mean.default, (0, 0), True, 1, False),
        (aten.max.default, (0, 9), False, 1, True),
        (aten.argmin.default, (0, 0), True, 1, True),
        (aten.var.correction, (1, 9), False, 2, False),
        (aten.std.correction, (1, 1), True, 2, False),
    ],
)
def test_too_few_elements(func, n, certain, limit, raises):
    call, result = run(func, span(-1, 1, (N,)), n=n)
    assert hazards(call) == {"EMPTY": certain}
    assert (call.flags[0].limit, call.flags[0].raises) == (limit, raises)
    if certain and not raises:
        assert result.is_only(np.nan)
    assert not run(func, span(-1, 1, (N,)), n=(limit, 9))[0].flags


@pytest.mark.parametrize("func", [aten.var.correction, aten.std.correction])
def test_equal_values_have_no_spread(func):
    assert run(func, span(0.1, 0.1, (N,)), n=(2, 99))[1].value == 0
    rows = run(func, constant([[0.1, 0.1, 0.1], [1, 2, 3]]), [1])[1]
    assert rows.values.tolist() == [0, 1]


def test_variance_is_at_most_that_of_the_two_ends():
    _, variance = run(aten.var.correction, span(-2, 2, (100,)), correction=0, proving=True)
    assert variance.is_finite
    assert bounds(variance) == (0, pytest.approx(4, rel=1e-3))


@pytest.mark.parametrize(("order", "expected"), [(2, 5), (1, 7), (0, 2), (INF, 4), (-INF, 0), (-1, 0)])
def test_norms_of_a_constant(order, expected):
    call, norm = run(aten.linalg_vector_norm.default, constant([3.0, 0, -4]), order)
    assert norm.value == expected
    assert not call.flags


def test_the_norm_of_tiny_values_underflows():
    assert run(aten.linalg_vector_norm.default, span(1e-30, 1e-30))[1].value == 0
    assert run(aten.linalg_vector_norm.default, span(1e-10, 1), proving=True)[1].min > 0


def test_products():
    assert run(aten.prod.default, constant([2.0, -3, 4]))[1].value == -24
    assert bounds(run(aten.prod.default, span(-2, 3, (3,), "int64"))[1]) == (-27, 27)
    assert hazards(run(aten.prod.default, span(1, 10, (50,)), may_overflow=False)[0]) == {"OVERFLOW": False}
    assert hazards(run(aten.prod.default, span(10, 10, (19,), "int64"))[0]) == {"WRAP": True}
    call, product = run(aten.prod.default, span(0.1, 1, (100,)), proving=True)
    assert bounds(product) == (0, 1)
    assert [proposal.value for proposal in call.proposals] == [0]
    assert not run(aten.prod.default, span(0.1, 1, (10,)))[0].proposals


@both_ways
def test_running_totals_go_position_by_position(proving):
    _, positions = run(aten.cumsum.default, span(1, 1, (2, 4), whole=True), 1, proving=proving)
    assert positions.values.tolist() == [1, 2, 3, 4]
    _, powers = run(aten.cumprod.default, span(2, 2, (4,), "int64"), 0, proving=proving)
    assert powers.values.tolist() == [2, 4, 8, 16]
    _, (peaks, _) = run(aten.cummax.default, constant([1.0, 3, 2]), 0, proving=proving)
    assert peaks.values.tolist() == [1, 3, 3]


def test_running_counts():
    assert run(aten.cumsum.default, span(0, 1, (N,), "bool"), 0)[1].symbolic == (0, N)
    call, _ = run(aten.cumsum.default, span(0, 1, (300,), "bfloat16", whole=True), 0)
    assert hazards(call) == {"INEXACT": False}


def test_extremes_pass_over_masked_positions():
    _, peak = run(aten.amax.default, masked(-1, 2, [0, 1, 1]), [0], proving=True)
    assert peak.is_finite
    assert bounds(peak) == (-1, 2)
    _, (values, _) = run(aten.topk.default, masked(-1, 2, [0, 1, 0, 1]), 3, proving=True)
    assert values.is_only(-INF).tolist() == [False, False, True]
    assert values.ninf.tolist() == [False, False, True]


def test_indices_stay_on_their_axis():
    _, place = run(aten.argmax.default, span(-1, 1, (3, N)), 1)
    assert (bounds(place), place.symbolic) == ((0, 999), (0, N - 1))
    assert run(aten.argmax.default, span(0, 0, (3, 5)), 1)[1].value == 0


def test_any_and_all():
    causal = constant(np.tril(np.ones((3, 3), dtype=np.int64)), "bool")
    assert run(aten.any.dim, causal, 1)[1].value == 1
    assert run(aten.all.dim, causal, 1)[1].values.tolist() == [0, 0, 1]
    assert bounds(run(aten.any.default, span(1, 1, (N,), "bool"), n=(0, 5))[1]) == (0, 1)


@both_ways
def test_a_masked_logit_gets_exactly_nothing(proving):
    logits = masked(-5, 5, [[0, 1, 1], [0, 0, 1]])
    call, shares = run(aten._softmax.default, logits, 1, False, proving=proving)
    assert not call.flags
    assert not call.proposals
    assert shares.is_finite
    assert shares.is_only(0).tolist() == [[False, True, True], [False, False, True]]
    assert shares.is_only(1)[0, 0]
    _, logs = run(aten._log_softmax.default, logits, 1, False, proving=proving)
    assert (logs.is_only(-INF) == shares.is_only(0)).all()
    assert logs.is_only(0)[0, 0]


def test_a_row_of_nothing_but_masks():
    call, shares = run(aten._softmax.default, masked(-5, 5, [[1, 1], [0, 1]]), 1, False)
    assert hazards(call) == {"ALL_MASKED": True}
    assert shares.is_only(np.nan).tolist() == [[True, True], [False, False]]
    assert hazards(run(aten._softmax.default, span(-5, 5, ninf=True), 0, False)[0]) == {"ALL_MASKED": False}
    call, shares = run(aten._safe_softmax.default, masked(-5, 5, [1, 1]), 0)
    assert not call.flags
    assert shares.value == 0


def test_an_infinite_logit_is_invalid():
    call, shares = run(aten._softmax.default, constant([1, INF]), 0, False)
    assert hazards(call) == {"INVALID": True}
    assert shares.is_only(np.nan)


def test_bounded_logits_keep_every_share_away_from_the_ends():
    _, shares = run(aten._softmax.default, span(-1, 1, (10,)), 0, False, proving=True)
    assert bounds(shares) == pytest.approx((1 / (1 + 9 * math.exp(2)), 1 / (1 + 9 * math.exp(-2))), rel=1e-4)


def test_a_row_of_the_least_float_is_uniform():
    assert run(aten._softmax.default, span(FLOAT32.min, FLOAT32.min), 0, False)[1].value == 0.25


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 104), ("float16", 18), ("bfloat16", 93)])
def test_softmax_names_the_gap_at_which_it_underflows(dtype, gap):
    call, _ = run(aten._softmax.default, span(-100, 100, (2, 8), dtype), -1, False)
    zero, one = call.proposals
    assert zero.text == f"softmax gives exactly 0 once a logit trails the largest by {gap}"
    assert (zero.value, zero.unfillable, one.value, one.unfillable) == (0, (1,), 1, (1,))
    trailing = torch.tensor([[0, -gap], [0, 1 - gap]], dtype=getattr(torch, dtype)).softmax(1)[:, 1]
    assert (trailing == 0).tolist() == [True, False]


def test_log_softmax_overflows_only_with_the_spread_of_its_logits():
    assert run(aten._log_softmax.default, span(FLOAT32.min, 1000), 0, False, proving=True)[1].is_finite
    call, _ = run(aten._log_softmax.default, span(-6e4, 6e4, dtype="float16"), 0, False, proving=True)
    assert hazards(call) == {"OVERFLOW": False}


def test_logsumexp_stays_near_the_largest_value():
    _, result = run(aten.logsumexp.default, span(-1000, 1000, (8,)), [0], proving=True)
    assert result.is_finite
    assert bounds(result) == pytest.approx((math.log(8) - 1000, math.log(8) + 1000), abs=1e-3)
    assert run(aten.logsumexp.default, constant([-INF, 3]), [0])[1].value == 3
    assert run(aten.logsumexp.default, constant([-INF, -INF]), [0])[1].is_only(-INF)
