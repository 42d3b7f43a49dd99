"""Local attention splits its distance decay between queries and keys by absolute position, and a long input overflows both halves."""
# source: https://github.com/lucidrains/local-attention/issues/14

import torch
from torch import nn


class WindowAttention(nn.Module):
    def __init__(self, vocab=64, dim=16, window=16):
        super().__init__()
        self.window, self.span = window, window // 2
        self.embed = nn.Embedding(vocab, dim)
        self.norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.register_buffer("zeta", (torch.arange(dim) + 0.4 * dim) / (1.4 * dim))

    def forward(self, ids):
        q, k, v = self.qkv(self.norm(self.embed(ids))).chunk(3, -1)
        q, k = self.decay(q, k, torch.arange(ids.shape[1]))
        q, k, v = (t.unflatten(1, (-1, self.window)) for t in (q, k, v))
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5  # hazard: exp-overflow
        future = torch.ones(self.window, self.window, dtype=torch.bool).triu(1)
        return (scores.masked_fill(future, float("-inf")).softmax(-1) @ v).flatten(1, 2)


class Model(WindowAttention):
    def decay(self, q, k, position):
        power = (position - q.shape[1] // 2) / self.span
        factor = self.zeta ** power[:, None]  # hazard: exp-overflow
        return q * factor, k / factor  # hazard: exp-overflow, div-by-zero


class Fixed(WindowAttention):
    def decay(self, q, k, position):
        power = (position % self.window - self.window // 2) / self.span
        factor = self.zeta ** power[:, None]
        return q * factor, k / factor


def get_inputs():
    return [torch.randint(0, 64, (2, 64))]


# oracle
def goes_wrong(cls):
    return not cls()(torch.randint(0, 64, (1, 2048))).isfinite().all()
