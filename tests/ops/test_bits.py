import itertools

import pytest
import torch

from fxlint.domain.dtypes import INT64, dtype_named
from fxlint.domain.hazards import Hazard
from tests.ops.harness import escapes
from tests.ops.placement import (
    N,
    apply,
    assert_keeps_constants,
    assert_sound_when_partly_known,
    between,
    ends,
    positions_below,
    sample,
)

BINARY = [
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "gcd",
    "lcm",
]
ENDS = {torch.int8: [-128, -9, -1, 0, 1, 6, 8, 127], torch.uint8: [0, 1, 6, 8, 255]}


@pytest.mark.parametrize("dtype", ENDS)
@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_intervals_is_sound(name, dtype):
    intervals, small = list(itertools.combinations_with_replacement(ENDS[dtype], 2)), dtype_named(dtype)
    for a, b in itertools.product(intervals, intervals):
        left, right = (torch.arange(lo, hi + 1).to(dtype) for lo, hi in (a, b))
        _, claim = apply(name, between(*a, (1,), small), between(*b, (1,), small), shape=(1,), dtype=small)
        assert escapes(getattr(torch, name)(left[:, None], right), claim) is None, (a, b)


@pytest.mark.parametrize("name", BINARY)
def test_bounds_that_vary_are_sound_and_keep_constants(name):
    x, y = sample(4, 5, dtype=torch.int64), sample(5, dtype=torch.int64, seed=1).abs()
    assert_sound_when_partly_known(lambda x, y: getattr(torch, name)(~x, y), x * (1 << 58), y)
    assert_keeps_constants(lambda x, y: getattr(torch, name)(~x, y), x, y)


def test_masks_are_sound_and_keep_constants():
    def logic(a, b):
        return a & b, a | b, a ^ b, ~a, a & True

    masks = sample(4, 5, dtype=torch.bool), sample(5, dtype=torch.bool, seed=1)
    assert_sound_when_partly_known(logic, *masks)
    assert_keeps_constants(logic, *masks)


def test_a_bit_mask_bounds_anything():
    anything = between(INT64.min, INT64.max, (4,), INT64)
    assert ends(apply("bitwise_and", anything, 255, shape=(4,), dtype=INT64)[1]) == (0, 255)


def test_a_left_shift_keeps_symbolic_bounds_until_it_wraps():
    ids = positions_below(N, (4,))
    assert apply("__lshift__", ids, 4, shape=(4,), dtype=INT64)[1].symbolic == (0, 16 * N - 16)
    (flag,) = apply("__lshift__", ids, 48, shape=(4,), dtype=INT64)[0].flags
    assert (flag.hazard, flag.symbolic_reach) == (Hazard.WRAP, 2**48 * N - 2**48)
