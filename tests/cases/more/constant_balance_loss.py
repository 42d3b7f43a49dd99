"""The expert-balancing loss averages gates that were normalised over the same axis, so it is a constant with no slope."""
# source: https://github.com/huggingface/transformers/issues/28093

import torch
import torch.nn.functional as F
from torch import nn


class SparseLayer(nn.Module):
    def __init__(self, vocab=64, dim=16, experts=8, k=2):
        super().__init__()
        self.n, self.k = experts, k
        self.embed = nn.Embedding(vocab, dim)
        self.norm = nn.LayerNorm(dim)
        self.router = nn.Linear(dim, experts, bias=False)
        self.experts = nn.Parameter(0.1 * torch.randn(experts, dim, dim))

    def forward(self, ids):
        h = self.norm(self.embed(ids)).flatten(0, 1)
        scores = self.router(h)
        best, chosen = scores.topk(self.k, -1)
        gates = best.softmax(-1)
        outputs = F.silu(torch.einsum("td,tkde->tke", h, self.experts[chosen]))
        routed = F.one_hot(chosen, self.n).amax(1).float()
        return h + (gates[..., None] * outputs).sum(1), self.balance(scores, gates, routed)


class Model(SparseLayer):
    def balance(self, scores, gates, routed):
        load = routed.mean(0)
        confidence = gates.mean(-1)  # hazard: blocked-gradient
        return self.n**2 * (load * confidence[:, None]).mean()  # hazard: blocked-gradient


class Fixed(SparseLayer):
    def balance(self, scores, gates, routed):
        load = routed.mean(0)
        confidence = scores.softmax(-1).mean(0)
        return self.n * (load * confidence).sum()


def get_inputs():
    return [torch.randint(0, 64, (4, 12))]


# oracle
def goes_wrong(cls):
    net = cls()
    net(*get_inputs())[1].backward()
    return net.router.weight.grad.abs().max() < 1e-6
