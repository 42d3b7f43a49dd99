"""What the pointwise functions say exactly: ranges, hazards and special values."""

import math
import re

import numpy as np
import pytest
import torch

from tests.ops.models import N, constant, hazards, run, span

aten = torch.ops.aten
INF = np.inf


@pytest.mark.parametrize(
    ("func", "options", "given", "expected"),
    [
        (aten.exp.default, (), (0, 0), (1, 1)),
        (aten.exp.default, (), (-1000, 0), (0, 1)),
        (aten.log.default, (), (1, 1), (0, 0)),
        (aten.sqrt.default, (), (0, 1), (0, 1)),
        (aten.rsqrt.default, (), (1, 1), (1, 1)),
        (aten.sigmoid.default, (), (0, 1000), (0.5, 1)),
        (aten.tanh.default, (), (-1000, 0), (-1, 0)),
        (aten.cos.default, (), (0, 0), (1, 1)),
        (aten.sin.default, (), (-1000, 1000), (-1, 1)),
        (aten.erf.default, (), (0, 1000), (0, 1)),
        (aten.pow.Tensor_Scalar, (2,), (-3, 2), (0, 9)),
        (aten.pow.Tensor_Scalar, (3,), (-1, 1), (-1, 1)),
        (aten.pow.Tensor_Scalar, (2.2,), (0, 1), (0, 1)),
        (aten.pow.Tensor_Scalar, (0,), (-5, 5), (1, 1)),
        (aten.gelu.default, (), (0, 1000), (0, 1000)),
        (aten.elu.default, (), (-1000, 7), (-1, 7)),
        (aten.leaky_relu.default, (0.25,), (-8, 3), (-2, 3)),
        (aten.floor.default, (), (-0.5, 2.5), (-1, 2)),
    ],
)
def test_what_is_exact_on_every_kernel_is_exact_in_a_proof(func, options, given, expected):
    call, result = run(func, span(*given), *options, proving=True)
    assert (result.min, result.max) == expected
    assert result.is_finite
    assert not call.flags


@pytest.mark.parametrize(
    ("func", "args", "expected"),
    [
        (aten.log.default, [span(0, 1)], {"POLE": False}),
        (aten.log.default, [span(0, 0)], {"POLE": True}),
        (aten.log.default, [span(-2, -1)], {"OUT_OF_DOMAIN": True}),
        (aten.sqrt.default, [span(-1e-9, 1)], {"OUT_OF_DOMAIN": False}),
        (aten.rsqrt.default, [span(0, 0)], {"ZERO_DIVISOR": True}),
        (aten.acos.default, [span(-1, 1.001)], {"OUT_OF_DOMAIN": False}),
        (aten.atanh.default, [span(1, 1)], {"POLE": True}),
        (aten.logit.default, [span(0, 1), 1e-6], {}),
        (aten.logit.default, [span(1, 1), 1e-9], {"POLE": True}),
        (aten.lgamma.default, [span(0, 0)], {"POLE": True}),
        (aten.exp.default, [span(0, 89)], {"OVERFLOW": False}),
        (aten.exp.default, [span(12, 13, dtype="float16")], {"OVERFLOW": True}),
        (aten.sin.default, [constant([INF])], {"INVALID": True}),
        (aten.silu.default, [constant([-INF])], {"INVALID": True}),
        (aten.pow.Tensor_Scalar, [span(0, 0), -0.5], {"ZERO_DIVISOR": True}),
        (aten.pow.Tensor_Scalar, [span(0, 0), -3], {"ZERO_DIVISOR": True}),
        (aten.pow.Tensor_Scalar, [span(-1, 1), 1.5], {"OUT_OF_DOMAIN": False}),
        (aten.pow.Tensor_Scalar, [span(-1e30, 1e30), 3], {}),
        (aten.pow.Tensor_Scalar, [span(-1e30, 1e30), 4], {"OVERFLOW": False}),
        (aten.pow.Tensor_Tensor, [span(-2, -1), span(0.2, 0.8)], {"OUT_OF_DOMAIN": True}),
        (aten.pow.Tensor_Tensor, [span(-2, -1), span(0, 9, whole=True)], {}),
        (aten.pow.Scalar, [2, span(0, 63, dtype="int64")], {"WRAP": False}),
        (aten.xlogy.Tensor, [span(0, 0), span(0, 0)], {}),
        (aten.xlogy.Tensor, [span(0, 1), span(0, 0)], {"POLE": False}),
        (aten.xlogy.Tensor, [span(1, 1), span(0, 0)], {"POLE": True}),
        (aten.addcdiv.default, [span(0, 1), span(1, 2), span(0, 0)], {"ZERO_DIVISOR": True}),
    ],
)
def test_hazards(func, args, expected):
    assert hazards(run(func, *args, may_overflow=False)[0]) == expected


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize(
    ("name", "values"),
    [("exp", [0]), ("exp2", [0]), ("sigmoid", [0, 1]), ("tanh", [1, -1]), ("softplus", [0])],
)
def test_saturation_is_proposed_from_where_the_kernel_saturates(name, values, dtype):
    func = getattr(aten, name).default
    call, _ = run(func, span(-2000, 2000, dtype=dtype))
    assert [proposal.value for proposal in call.proposals] == values
    for proposal in call.proposals:
        edge = int(re.search(r"from (-?\d+)", proposal.text)[1])
        results = func(torch.tensor([edge, edge - math.copysign(2, edge)], dtype=getattr(torch, dtype)))
        assert (results == proposal.value).tolist() == [True, False]
    assert not run(func, span(-2, 2, dtype=dtype))[0].proposals


@pytest.mark.parametrize(
    "name",
    [
        "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "asin", "acos", "atan", "sinh",
        "cosh", "tanh", "atanh", "sigmoid", "logit", "erf", "erfinv", "gelu", "silu", "mish", "softplus",
        "elu", "hardswish", "hardsigmoid", "softshrink", "leaky_relu", "sign", "floor", "frac", "sinc",
    ],
)  # fmt: skip
def test_pinned_in_is_pinned_out(name):
    func = getattr(aten, name).default
    values = torch.tensor([0, 1, -1, 0.25, -7.5, -INF, np.nan])
    _, result = run(func, constant(values.numpy()))
    assert result.is_constant
    np.testing.assert_allclose(result.values, func(values), rtol=1e-5, atol=1e-6)


def test_only_a_proof_minds_the_negative_zero():
    assert run(aten.rsqrt.default, span(0, 1), proving=True)[1].ninf
    assert run(aten.rsqrt.default, span(0, 0))[1].is_only(INF)


def test_a_wave_is_tight_on_a_narrow_range():
    _, result = run(aten.sin.default, span(1000, 1000.5), proving=True)
    assert (result.min, result.max) == pytest.approx((math.sin(1000), math.sin(1000.5)), rel=1e-5)


def test_an_integer_power_keeps_its_bound_in_terms_of_sizes():
    _, result = run(aten.pow.Tensor_Scalar, span(0, 999, dtype="int64", symbolic=(0, N - 1)), 2)
    assert result.symbolic == (0, N**2 - 2 * N + 1)


def test_an_average_of_squares_stays_between_its_ends():
    _, result = run(aten.lerp.Scalar, span(0, 5), span(0, 9), 0.001, proving=True)
    assert (result.min, result.max) == (0, pytest.approx(5.004, rel=1e-4))


@pytest.mark.parametrize(
    ("func", "x", "steepest"),
    [
        (aten.sigmoid_backward.default, (0, 1), 0.25),
        (aten.tanh_backward.default, (-1, 1), 1),
        (aten.gelu_backward.default, (-1000, 1000), 1.1289),
        (aten.silu_backward.default, (-1000, 1000), 1.0998),
        (aten.mish_backward.default, (-1000, 1000), 1.0885),
        (aten.hardswish_backward.default, (-1000, 1000), 1.5),
    ],
)
def test_a_backward_op_is_the_gradient_times_a_bounded_slope(func, x, steepest):
    _, result = run(func, span(-1, 1), span(*x), proving=True)
    assert result.is_finite
    assert (result.min, result.max) == pytest.approx((-steepest, steepest), rel=1e-3)
    assert run(func, span(0, 0), span(*x), proving=True)[1].value == 0


def test_a_traced_option_that_is_not_constant_gives_up():
    _, result = run(aten.softplus.default, span(0, 1), span(1, 2, (), "float64"))
    assert result.nan
