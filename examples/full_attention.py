"""Attention in float32 draws no warning, fused or written out.

    fxlint check examples/full_attention.py:Fused examples/full_attention.py:WrittenOut

Ask whether it would survive half precision:

    fxlint check examples/full_attention.py:WrittenOut --dtype float16
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 32, 4


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class WrittenOut(Fused):
    def attend(self, q, k, v):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        return scores.softmax(dim=-1) @ v


def get_inputs():
    return (torch.randn(2, 10, WIDTH),)
