"""Attention with a sigmoid kernel divides by each query's total, which is 0 when the query opposes every key."""
# source: https://github.com/qitianwu/DIFFormer/issues/3

import torch
import torch.nn.functional as F
from torch import nn


class AllPairs(nn.Module):
    def __init__(self, features=10, heads=2, width=16):
        super().__init__()
        self.heads, self.width = heads, width
        self.stem = nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width), nn.ReLU())
        self.query, self.key, self.value = (nn.Linear(width, heads * width) for _ in range(3))
        self.head = nn.Linear(width, 4)

    def forward(self, items):
        h = self.stem(items)
        q, k, v = (layer(h).view(-1, self.heads, self.width) for layer in (self.query, self.key, self.value))
        weights = self.attend(torch.einsum("qhd,khd->hqk", q, k))
        mixed = torch.einsum("hqk,khd->qhd", weights, v).mean(1)
        return self.head(0.5 * (h + mixed))


class Model(AllPairs):
    def attend(self, scores):
        affinity = torch.sigmoid(scores)  # hazard: div-by-zero
        total = affinity @ affinity.new_ones(affinity.shape[-1], 1)  # hazard: div-by-zero
        return affinity / total  # hazard: div-by-zero


class Fixed(AllPairs):
    def attend(self, scores):
        return torch.softmax(F.logsigmoid(scores), dim=-1)


def get_inputs():
    return [torch.randn(20, 10)]


# oracle
def goes_wrong(cls):
    net = cls()
    with torch.no_grad():
        net.query.bias.fill_(3.0)  # queries and keys have drifted to opposite sides
        net.key.bias.fill_(-3.0)
    out = net(*get_inputs())
    out.mean().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
