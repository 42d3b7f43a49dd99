"""Experts are chosen by biased sigmoid scores and weighted by the raw ones, whose sum can underflow to 0."""
# source: https://github.com/sgl-project/sglang/pull/31017

import torch
import torch.nn.functional as F
from torch import nn


class Sparse(nn.Module):
    def __init__(self, dim=16, experts=8, k=2):
        super().__init__()
        self.k = k
        self.router = nn.Linear(dim, experts, bias=False)
        self.register_buffer("balance", torch.zeros(experts))
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(dim, 24), nn.SiLU(), nn.Linear(24, dim)) for _ in range(experts))

    def forward(self, hidden):
        logits = self.router(hidden)
        chosen = (logits.sigmoid() + self.balance).topk(self.k, dim=-1).indices
        weights = self.mix(logits.gather(-1, chosen))
        gates = torch.zeros_like(logits).scatter(-1, chosen, weights)
        outputs = torch.stack([expert(hidden) for expert in self.experts], dim=-2)
        return hidden + 2.5 * (gates[..., None] * outputs).sum(-2)


class Model(Sparse):
    def mix(self, logits):
        scores = logits.sigmoid()  # hazard: div-by-zero
        return scores / scores.sum(-1, keepdim=True)  # hazard: div-by-zero


class Fixed(Sparse):
    def mix(self, logits):
        return F.logsigmoid(logits).softmax(-1)


def get_inputs():
    return [torch.randn(2, 10, 16)]


# oracle
def goes_wrong(cls):
    net, (hidden,) = cls(), get_inputs()
    with torch.no_grad():
        net.router.weight[:, 3] = -1.0
    hidden[0, 0, 3] = 130.0  # a massive activation on the first token
    out = net(hidden)
    out.mean().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
