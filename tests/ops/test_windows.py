"""Convolutions, pooling and resampling."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from fxlint.ops.tensors import range_of
from tests.ops.harness import assert_sound, escapes
from tests.ops.layers import FLOATS, N, bounds, call, constant, filled, random, span

CONVOLUTIONS = {
    "plain": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0]),
    "padded": lambda x, w: F.conv2d(x, w, stride=2, padding=(4, 1), dilation=(1, 2)),
    "grouped": lambda x, w: [F.conv2d(x, w[:, :2], groups=2), F.conv2d(x, w[:, :1], groups=4, padding=1)],
    "transposed": lambda x, w: F.conv_transpose2d(
        x, w, w[0, :, 0, 0], stride=(4, 2), padding=1, output_padding=1
    ),
    "one axis": lambda x, w: F.conv1d(x[..., 0], w[..., 0], padding=1),
    "three axes": lambda x, w: F.conv3d(x[:, None], w[:, None], padding=1),
}
POOLS = {
    "average": lambda x: [
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        F.avg_pool2d(x, (2, 3), divisor_override=2),
        F.avg_pool1d(x[0], 3, 1),
    ],
    "adaptive": lambda x: [F.adaptive_avg_pool2d(x, (3, 11)), F.adaptive_avg_pool3d(x, (3, 2, 2))],
    "max": lambda x: [
        F.max_pool2d(x, 3, 1, 1),
        F.max_pool3d(x, 2, 1, dilation=2),
        F.adaptive_max_pool2d(x, (9, 4)),
    ],
    "max of padding": lambda x: F.max_pool2d(x.detach()[..., :1, :1], 2, 1, 1, dilation=2),
    "fractional": lambda x: F.fractional_max_pool2d(x, 2, (4, 5)),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 7)),
    "columns": lambda x: [
        F.fold(F.unfold(x, 3, padding=1, stride=s), (6, 7), 3, padding=1, stride=s) for s in (1, 4)
    ],
    "linear": lambda x: [
        F.interpolate(x[0], 20, mode="linear"),
        F.interpolate(x, (13, 3), mode="bilinear", align_corners=True),
        F.interpolate(x[None], scale_factor=1.7, mode="trilinear"),
    ],
    "cubic": lambda x: [F.interpolate(x, size, mode="bicubic") for size in (3, 17)],
    "affine": lambda x: F.affine_grid(x[:, 0, :2, :3], (2, 1, 4, 5), align_corners=True),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_are_sound(name, dtype):
    assert_sound(
        CONVOLUTIONS[name], random(2, 4, 6, 7, dtype=dtype), random(4, 4, 3, 3, dtype=dtype), rounds=6
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", POOLS)
def test_pooling_and_resizing_are_sound(name, dtype):
    assert_sound(POOLS[name], random(2, 4, 6, 7, dtype=dtype))
    assert_sound(POOLS[name], torch.full((2, 4, 6, 7), 0.7, dtype=dtype), rounds=1)


LANCZOS = ["lanczos"] if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa") else []


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", *LANCZOS])
def test_antialiased_resizing_is_sound_at_its_worst(mode):
    # Each row of the result is largest for the signs of its own weights.
    for length, size in itertools.product((2, 3, 5, 12), (1, 2, 7, 31)):

        def resized(x, size=size):
            return F.interpolate(x, size, mode=mode, antialias=True)

        weights = resized(torch.eye(length * length).view(1, -1, length, length))[0].flatten(1)
        worst = weights.T.sign().reshape(1, -1, length, length).requires_grad_()
        assert_sound(resized, worst[:, :: 1 + size // 2], rounds=2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sampling_is_sound(padding, mode, dtype):
    grid = random(2, 4, 3, 2, dtype=dtype)
    assert_sound(lambda x: F.grid_sample(x, grid, mode, padding, False), random(2, 3, 5, 6, dtype=dtype) + 4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_bounds_may_vary_along_any_axes_of_input_and_kernel(groups, transposed):
    x, w = random(2, 4, 9, grad=False).abs() + 1, random(4, 4 // groups, 3, grad=False) + 1
    options = None, [2], [2], [1], transposed, [0], groups
    real = torch.convolution(x, w, *options)
    subsets = [axes for size in range(4) for axes in itertools.combinations(range(3), size)]
    for first, second in itertools.product(subsets, subsets):
        ranges = range_of(x).merged(first), range_of(w).merged(second)
        assert (
            escapes(real, call("convolution", tuple(real.shape), *ranges, *options, proving=True)[1]) is None
        )


def convolved(x, weight, shape, padding=0, groups=1, **options):
    return call("convolution", shape, x, weight, None, [1], [padding], [1], False, [0], groups, **options)


@pytest.mark.parametrize("side", [16, 2000, N])
def test_a_gaussian_window_keeps_the_unit_interval(side):
    line = torch.linspace(-2, 2, 11).square().neg().softmax(0)
    window = constant((line[:, None] * line).expand(3, 1, 11, 11))
    shape = (N, 3, side, side)
    _, result = convolved(span(0, 1, *shape), window, shape, padding=5, groups=3, proving=True)
    assert bounds(result) == pytest.approx((0, 1), abs=3e-3)


def test_a_sobel_filter_gives_zero_for_a_flat_image():
    sobel = constant([[[[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]]])
    assert convolved(filled(0.5, N, 1, 8, 8), sobel, (N, 1, 6, 6))[1].value == 0
    assert bounds(convolved(span(0, 1, N, 1, 8, 8), sobel, (N, 1, 6, 6))[1]) == (-4, 4)
    _, padded = convolved(filled(1, N, 1, 4, 4), sobel, (N, 1, 4, 4), padding=1)
    assert padded.values[1].tolist() == [-4, 0, 0, 4]


def test_padding_leaves_some_of_every_window():
    shape = (N, 1, 500, 500)
    assert bounds(convolved(span(1, 2, *shape), filled(1, 1, 1, 3, 3), shape, padding=1)[1]) == (4, 18)


def test_a_convolution_of_zeros_is_its_bias():
    bias, shape = constant([1.0, 2.0]), (N, 2, 8, 8)
    op, result = call(
        "convolution",
        shape,
        filled(0, N, 3, 8, 8),
        span(-9, 9, 2, 3, 3, 3),
        bias,
        [1],
        [1],
        [1],
        False,
        [0],
        1,
    )
    assert result.values.tolist() == [[[1]], [[2]]]
    assert ((0,), None, None, None) in op.axis_maps.values()


def test_only_the_first_gradient_of_a_convolution_is_held_to_the_ceiling():
    x, weight = span(-1, 1, N, 2, 4, 4), span(-1, 1, 2, 2, 1, 1)
    options = [2], [1], [0], [1], False, [0], 1, [True] * 3
    _, results = call(
        "convolution_backward",
        [x.shape, weight.shape, (2,)],
        x,
        x,
        weight,
        *options,
        relational_bound=(-1, 1),
    )
    assert [bounds(each) for each in results] == [(-1, 1), (-1600, 1600), (-1600, 1600)]


def test_pooling_keeps_bounds():
    x, shape = span(1, 2, N, 3, N, 8), (N, 3, N, 8)
    assert bounds(call("avg_pool2d", shape, x, [3], [1], [1], False, False)[1]) == (1, 2)
    assert bounds(call("avg_pool2d", shape, x, [3], [1], [1])[1]) == pytest.approx((2 / 9, 2))
    assert bounds(call("_adaptive_avg_pool2d", (N, 3, 2, 2), x, [2, 2], proving=True)[1]) == pytest.approx(
        (1, 2), rel=1e-3
    )
    _, (values, places) = call(
        "max_pool2d_with_indices", [shape] * 2, x, [3], [1], [1], dtype=["float32", "int64"]
    )
    assert (bounds(values), bounds(places)) == ((1, 2), (0, 799))


def test_an_average_of_large_halves_does_not_overflow():
    op, result = call("avg_pool2d", (1, 1, 1), span(0, 6e4, 1, 8, 8, dtype="float16"), [8], dtype="float16")
    assert bounds(result) == (0, 6e4)
    assert not op.flags


def test_folding_ones_counts_the_windows():
    op, result = call("col2im", (1, 1, 4, 4), filled(1, 1, 4, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1])
    assert (bounds(result), op.proposals) == ((1, 4), [])
    op, result = call("col2im", (1, 1, 5, 5), filled(1, 1, 4, 4), [5, 5], [2, 2], [1, 1], [0, 0], [2, 2])
    assert (bounds(result), op.proposals[0].value) == ((0, 1), 0)


def test_only_cubic_resizing_overshoots():
    x, shape = span(0, 1, N, 3, 4, 4), (N, 3, 8, 8)
    assert bounds(call("upsample_bilinear2d", shape, x, [8, 8], False)[1]) == (0, 1)
    assert bounds(call("upsample_bicubic2d", shape, x, [8, 8], False)[1]) == (-0.4453125, 1.4453125)
    assert call("upsample_bicubic2d", shape, filled(1, N, 3, 4, 4), [8, 8], False)[1].value == 1


def test_samples_from_outside_are_zero_unless_the_border_is_repeated():
    x, grid = span(1, 2, N, 3, 4, 4), span(-2, 2, N, 5, 5, 2)
    op, result = call("grid_sampler_2d", (N, 3, 5, 5), x, grid, 0, 0, True)
    assert (bounds(result), op.proposals[0].value) == ((0, 2), 0)
    assert bounds(call("grid_sampler_2d", (N, 3, 5, 5), x, grid, 0, 1, True)[1]) == (1, 2)


def test_the_identity_grid_spans_the_image():
    identity = constant([[[1.0, 0, 0], [0, 1, 0]]])
    assert bounds(call("affine_grid_generator", (1, 4, 4, 2), identity, [1, 1, 4, 4], True)[1]) == (-1, 1)
