"""A row of attention in which every key is masked, which cuDNN's kernel need not make 0."""

import pytest
import torch
import torch.nn.functional as F

import fxlint
from tests.checking import only_warning, proven


def hidden_row(x):
    values = x.tanh() + 3
    return F.scaled_dot_product_attention(x.tanh(), x.tanh(), values, torch.zeros(4, 4, dtype=torch.bool))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits_it_is_0_or_any_mix_of_the_values(dtype):
    bounds = proven(hidden_row, torch.randn(1, 2, 4, 8, dtype=dtype))
    assert (bounds.min <= 0, bounds.max >= 4, bounds.nan) == (True, True, False)


def test_in_float32_it_is_0():
    bounds = proven(hidden_row, torch.randn(1, 2, 4, 8))
    assert (bounds.min, bounds.max) == (0, 0)


def padded(x, mask):
    return F.scaled_dot_product_attention(x.tanh(), x.tanh(), x.tanh() + 3, mask[:, None, None])


def test_a_padding_mask_draws_no_warning_and_a_cause_names_the_kernel():
    inputs = torch.randn(1, 2, 4, 8).bfloat16(), torch.ones(1, 4, dtype=torch.bool)
    assert not fxlint.check(padded, inputs).shown
    finding = only_warning(lambda *each: 1 / padded(*each), *inputs)
    assert any("unless cuDNN runs it" in step.message for step in finding.steps)
