"""A generator samples replacement tokens with float16 Gumbel noise, whose exponential draw now and then rounds to 0."""
# source: https://github.com/pytorch/pytorch/issues/41663

import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self, vocab=1000, dim=16, tau=1.0):
        super().__init__()
        self.tau = tau
        self.embed = nn.Embedding(vocab, dim)
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, vocab)
        self.judge = nn.Linear(dim, 1)

    def forward(self, ids):
        h = self.norm(self.embed(ids))
        with torch.autocast("cpu", dtype=torch.float16):
            logits = self.head(h)
        soft_tokens = self.relax(logits).float()
        return self.judge(soft_tokens @ self.embed.weight).squeeze(-1)


class Model(Generator):
    def relax(self, logits):
        noise = -torch.empty_like(logits).exponential_().log()  # hazard: domain
        return ((logits + noise) / self.tau).softmax(-1)  # hazard: domain, inf-arithmetic


class Fixed(Generator):
    def relax(self, logits):
        logits = logits.float()
        noise = -torch.empty_like(logits).exponential_().clamp(min=1e-20).log()
        return ((logits + noise) / self.tau).softmax(-1)


def get_inputs():
    return [torch.randint(0, 1000, (4, 16))]


# oracle
def goes_wrong(cls):
    net, inputs = cls(), get_inputs()
    torch.manual_seed(20)  # about one step in 500 draws such a value
    return not net(*inputs).isfinite().all()
