"""InfoNCE with a learned temperature: padded negatives are set to -inf before the division, so its gradient is NaN."""
# source: https://github.com/NVIDIA-NeMo/Automodel/pull/3850

import torch
import torch.nn.functional as F
from torch import nn


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_tower = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 12))
        self.item_tower = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 12))
        self.log_temperature = nn.Parameter(torch.tensor(-3.0))

    def forward(self, queries, positives, negatives, present):
        q = F.normalize(self.query_tower(queries), dim=-1)
        in_batch = q @ F.normalize(self.item_tower(positives), dim=-1).T
        hard = torch.einsum("bd,bkd->bk", q, F.normalize(self.item_tower(negatives), dim=-1))
        temperature = self.log_temperature.clamp(-5.0, 0.0).exp()
        return F.cross_entropy(self.logits(in_batch, hard, present, temperature), torch.arange(q.shape[0]))


class Model(Retriever):
    def logits(self, in_batch, hard, present, temperature):
        hard = hard.masked_fill(~present, float("-inf"))  # hazard: inf-arithmetic, masked-nan-gradient
        return torch.cat([in_batch, hard], 1) / temperature  # hazard: inf-arithmetic, masked-nan-gradient, singular-gradient


class Fixed(Retriever):
    def logits(self, in_batch, hard, present, temperature):
        hard = (hard / temperature).masked_fill(~present, float("-inf"))
        return torch.cat([in_batch / temperature, hard], 1)


def get_inputs():
    return [torch.randn(6, 16), torch.randn(6, 16), torch.randn(6, 4, 16), torch.ones(6, 4, dtype=torch.bool)]


# oracle
def goes_wrong(cls):
    net, inputs = cls(), get_inputs()
    inputs[3][2, 3] = False  # one query has only three mined negatives
    out = net(*inputs)
    out.sum().backward()
    grads = [p.grad for p in net.parameters() if p.grad is not None]
    return not all(t.isfinite().all() for t in [out, *grads])
