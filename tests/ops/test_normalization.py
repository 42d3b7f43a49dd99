"""Layer, group, batch, RMS and weight normalisation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fxlint.ops.tensors import range_of
from tests.ops.harness import assert_sound, escapes
from tests.ops.layers import FLOATS, N, bounds, call, constant, filled, random, span
from tests.ops.models import hazards

aten = torch.ops.aten


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def statistics(w):
    return w[1].detach().clone(), w[2].detach().abs()


NORMS = {
    "layer": lambda x, w: [F.layer_norm(x, x.shape[2:]), F.layer_norm(x.movedim(1, -1), (4,), w[0], w[1])],
    "layer without eps": lambda x, w: F.layer_norm(x, x.shape[3:], eps=0),
    "group": lambda x, w: [F.group_norm(x, 2, w[0], w[1]), F.group_norm(last(x), 4)],
    "batch": lambda x, w: [
        F.batch_norm(x, *statistics(w), w[0], w[1], training=True),
        F.batch_norm(last(x), None, None, training=True),
    ],
    "running": lambda x, w: [
        F.batch_norm(x, *statistics(w), w[0], w[1]),
        F.batch_norm(x, *statistics(w), eps=1e-3),
    ],
    "functional": lambda x, w: aten._native_batch_norm_legit_functional(
        x.detach(), None, None, *statistics(w), True, 0.1, 1e-5
    ),
    "instance": lambda x, w: F.instance_norm(x, weight=w[0], bias=w[1]),
    "weight": lambda x, w: torch._weight_norm(x[0].contiguous(), w[0].view(4, 1, 1), 0),
}


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_norms_are_sound(name, dtype):
    assert_sound(NORMS[name], random(2, 4, 3, 7, dtype=dtype), random(3, 4, dtype=dtype), rounds=12)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [2, 16, 700])
@pytest.mark.parametrize("name", ["layer", "group", "batch"])
def test_norms_are_sound_for_nearly_equal_values(name, width, dtype):
    weights = torch.ones(3, 4, dtype=dtype)
    for level in (1.1, 3000.7, min(1.3e12, torch.finfo(dtype).max / 2)):
        flat = torch.full((2, 4, 1, width), level, dtype=dtype)
        next_up = flat.nextafter(2 * flat)
        for raised in (0, 1, width // 2):
            x = torch.where(torch.arange(width) < raised, next_up, flat)
            assert_sound(NORMS[name], torch.cat([x, x.flip(-1)]), weights, rounds=1)


@pytest.mark.parametrize("scale", [1e-23, 1.0, 1e15])
@pytest.mark.parametrize("eps", [0.0, 1e-6, None])
def test_fused_rms_norm_is_sound(eps, scale):
    x, weight = random(3, 16, scale=scale, grad=False), random(16, grad=False)
    _, claims = call(
        "_fused_rms_norm", [(3, 16), (3, 1)], range_of(x), [16], range_of(weight), eps, proving=True
    )
    for real, claim in zip(aten._fused_rms_norm(x, [16], weight, eps), claims, strict=True):
        assert escapes(real, claim) is None


def layer_norm(x, weight=None, bias=None, eps=1e-5, **options):
    shapes = [x.shape, (*x.shape[:-1], 1), (*x.shape[:-1], 1)]
    return call(
        "native_layer_norm", shapes, x, x.shape[-1:], weight, bias, eps, dtype=x.dtype.name, **options
    )


def test_a_normalised_value_is_within_the_root_of_the_width():
    op, (result, mean, scale) = layer_norm(span(-1000, 1000, N, 65), span(0, 2, 65), span(0, 1, 65))
    assert (bounds(result), bounds(mean)) == ((-16, 17), (-1000, 1000))
    assert bounds(scale) == pytest.approx((1e-3, 316.2278))
    assert not op.flags


def test_little_more_is_proven_for_moderate_floats_and_for_all_halves():
    assert 8 < bounds(layer_norm(span(-10, 10, N, 64), proving=True)[1][0])[1] < 8.5
    assert 8 < bounds(layer_norm(span(-65504, 65504, N, 64, dtype="float16"), proving=True)[1][0])[1] < 14


def test_finite_inputs_can_be_assumed_to_give_finite_results():
    x, weight = span(-3e38, 3e38, N, 64), span(-3e38, 3e38, 64)
    op, results = layer_norm(x, weight, weight, proving=True, may_overflow=False)
    assert all(each.is_finite for each in results)
    assert not op.flags
    shapes = [x.shape, (64,), (64,)]
    op, results = call(
        "native_layer_norm_backward",
        shapes,
        x,
        x,
        [64],
        *results[1:],
        weight,
        weight,
        [True] * 3,
        proving=True,
        may_overflow=False,
    )
    assert all(each.is_finite for each in results)
    assert not op.flags


def test_a_constant_gives_the_bias():
    weight, bias = span(-9, 9, 2), constant([1.0, 2.0])
    assert layer_norm(filled(7, N, 2), weight, bias)[1][0].values.tolist() == [1, 2]
    x, shapes = filled(7, N, 2, 5), [(N, 2, 5), (2,), (2,)]
    _, (result, *_) = call("native_batch_norm", shapes, x, weight, bias, None, None, True, 0.1, 1e-5)
    assert result.values.tolist() == [[1], [2]]
    _, (result, *_) = call("native_group_norm", [x.shape, (N, 1), (N, 1)], x, weight, bias, N, 2, 5, 1, 1e-5)
    assert result.values.tolist() == [[1], [2]]


def test_an_eps_of_zero_divides_by_zero():
    assert hazards(layer_norm(span(0, 1, N, 4), eps=0.0)[0]) == {"ZERO_DIVISOR": False}
    op, (result, *_) = layer_norm(filled(3, N, 4), eps=0.0)
    assert hazards(op) == {"ZERO_DIVISOR": True}
    assert result.is_only(np.nan)
    assert not layer_norm(constant([[1.0, 2.0]]), eps=0.0)[0].flags


def test_a_small_eps_is_no_hazard_in_half_precision():
    op, results = layer_norm(span(-6e4, 6e4, N, 64, dtype="float16"), eps=1e-12)
    assert all(each.is_finite for each in results)
    assert not op.flags


def test_an_infinity_spoils_its_row_only():
    op, (result, *_) = layer_norm(constant([[1.0, -np.inf], [1.0, 2.0]]))
    assert hazards(op) == {"INVALID": True}
    assert result.is_only(np.nan).tolist() == [[True], [False]]


def test_running_statistics_shift_and_scale_each_channel():
    mean, variance = constant([0.0, 1.0]), constant([4.0, 0.25])
    arguments = span(0, 1, N, 2), None, None, mean, variance, 0.1, 0.0
    op, (result, *_) = call("_native_batch_norm_legit_no_training", [(N, 2), (0,), (0,)], *arguments)
    assert (result.lo.tolist(), result.hi.tolist(), op.flags) == ([0, -2], [0.5, 0], [])


def test_rms_norm_keeps_signs():
    _, (result, _) = call("_fused_rms_norm", [(N, 16), (N, 1)], span(0, 1000, N, 16), [16], None, 1e-6)
    assert bounds(result) == (0, 4)


def test_weight_norm_is_within_the_length_and_needs_a_direction():
    shapes, length = [(2, 9), (2, 1)], span(0, 3, 2, 1)
    op, (result, _) = call("_weight_norm_interface", shapes, span(1, 5, 2, 9), length, 0)
    assert (bounds(result), op.flags) == ((0, 3), [])
    assert hazards(call("_weight_norm_interface", shapes, filled(0, 2, 9), length, 0)[0]) == {
        "ZERO_DIVISOR": True
    }
