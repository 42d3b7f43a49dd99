"""Pointwise functions, activations and their backward ops hold what torch's kernels return."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.harness import assert_sound

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]

UNARY = {
    name: getattr(torch, name)
    for name in [
        "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "asin",
        "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sigmoid", "logit", "erf", "erfc",
        "erfinv", "lgamma", "digamma", "sign", "signbit", "floor", "ceil", "round", "trunc", "frac",
        "sinc", "i0",
    ]
}  # fmt: skip
UNARY |= {
    f"pow {exponent}": lambda x, exponent=exponent: x**exponent
    for exponent in [0, 1, 2, 3, 4, 5, -1, -2, -3, 0.5, -0.5, 1 / 3, 1.7, -0.3, 2.0001, float("inf")]
}
UNARY |= {f"{base} pow": lambda x, base=base: base**x for base in [0, 0.9, 1, 2, -2, 10000]}
UNARY |= {f"polygamma {n}": lambda x, n=n: torch.polygamma(n, x) for n in range(4)}
UNARY |= {
    "logit eps": lambda x: torch.logit(x, 1e-6),
    "logit wide eps": lambda x: torch.logit(x, 0.1),
    "round 2": lambda x: torch.round(x, decimals=2),
    "round -1": lambda x: torch.round(x, decimals=-1),
    "frexp": torch.frexp,
    "entr": torch.special.entr,
    "i0e": torch.special.i0e,
    "i1": lambda x: torch.special.i1(x.detach()),
    "i1e": lambda x: torch.special.i1e(x.detach()),
    "sgn": lambda x: x.detach().sgn(),
}
ACTIVATIONS = {
    name: getattr(F, name)
    for name in [
        "gelu", "silu", "mish", "softplus", "elu", "celu", "selu", "leaky_relu", "hardsigmoid", "hardswish",
        "hardshrink", "softshrink", "logsigmoid",
    ]
}  # fmt: skip
ACTIVATIONS |= {
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus sharp": lambda x: F.softplus(x, beta=100),
    "softplus soft": lambda x: F.softplus(x, beta=0.3, threshold=2),
    "softplus flipped": lambda x: F.softplus(x, beta=-2, threshold=200),
    "elu in place": lambda x: F.elu(x.clone(), 0.3, inplace=True),
    "celu 0.3": lambda x: F.celu(x, 0.3),
    "leaky_relu steep": lambda x: F.leaky_relu(x, -3.3),
    "threshold": lambda x: F.threshold(x, 0.1, -7.3),
    "softshrink 0.1": lambda x: F.softshrink(x, 0.1),
    "hardshrink 0.1": lambda x: F.hardshrink(x, 0.1),
}
WIDE_ONLY = {
    name: getattr(torch.special, name)
    for name in [
        "erfcx", "ndtri", "log_ndtr", "bessel_j0", "bessel_j1", "modified_bessel_i0", "modified_bessel_i1",
        "spherical_bessel_j0",
    ]
}  # fmt: skip
BINARY = {
    "pow": torch.pow,
    "pow whole": lambda x, y: x ** y.round(),
    "pow 0-d": lambda x, y: x ** y[0, 0].round(),
    "atan2": torch.atan2,
    "hypot": torch.hypot,
    "xlogy": torch.xlogy,
    "xlogy scalar": lambda x, y: torch.xlogy(x, 0.3) + torch.xlogy(0.3, y),
    "xlog1py": torch.special.xlog1py,
    "logaddexp": torch.logaddexp,
    "logaddexp2": torch.logaddexp2,
    "copysign": torch.copysign,
    "copysign scalar": lambda x, y: torch.copysign(x, -1e-9),
    "nextafter": lambda x, y: torch.nextafter(x.detach(), y.detach()),
    "heaviside": lambda x, y: torch.heaviside(x.detach(), y.detach()),
    "ldexp": torch.ldexp,
    "ldexp whole": lambda x, y: torch.ldexp(x, (y.detach().nan_to_num().clamp(-9, 9) * 20).int()),
    "igamma": lambda x, y: torch.igamma(x.detach().clamp(max=1e4), y.detach()),
    "igammac": lambda x, y: torch.igammac(x.detach().clamp(max=1e4), y.detach()),
    "lerp scalar": lambda x, y: torch.lerp(x, y, 0.1) + torch.lerp(x, y, 0.999),
    "prelu": lambda x, y: F.prelu(x, y[0]),
    "glu": lambda x, y: F.glu(torch.cat([x, y], 1), 1),
    "sigmoid_backward": aten.sigmoid_backward,
    "tanh_backward": aten.tanh_backward,
    "gelu_backward": aten.gelu_backward,
    "silu_backward": lambda g, x: aten.silu_backward(g.detach(), x.detach()),
    "mish_backward": lambda g, x: aten.mish_backward(g.detach(), x.detach()),
    "hardswish_backward": aten.hardswish_backward,
    "softplus_backward": lambda g, x: aten.softplus_backward(g, x, 1, 20),
    "elu_backward": lambda g, x: aten.elu_backward(g, 1.7, 1.1, 0.6, False, x),
    "glu_backward": lambda g, x: aten.glu_backward(g, torch.cat([x, x.flip(1)], 1), 1),
}
TERNARY = {
    "lerp": torch.lerp,
    "addcmul": torch.addcmul,
    "addcmul scaled": lambda x, a, b: torch.addcmul(x, a, b, value=0.1),
    "addcdiv": lambda x, a, b: torch.addcdiv(x, a, b, value=-3),
}


def samples(count, dtype):
    """Rows long enough for the vector kernels, with a tail for the scalar ones, at three scales."""
    generator = torch.Generator().manual_seed(1)
    scales = torch.tensor([[0.4], [3.0], [40.0]], dtype=torch.float64)
    return [
        (torch.randn(3, 37, generator=generator, dtype=torch.float64) * scales).to(dtype).requires_grad_()
        for _ in range(count)
    ]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", [*UNARY, *ACTIVATIONS])
def test_unary(name, dtype):
    assert_sound((UNARY | ACTIVATIONS)[name], *samples(1, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", WIDE_ONLY)
def test_special_functions(name, dtype):
    assert_sound(WIDE_ONLY[name], *samples(1, dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", BINARY)
def test_binary(name, dtype):
    assert_sound(BINARY[name], *samples(2, dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", TERNARY)
def test_ternary(name, dtype):
    assert_sound(TERNARY[name], *samples(3, dtype))


def test_a_subnormal_gradient_can_grow_through_a_slope_below_one():
    grad, x = torch.full((37,), 5e-324, dtype=torch.float64), torch.full((37,), -0.3, dtype=torch.float64)
    assert_sound(BINARY["elu_backward"], grad, x, rounds=1)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_rrelu(dtype, training):
    assert_sound(lambda x: F.rrelu(x, training=training), samples(1, dtype)[0].detach())


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_integer_arguments(dtype):
    def functions(x, y):
        floats = [x.exp(), x.log(), x.sqrt(), x.rsqrt(), x.sigmoid(), x.sin(), x**0.5, 0.5**x, x.atan2(y)]
        return [
            *floats,
            x**2,
            x**7,
            2**x,
            x**y,
            x.sign(),
            x.floor(),
            x.addcmul(x, y, value=3),
            x.heaviside(y),
        ]

    x = torch.arange(-40, 41).to(dtype)
    assert_sound(functions, x, x.flip(0) // 3, rounds=1)
