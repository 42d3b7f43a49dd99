"""Hand-written and fused attention differ by 3e-7. Is that a bug?

    fxlint compare examples/two_attentions.py:manual examples/two_attentions.py:fused

A wrong scale is one, even in float16, where rounding is larger than its effect:

    fxlint compare examples/two_attentions.py:misscaled examples/two_attentions.py:fused --dtype float16
"""

import torch
import torch.nn.functional as F


def manual(q, k, v):
    scores = q @ k.transpose(-2, -1) * 64**-0.5
    weights = scores.softmax(dim=-1)
    return weights @ v


def misscaled(q, k, v):
    scores = q @ k.transpose(-2, -1) * 63**-0.5
    weights = scores.softmax(dim=-1)
    return weights @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def get_inputs():
    return [torch.rand(1, 12, 224, 64) for _ in range(3)]
