import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fxlint.domain.arrays import MAX_POSITIONS
from fxlint.domain.dtypes import INT64, PYTHON_INT, dtype_named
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
    sample,
    traced,
)

MOVES = {
    "view": lambda x: (x.view(6, 20), x.view(-1), x.view(4, 1, 6, 5), x.reshape(2, 3, 2, 10)),
    "squeeze": lambda x: x[:1].squeeze(0).unsqueeze(2).squeeze(),
    "expand": lambda x: x[:, :1].expand(3, 2, 7, 4, 5),
    "permute": lambda x: (x.permute(2, 0, 3, 1), x.transpose(-1, 1), x[0, 0].t()),
    "select": lambda x: (x[1, -1], x[..., 2], *x.unbind(1)),
    "slice": lambda x: (x[:, 1:], x[..., -4::2], x[:, :, 1:2], x[:, :, 3:99], x.narrow(2, -3, 2)),
    # Torch 2.11 has no derivative for it.
    "narrow_copy": lambda x: (x if torch.__version__ >= "2.13" else x.detach()).narrow_copy(2, -3, 2),
    "split": lambda x: (*x.split(2, -1), *x.split([1, 0, 3], 2)),
    "diagonal": lambda x: (x.diagonal(1, 2, 3), x.diagonal(-1, 3, 1)),
    "unfold": lambda x: (x.unfold(3, 3, 1), x.unfold(2, 1, 2)),
    "flip": lambda x: x.flip(0, -1),
    "roll": lambda x: (x.roll((1, -7), (1, 3)), x.roll(11)),
    "repeat": lambda x: x.repeat(2, 1, 2, 1, 3),
    "pixel_shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x.view(1, 8, 3, 5), 2), 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x.view(1, 6, 4, 5), 2),
}
FLOAT_MOVES = {
    "reflect": lambda x: (F.pad(x, (3, 1, 0, 2), "reflect"), F.pad(x[0], (-1, 2), "reflect")),
    "replicate": lambda x: (F.pad(x, (3, 1, 0, 2), "replicate"), F.pad(x[0], (2, -1), "replicate")),
    "nearest": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 3))),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=1.5, mode="nearest-exact"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
@pytest.mark.parametrize("name", MOVES)
def test_moves_are_sound(name, dtype):
    assert_sound_when_partly_known(MOVES[name], sample(2, 3, 4, 5, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FLOAT_MOVES)
def test_padding_and_upsampling_are_sound(name, dtype):
    assert_sound_when_partly_known(FLOAT_MOVES[name], sample(2, 3, 4, 5, dtype=dtype))


@pytest.mark.parametrize("name", MOVES | FLOAT_MOVES)
def test_moves_keep_constants(name):
    assert_keeps_constants((MOVES | FLOAT_MOVES)[name], sample(2, 3, 4, 5))


def test_strides_can_reach_outside_the_argument():
    assert_sound_when_partly_known(lambda x: x[:2].as_strided((3,), (2,)), torch.arange(8.0))
    _, likely = apply("as_strided", constant([1.0, 2.0]), [3], [2], shape=(3,), proving=False)
    assert ends(likely) == (1, 2)


def test_reinterpreted_bits_are_unknown():
    int32 = dtype_named("int32")
    _, bits = apply("view.dtype", constant([1.0]), torch.int32, shape=(1,), dtype=int32)
    assert ends(bits) == (int32.min, int32.max)


@pytest.mark.parametrize(
    ("old", "new", "axis_map"),
    [
        ((2, 3, 4), (6, 4), ((0,), (0,), (1,))),
        ((6, 1, 4), (2, 3, 4, 1), ((0, 1), (), (2,))),
        ((4, 6), (6, 4), ((0, 1), (0, 1))),
        ((N, M, 8), (M * N, 2, 4), ((0,), (0,), (1, 2))),
        ((N + 1, 2, 8), (2 * N + 2, 8), ((0,), (0,), (1,))),
        ((N, 8), (N, 1, 8), ((0,), (2,))),
    ],
)
def test_a_reshape_maps_groups_of_axes(old, new, axis_map):
    x = between(0, 1, old)
    call, _ = apply("view", x, list(new), shape=new)
    assert call.axis_maps[id(x)] == axis_map


def test_a_reshape_spells_out_only_the_axes_that_vary():
    x = constant([0.0, 1.0, 2.0, 3.0], shape=(N, 1000, 4))
    assert ends(apply("view", x, [], shape=(1000 * N, 2, 2))[1])[0] == [[0, 1], [2, 3]]
    assert ends(apply("view", x, [], shape=(4000 * N,))[1]) == (0, 3)
    assert ends(apply("view", x.but(shape=(MAX_POSITIONS, 4)), [], shape=(4 * MAX_POSITIONS,))[1]) == (0, 3)


def test_a_long_repeat_is_merged():
    _, result = apply("repeat", constant([1.0, 2.0]), [1 << 40], shape=(1 << 41,))
    assert ends(result) == (1, 2)


def test_a_slice_of_symbolic_length_covers_what_it_can_reach():
    table = constant(np.arange(100.0))
    _, result = apply("slice", table, 0, 10, traced(M + 10), shape=(M,), dtype=table.dtype)
    assert ends(result) == (10, 73)


def test_symbolic_bounds_move_with_the_elements():
    _, result = apply("permute", positions_below(N, (N, 2)), [1, 0], shape=(2, N), dtype=INT64)
    assert result.symbolic == (0, N - 1)


def test_picking_one_element_drops_the_axis():
    x = between(0, 1, (N, 5, 3))
    assert apply("select", x, 1, 2, shape=(N, 3))[0].axis_maps[id(x)] == ((0,), (), (1,))
    assert apply("slice", x, 1, 2, 3, shape=(N, 1, 3))[0].axis_maps[id(x)] == ((0,), (), (2,))


def test_a_traced_position_is_checked_and_merged_over():
    x = constant([5.0, 6.0, 7.0, 8.0])
    call, result = apply("select", x, 0, between(1, 2, (), PYTHON_INT), shape=())
    assert (ends(result), hazards(call)) == ((6, 7), [])
    assert hazards(apply("select", x, 0, between(1, 4, (), PYTHON_INT), shape=())[0]) == [Hazard.BAD_INDEX]
