"""Attention in float16 can overflow in the backward pass while the forward pass stays finite.

    fxlint check examples/half_attention.py:TwoViewAttention         # fp16-attention, at the cast
    fxlint check examples/half_attention.py:FixedTwoViewAttention    # nothing

Each token is listed twice and the two results are averaged. That looks like the mean in
scatter_mean.py, but here every count is 2, and fxlint proves the division safe.
"""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WINDOW = 24, 8


def mean_by_token(values, token, tokens):
    total = torch.zeros(tokens, WIDTH).index_add(0, token, values)
    count = torch.zeros(tokens).index_add(0, token, torch.ones(token.shape))
    return total / count[:, None]


class TwoViewAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def attend(self, qkv):
        q, k, v = qkv.half().chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v).float()

    def forward(self, x):
        n = x.shape[0]
        token = torch.cat([torch.arange(n), torch.arange(n)])
        windows = self.qkv(x[token]).view(-1, 1, WINDOW, 3 * WIDTH)
        return mean_by_token(self.attend(windows).reshape(-1, WIDTH), token, n)


class FixedTwoViewAttention(TwoViewAttention):
    def attend(self, qkv):
        q, k, v = qkv.bfloat16().chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v).float()


def get_inputs():
    return (torch.randn(36, WIDTH),)
