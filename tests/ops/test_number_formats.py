"""Casts to float8, scaled products, fake quantization and complex functions, against torch's kernels."""

import pytest
import torch

from tests.ops.harness import assert_sound
from tests.ops.layers import random

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEX_FUNCTIONS = [
    "exp2", "expm1", "sin", "cos", "sinh", "cosh", "tan", "tanh", "sigmoid", "log2", "log10", "log1p", "asin",
    "acos", "atan", "asinh", "acosh", "atanh", "rsqrt", "nan_to_num", "var", "std", "prod", "trace",
]  # fmt: skip
SCALES, ZERO_POINTS = torch.tensor([0.1, 1e-3, 40.0]), torch.tensor([0, -5, 100], dtype=torch.int32)
QUANTIZERS = {
    "tensor": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -128, 127),
    "tensor scale": lambda x: torch.fake_quantize_per_tensor_affine(x, SCALES[:1], ZERO_POINTS[:1], 0, 255),
    "channel": lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZERO_POINTS, 0, -128, 127),
    "learnable": lambda x: torch._fake_quantize_learnable_per_tensor_affine(
        x, torch.tensor([0.1], requires_grad=True), torch.tensor([2.4], requires_grad=True), 0, 255
    ),
}


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float16_value_casts_into_its_range(dtype):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16)
    assert_sound(lambda x: [x.to(dtype).float(), (x.float() * 1.001).to(dtype)], every, rounds=1)


@pytest.mark.parametrize("source", FLOAT8, ids=str)
def test_every_float8_value_casts_to_the_other_formats(source):
    every = torch.arange(256, dtype=torch.uint8).view(source)
    assert_sound(lambda x: [x.to(each) for each in (*FLOAT8, torch.float16, torch.bool)], every, rounds=1)


@pytest.mark.parametrize("result", [torch.float32, torch.float16, torch.float8_e4m3fn], ids=str)
def test_scaled_products_are_sound(result):
    def product(a, b, scales):
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        return torch._scaled_mm(a, b.t(), scales[0], scales[1], out_dtype=result)

    a, b = random(16, 16, grad=False), random(16, 16, grad=False) * 100
    assert_sound(product, a, b, torch.tensor([0.5, 3.0]), rounds=16)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_fake_quantization_is_sound(name):
    assert_sound(QUANTIZERS[name], random(3, 17), rounds=24)


@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS)
def test_complex_functions_are_sound(name):
    parts = random(5, 17, grad=False), random(17, 5, grad=False).T
    assert_sound(lambda a, b: getattr(torch, name)(torch.complex(a, b)), *parts, rounds=24)
