import math

import pytest
import torch
import torch.nn.functional as F

from fxlint.domain.dtypes import FLOAT16, INT64
from fxlint.domain.hazards import Hazard
from tests.ops.placement import (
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
    traced,
)

MASK = sample(4, 5, dtype=torch.bool, seed=3)
JOINS = {
    "cat": lambda x: (torch.cat([x, x[:, :1], x[:, :0]], 1), torch.cat([x.new_zeros(0), x, MASK[None]])),
    "stack": lambda x: (torch.stack([x, x.flip(0)], -1), torch.stack([x[0, 0, 0], x[1, 1, 1]])),
    "pad": lambda x: (F.pad(x, (1, 2, 0, 1), value=1), F.pad(x, (-1, 2, 1, -2)), F.pad(x, (-5, 1))),
    "slice_scatter": lambda x: (x.slice_scatter(x[..., :2], 2, -4, None, 2), x.slice_scatter(x.flip(0))),
    "select_scatter": lambda x: x.select_scatter(x[:, 0], 1, -1),
    "diagonal_scatter": lambda x: (
        x.diagonal_scatter(x[:, 0, :3], -1, 1, 2),
        x.diagonal_scatter(x[0, :, :2], 1, 2, 0).clone(),
    ),
    "diag_embed": lambda x: (x.diag_embed(), x.diag_embed(-1, 2, 0)),
    "triangles": lambda x: (x.tril(), x.triu(1), x.tril(-9)),
    "masked_scatter": lambda x: x.masked_scatter(MASK, x.flip(1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
@pytest.mark.parametrize("name", JOINS)
def test_joins_are_sound(name, dtype):
    assert_sound_when_partly_known(JOINS[name], sample(3, 4, 5, dtype=dtype))


@pytest.mark.parametrize("name", JOINS)
def test_joins_keep_constants(name):
    assert_keeps_constants(JOINS[name], sample(3, 4, 5))


def test_bounds_past_the_cap_stay_sound():
    def large(x):
        return torch.cat([x, x + 1]).tril(), F.pad(x, (40, 0)), x.t().reshape(-1).repeat(2), x[0].diag_embed()

    assert_sound_when_partly_known(large, sample(240, 270), rounds=1)


def test_columns_stay_apart_beside_a_symbolic_axis():
    _, result = apply("cat", [between(0, 1, (N, 2)), between(5, 5, (N, 1))], 1, shape=(N, 3))
    assert ends(result) == ([0, 0, 5], [1, 1, 5])


def test_a_symbolic_join_keeps_symbolic_bounds_and_names_its_constant():
    parts = [constant([0]), positions_below(N, (N,))]
    call, result = apply("cat", parts, shape=(N + 1,), dtype=INT64)
    assert (result.symbolic, proposed(call)) == ((0, N - 1), [(0, (0,))])


def test_padding_is_proposed_only_where_bounds_cannot_hold_it():
    call, result = apply("constant_pad_nd", between(1, 2, (N, 2)), [0, 1], -100, shape=(N, 3))
    assert (ends(result), call.proposals) == (([1, 1, -100], [2, 2, -100]), [])
    call, result = apply("constant_pad_nd", between(1, 2, (2, N)), [0, 1], -100, shape=(2, N + 1))
    assert (ends(result), proposed(call)) == ((-100, 2), [(-100, (1,))])


def test_a_fill_that_the_dtype_cannot_hold_is_flagged():
    call, _ = apply("constant_pad_nd", between(1, 2, (2,), FLOAT16), [0, 1], -1e9, shape=(3,), dtype=FLOAT16)
    assert Hazard.OVERFLOW in hazards(call)


def test_writing_a_whole_symbolic_axis_replaces_it():
    base = constant(math.nan, shape=(N, 2))
    _, result = apply("slice_scatter", base, between(0, 1, (N, 2)), 0, 0, traced(N), shape=(N, 2))
    assert (ends(result), result.is_finite) == ((0, 1), True)


def test_an_unknown_part_can_be_any_part():
    _, result = apply("fxlint::overwrite_part", constant([0.0, 9.0]), constant([3.0, 4.0]), shape=(2,))
    assert ends(result) == ([0, 3], [4, 9])


@pytest.mark.parametrize(
    ("name", "diagonal", "zero_gaps", "kept_gaps"),
    [("tril", 0, (1, 0), ()), ("tril", -1, (), (1, 0)), ("triu", 1, (), (1, 0)), ("triu", 0, (1, 0), ())],
)
def test_a_large_triangle_says_which_part_can_fill_a_row(name, diagonal, zero_gaps, kept_gaps):
    call, _ = apply(name, constant(1.0, shape=(N, N)), diagonal, shape=(N, N))
    assert proposed(call) == [(0, zero_gaps), (1, kept_gaps)]


def test_bounds_do_not_vary_along_a_symbolic_axis_when_the_padding_is_pinned():
    _, result = apply("constant_pad_nd", constant([1.0, 2.0]), [0, constant(3)], shape=(N + 2,))
    assert ends(result) == (0, 2)
