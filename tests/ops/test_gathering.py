import math

import pytest
import torch
import torch.nn.functional as F

from fxlint.domain.dtypes import BOOL, INT64
from fxlint.domain.hazards import Hazard
from tests.ops.placement import (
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

ROWS, PAIRS = torch.tensor([2, 0, 2]), torch.tensor([[1, -1, 0], [-3, 2, 2]])
MASK = sample(3, 4, dtype=torch.bool, seed=3)
GATHERS = {
    "gather": lambda x: x.gather(1, PAIRS.abs().expand(2, 2, 3)),
    "index_select": lambda x: (x.index_select(1, ROWS), x.index_select(-1, ROWS[0])),
    "take": lambda x: x.take(PAIRS * 7),
    "embedding": lambda x: F.embedding(PAIRS.abs(), x[0], padding_idx=1),
    "adjacent": lambda x: (x[PAIRS], x[:, PAIRS, ROWS], x[ROWS, PAIRS]),
    "apart": lambda x: x[PAIRS, :, ROWS],
    "mask": lambda x: (x[MASK], x[:, MASK[0]], x.masked_select(MASK[..., None])),
    "mask and index": lambda x: x[MASK[:, 0], :, ROWS[:1]],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.bool])
@pytest.mark.parametrize("name", GATHERS)
def test_gathers_are_sound(name, dtype):
    assert_sound_when_partly_known(GATHERS[name], sample(3, 4, 5, dtype=dtype))


@pytest.mark.parametrize("name", GATHERS)
def test_gathers_keep_constants(name):
    assert_keeps_constants(GATHERS[name], sample(3, 4, 5))


def select_rows(index, length, **options):
    return apply("index_select", between(0, 1, (length,)), 0, index, shape=index.shape, **options)[0]


def test_an_index_one_past_the_end_is_flagged():
    assert not select_rows(between(0, 15, (8,), INT64), 16).flags
    (flag,) = select_rows(between(0, 16, (8,), INT64), 16).flags
    assert (flag.hazard, flag.operand, flag.raises) == (Hazard.BAD_INDEX, 2, True)
    assert (flag.reach, flag.limit, flag.certain) == (16, 15, False)
    assert select_rows(between(16, 17, (8,), INT64), 16).flags[0].certain


def test_only_some_ops_count_from_the_end():
    table, index = between(0, 1, (16,)), between(-16, 0, (8,), INT64)
    assert select_rows(index, 16).flags[0].limit == 0
    assert not apply("index", table, [index], shape=(8,))[0].flags
    assert apply("index", table, [index.but(lo=-17)], shape=(8,))[0].flags[0].limit == -16


@pytest.mark.parametrize(
    ("index", "length", "in_a_proof", "otherwise"),
    [
        (positions_below(N, (8,)), N, False, False),
        (positions_below(N + 1, (8,)), N, True, True),
        (positions_below(N, (8,)), 2 * N, False, False),
        (positions_below(M, (8,)), N, True, False),
        (positions_below(M, (8,)), 32, True, True),
        (between(0, 10, (8,), INT64), M, True, False),
        (between(0, 64, (8,), INT64), M, True, True),
    ],
)
def test_symbolic_lengths_need_proof_or_evidence(index, length, in_a_proof, otherwise):
    assert bool(select_rows(index, length).flags) == in_a_proof
    assert bool(select_rows(index, length, proving=False).flags) == otherwise


def test_an_index_is_exact_where_it_is_known():
    index = between(torch.tensor([3, 0]).numpy(), torch.tensor([3, 1]).numpy(), (2,), INT64)
    _, result = apply("index_select", constant([5.0, 6.0, 7.0, 8.0]), 0, index, shape=(2,))
    assert ends(result) == ([8, 5], [8, 6])


def test_an_unknown_index_proposes_what_the_table_holds():
    table, labels = constant(torch.eye(3)), between(0, 2, (N, 7), INT64)
    call, result = apply("index", table, [labels], shape=(N, 7, 3))
    assert ends(result) == (0, 1)
    assert proposed(call) == [(0, (2,)), (1, (2,))]
    assert call.axis_maps[id(table)] == ((0, 1), (2,))


def test_entries_out_of_the_index_s_reach_are_not_proposed():
    table = constant([0.0, 0.5, math.inf])
    call, _ = apply("index", table, [between(1, 2, (4,), INT64)], shape=(4,))
    assert proposed(call) == [(math.inf, ())]


def test_the_padding_row_of_an_embedding_is_proposed():
    weight = between(-1, 1, (10, 4))
    call, _ = apply("embedding", weight, between(0, 9, (N,), INT64), 0, shape=(N, 4))
    assert (proposed(call), hazards(call)) == ([(0, ())], [])
    assert not apply("embedding", weight, between(1, 9, (N,), INT64), 0, shape=(N, 4))[0].proposals


def test_a_mask_leaves_out_the_positions_where_it_is_false():
    mask = between(0, torch.tensor([0, 1, 1]).numpy(), (3,), BOOL)
    _, result = apply("index", constant([math.nan, 2.0, 3.0]), [mask], shape=(N,))
    assert (ends(result), result.is_finite) == ((2, 3), True)
