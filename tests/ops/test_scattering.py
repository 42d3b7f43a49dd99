import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fxlint.domain.dtypes import BOOL, FLOAT16, FLOAT32, INT64, dtype_named
from fxlint.domain.hazards import Hazard
from tests.ops.placement import (
    DTYPES,
    M,
    N,
    apply,
    assert_keeps_constants,
    assert_sound_when_partly_known,
    between,
    constant,
    ends,
    hazards,
    positions_below,
    proposed,
    sample,
)

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce", "ignore:The reduce argument")

ROWS, DISTINCT = torch.tensor([2, 0, 2, 2]), torch.tensor([3, 0, 1])
CORNER = torch.tensor([[0, 3], [0, 1], [2, 3]])
MASK = sample(4, 3, dtype=torch.bool, seed=3)
LENGTHS, OFFSETS = torch.tensor([1, 0, 3]), torch.tensor([0, 1, 1])
WRITES = {
    "scatter": lambda x, y: (x.scatter(0, DISTINCT[:, None], y.detach()), x.scatter(1, ROWS[:, None], 1)),
    "index_copy": lambda x, y: x.index_copy(0, DISTINCT, y[:3]),
    "index_fill": lambda x, y: (x.index_fill(1, -ROWS, 1), x.index_fill(0, ROWS, y[0, 0])),
    "index_put": lambda x, y: (x.index_put((DISTINCT,), y[0]), x.index_put((DISTINCT, -ROWS[:3]), y[1])),
    "mask": lambda x, y: (x.index_put((MASK,), y[0, 0]), x.index_put((MASK,), y[MASK])),
    "mask of rows": lambda x, y: (
        x.index_put((MASK[:, 0],), y[0]),
        x.index_put((MASK[:, 0], ROWS[:1]), y[0, 0]),
    ),
    "put": lambda x, y: x.put(DISTINCT * -3, y[0]),
}
SUMS = {
    "scatter_add": lambda x, y: (
        x.scatter_add(0, CORNER, y.detach()),
        x.scatter_add(0, ROWS[:, None].expand(4, 3), y),
    ),
    "index_add": lambda x, y: (x.index_add(0, ROWS, y), x[:, 0].index_add(0, ROWS, y[:, 0])),
    "index_put": lambda x, y: (x.index_put((ROWS,), y, True), x.index_put((MASK,), y[0, 0], True)),
    "put": lambda x, y: x.put(ROWS, y[:, 0], True),
}


def pair(dtype):
    return sample(4, 3, dtype=dtype), sample(4, 3, dtype=dtype, seed=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
@pytest.mark.parametrize("name", WRITES)
def test_writes_are_sound(name, dtype):
    assert_sound_when_partly_known(WRITES[name], *pair(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SUMS)
def test_sums_are_sound(name, dtype):
    assert_sound_when_partly_known(SUMS[name], *pair(dtype), rounds=6)


@pytest.mark.parametrize("function", [*WRITES.values(), *SUMS.values()])
def test_scatters_keep_constants(function):
    assert_keeps_constants(function, *pair(torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_reductions_are_sound_and_keep_constants(reduce, dtype):
    def scatter(x, y):
        return [x.scatter_reduce(0, CORNER, y[:3, :2], reduce, include_self=flag) for flag in (True, False)]

    assert_sound_when_partly_known(scatter, *pair(dtype), rounds=6)
    if dtype is torch.float32:
        assert_keeps_constants(scatter, *pair(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scaled_sums_segments_and_bags_are_sound(dtype):
    def reduce(x, y):
        segments = [
            torch.segment_reduce(x, how, lengths=LENGTHS) for how in ("sum", "mean", "prod", "max", "min")
        ]
        bags = [F.embedding_bag(ROWS, x, OFFSETS, mode=mode) for mode in ("sum", "mean", "max")]
        weighted = F.embedding_bag(ROWS, x, OFFSETS, mode="sum", per_sample_weights=y[:, 0], padding_idx=0)
        return (
            *segments,
            *bags,
            weighted,
            x.index_add(0, ROWS, y, alpha=-0.3),
            x.index_reduce(0, ROWS, y, "mean"),
        )

    assert_sound_when_partly_known(reduce, *pair(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("step", [1.0, 3.0, 0.1, -1.0])
def test_long_16_bit_sums_are_sound_whether_they_stall_or_not(dtype, step):
    index = torch.zeros(5000, dtype=torch.int64)

    def add_up(start, steps):
        return start.index_add(0, index, steps), start.scatter_add(0, index, steps)

    assert_sound_when_partly_known(
        add_up, torch.zeros(2, dtype=dtype), torch.full((5000,), step, dtype=dtype), rounds=1
    )


def count(index, slots, dtype=FLOAT32, **options):
    start, ones = between(0, 0, (slots,), dtype, whole=True), between(1, 1, index.shape, dtype, whole=True)
    return apply("index_add", start, 0, index, ones, shape=(slots,), dtype=dtype, **options)


def test_a_constant_index_gives_exact_counts():
    call, result = count(constant([0, 1, 2, 0, 1, 2]), 3)
    assert (result.value, call.proposals) == (2, [])


def test_self_loops_reach_every_slot():
    index = between(np.array([0, 0, 0, 1, 2]), np.array([2, 2, 0, 1, 2]), (5,), INT64)
    call, result = count(index, 3)
    assert (ends(result), call.proposals) == ((1, 3), [])


@pytest.mark.parametrize(
    ("index", "text"),
    [
        (between(0, 15, (N,), INT64), "a count in [0, N]: nothing makes the index reach all 16 rows"),
        (between(0, 15, (64,), INT64), "a count in [0, 64]: nothing makes the index reach all 16 rows"),
        (between(0, 15, (8,), INT64), "a count in [0, 8]: 8 indices cannot reach all 16 rows"),
        (constant([3, 3]), "a count in [0, 2]: the index leaves out some of the 16 rows"),
    ],
)
def test_an_empty_slot_is_explained(index, text):
    (proposal,) = count(index, 16)[0].proposals
    assert (proposal.value, proposal.text, proposal.unfillable) == (0, text, (0,))
    assert proposal.segments_of is index


def test_an_empty_slot_of_a_maximum_keeps_its_start():
    start, src = constant(-math.inf, shape=(M, 3)), between(-5, 5, (N, 3))
    call, result = apply("scatter_reduce", start, 0, positions_below(M, (N, 3)), src, "amax", shape=(M, 3))
    assert (ends(result), result.ninf, hazards(call)) == ((-5, 5), True, [])
    assert call.proposals[0].text.startswith("a maximum that stays {value} where nothing arrives")
    assert call.axis_maps[id(src)] == (None, (1,))


def test_an_integer_count_is_bounded_by_the_symbolic_length():
    assert count(between(0, 15, (N,), INT64), 16, INT64)[1].symbolic == (0, N)
    (flag,) = count(between(0, 15, (N,), INT64), 16, dtype_named("int16"))[0].flags
    assert (flag.hazard, flag.symbolic_reach) == (Hazard.WRAP, N)


def test_a_16_bit_count_stalls():
    assert not count(between(0, 15, (2048,), INT64), 16, FLOAT16)[0].flags
    call, result = count(between(0, 15, (N,), INT64), 16, FLOAT16, proving=False)
    (flag,) = call.flags
    assert (flag.hazard, flag.reach, flag.limit, flag.symbolic_reach) == (Hazard.STALL, 100_000, 2048, N)
    assert ends(result) == (0, 2048)


def test_a_sum_of_positive_terms_stays_positive_however_long():
    start, index = constant(1e-6, shape=(4,)), between(0, 3, (1 << 40,), INT64)
    _, result = apply("index_add", start, 0, index, between(0, 1, index.shape), shape=(4,))
    assert result.lo == start.lo


def test_a_mask_with_one_value_is_a_choice():
    mask = between(np.array([1, 0, 0]), np.array([1, 1, 0]), (3,), BOOL)
    _, result = apply("index_put", between(2, 3, (N, 3)), [None, mask], constant(0.0), shape=(N, 3))
    assert ends(result) == ([0, 0, 2], [0, 3, 3])


def test_bins_are_sound_and_keep_constants():
    def bins(x):
        return torch.bincount(ROWS, minlength=5), torch.bincount(ROWS, x[:, 0]), torch.histc(x, 4, -3, 3)

    assert_sound_when_partly_known(bins, sample(4, 3).detach())
    assert_keeps_constants(bins, sample(4, 3))


def test_bincount_rejects_negative_labels_and_can_miss_a_bin():
    call, result = apply("bincount", between(-1, 9, (N,), INT64), None, 10, shape=(10,), dtype=INT64)
    assert (hazards(call), proposed(call), result.symbolic) == ([Hazard.BAD_INDEX], [(0, (0,))], (0, N))


def test_one_hot():
    _, result = apply("fxlint::one_hot", constant([2, 0]), 3, shape=(2, 3), dtype=INT64)
    assert result.values.tolist() == [[0, 0, 1], [1, 0, 0]]
    call, result = apply("fxlint::one_hot", between(1, 3, (N,), INT64), 3, shape=(N, 3), dtype=INT64)
    assert (ends(result), hazards(call)) == ((0, [0, 1, 1]), [Hazard.BAD_INDEX])
    assert proposed(call) == [(0, (1,)), (1, (1,))]


def test_the_mean_of_an_empty_segment_is_flagged():
    def mean(lengths):
        return apply(
            "segment_reduce", between(1, 2, (N,)), "mean", lengths=lengths, shape=(3,), proving=False
        )

    assert hazards(mean(between(0, 9, (3,), INT64))[0]) == [Hazard.EMPTY]
    call, result = mean(between(1, 9, (3,), INT64))
    assert (hazards(call), ends(result), result.is_finite) == ([], (1, 2), True)


def test_the_maximum_of_a_bag_can_pass_over_nan():
    index, offsets = torch.tensor([0, 1, 1, 0]), torch.tensor([0, 2])
    weight = torch.tensor([[1.0], [math.nan]])
    assert_sound_when_partly_known(lambda w: F.embedding_bag(index, w, offsets, mode="max"), weight, rounds=1)
