import math

import pytest
import torch

from fxlint.domain.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, PYTHON_INT, dtype_named
from fxlint.domain.hazards import Hazard
from tests.ops.harness import assert_sound
from tests.ops.placement import (
    DTYPES,
    N,
    apply,
    assert_keeps_constants,
    between,
    constant,
    ends,
    hazards,
    positions_below,
    proposed,
    sample,
    traced,
)

FLOATS = [dtype for dtype in DTYPES if dtype.is_floating_point]
WINDOWS = [
    torch.hann_window,
    torch.hamming_window,
    torch.bartlett_window,
    torch.blackman_window,
    torch.kaiser_window,
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_fills_are_exact(dtype):
    def fills(x):
        return (
            x.new_zeros(2),
            torch.ones_like(x),
            x.new_full((2,), 1.0),
            x.clone().zero_(),
            torch.eye(2, 3, dtype=dtype),
        )

    assert_sound(fills, sample(3, dtype=dtype).detach(), rounds=2)
    assert_keeps_constants(fills, sample(3, dtype=dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int32])
@pytest.mark.parametrize("span", [(0, 7, 1), (5, -9, -2), (0, 5000, 1), (-9000, 60_000, 1), (-4, 900, 7)])
def test_whole_sequences_are_sound(span, dtype):
    assert_sound(
        lambda: (torch.arange(*span, dtype=dtype), torch.linspace(*span[:2], 77, dtype=dtype)), rounds=1
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("span", [(0.0, 1.0), (0.1, -3.3), (-1e-6, 1e-6), (1000.5, 1003.0), (-4.0, 4.0)])
@pytest.mark.parametrize("count", [1, 2, 101, 3000])
def test_fractional_sequences_are_sound(span, count, dtype):
    def sequences():
        steps = torch.arange(*span, (span[1] - span[0]) / count, dtype=dtype)
        return (
            steps,
            torch.linspace(*span, count, dtype=dtype),
            torch.logspace(*span, count, 1.01, dtype=dtype),
        )

    assert_sound(sequences, rounds=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("window", WINDOWS)
def test_windows_are_sound(window, dtype):
    assert_sound(lambda: [window(n, n % 2 == 0, dtype=dtype) for n in (1, 2, 33, 400, 70_000)], rounds=1)


def test_sequences_keep_constants():
    def sequences():
        spaced = (
            torch.arange(3, 9),
            torch.arange(0, 1, 0.1),
            torch.linspace(-1, 1, 5),
            torch.logspace(0, 2, 3),
        )
        return (
            *spaced,
            torch.tril_indices(3, 4, 1),
            torch.triu_indices(4, 3),
            *(window(8) for window in WINDOWS),
        )

    assert_keeps_constants(sequences)


def test_a_symbolic_arange_has_symbolic_bounds():
    _, up = apply("arange", traced(N), shape=(N,), dtype=INT64)
    _, down = apply("arange", traced(N), 0, -1, shape=(N,), dtype=INT64)
    assert (up.symbolic, ends(up)) == ((0, N - 1), (0, 99_999))
    assert (down.symbolic, ends(down)) == ((1, N), (1, 100_000))


@pytest.mark.parametrize(
    ("dtype", "hazard"), [(BFLOAT16, Hazard.INEXACT), (dtype_named("int16"), Hazard.WRAP)]
)
def test_positions_that_the_dtype_cannot_hold_are_flagged(dtype, hazard):
    (flag,) = apply("arange", traced(N), shape=(N,), dtype=dtype)[0].flags
    assert (flag.hazard, flag.symbolic_reach) == (hazard, N - 1)
    assert not apply("arange", 256, shape=(256,), dtype=dtype)[0].flags


def test_a_large_identity_names_its_two_values():
    assert proposed(apply("eye", traced(N), shape=(N, N))[0]) == [(0, (0, 1)), (1, (0, 1))]


def test_empty_memory_is_nan_outside_proofs():
    call, likely = apply("empty", [3], shape=(3,), proving=False)
    assert (hazards(call), call.flags[0].certain, likely.is_only(math.nan)) == (
        [Hazard.UNINITIALIZED],
        True,
        True,
    )
    assert ends(apply("empty", [3], shape=(3,))[1]) == (FLOAT32.min, FLOAT32.max)


def test_an_item_keeps_its_bounds():
    _, number = apply("_local_scalar_dense", positions_below(N, (1,)), shape=(), dtype=PYTHON_INT)
    assert number.symbolic == (0, N - 1)
    assert apply("_local_scalar_dense", constant(0.5), shape=(), dtype=FLOAT64)[1].value == 0.5


@pytest.mark.parametrize("dtype", FLOATS)
def test_generators_stay_within_their_bounds(dtype):
    def draw(x):
        def blank():
            return x.new_zeros(50_000)

        return (
            torch.rand_like(blank()),
            torch.randn_like(blank()),
            blank().uniform_(-0.3, 7.1),
            blank().normal_(3, 0.1),
            blank().exponential_(3),
            blank().geometric_(0.2),
            blank().cauchy_(),
            blank().log_normal_(),
            blank().random_(),
            blank().random_(5),
            blank().random_(-3, 3),
            blank().bernoulli_(0.3),
            torch.randint_like(x, 2, 9),
            torch.randperm(200, dtype=dtype),
            torch.normal(x, 2.0),
            *torch.native_dropout(x, 0.3, True),
            torch.native_dropout(x, 1.0, True)[0],
        )

    assert_sound(draw, sample(40, dtype=dtype), rounds=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distributions_stay_within_their_bounds(dtype):
    rates = torch.tensor([0, 1e-6, 0.3, 1, 7, 1e6], dtype=dtype).repeat(500)

    def draw():
        chances = rates.clamp(max=1)
        return (
            torch.poisson(rates),
            torch._standard_gamma(rates),
            torch._sample_dirichlet(rates.view(-1, 3)),
            torch.binomial(rates.ceil(), chances.flip(0)),
            torch.bernoulli(chances),
            torch.multinomial(rates, 9),
        )

    assert_sound(draw, rounds=1)


def test_rand_can_be_0_but_not_1():
    call, result = apply("rand", [N, 2], shape=(N, 2), dtype=FLOAT16)
    assert (ends(result), proposed(call)) == ((0, 1 - 2**-11), [(0, (0, 1))])


def test_likely_normals_stay_within_six_deviations():
    assert ends(apply("normal", between(0, 0, (N,)), 1.0, 0.5, shape=(N,), proving=False)[1]) == (-2, 4)


def test_random_positions_have_symbolic_bounds():
    assert apply("randint", traced(N), [4], shape=(4,), dtype=INT64)[1].symbolic == (0, N - 1)
    assert apply("randperm", traced(N), shape=(N,), dtype=INT64)[1].symbolic == (0, N - 1)


def test_dropout_scales_or_zeroes():
    results = [(FLOAT32, (N,)), (BOOL, (N,))]
    call, (kept, mask) = apply(
        "native_dropout", between(1, 2, (N,)), 0.5, True, results=results, proving=False
    )
    assert (ends(kept), ends(mask), proposed(call)) == ((0, 4), (0, 1), [(0, (0,))])
