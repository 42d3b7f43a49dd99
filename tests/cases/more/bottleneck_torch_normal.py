"""A discriminator's variational bottleneck draws its code with torch.normal, so the adversarial loss never reaches the encoder."""
# source: https://github.com/Unity-Technologies/ml-agents/pull/5546

import torch
import torch.nn.functional as F
from torch import nn


class BottleneckCritic(nn.Module):
    def __init__(self, features=14, code=8, beta=0.1):
        super().__init__()
        self.beta = beta
        self.encoder = nn.Sequential(nn.Linear(features, 32), nn.SiLU(), nn.Linear(32, code))
        self.spread = nn.Parameter(torch.zeros(code))
        self.judge = nn.Linear(code, 1)

    def forward(self, samples, is_real):
        mean = self.encoder(samples)
        std = (F.softplus(self.spread) + 1e-3).expand_as(mean)
        logit = self.judge(self.draw(mean, std)).squeeze(1)
        kl = (0.5 * (mean.square() + std.square() - 1) - std.log()).sum(1).mean()
        return F.binary_cross_entropy_with_logits(logit, is_real.float()) + self.beta * kl


class Model(BottleneckCritic):
    def draw(self, mean, std):
        return torch.normal(mean, std)  # hazard: blocked-gradient


class Fixed(BottleneckCritic):
    def draw(self, mean, std):
        return mean + std * torch.randn_like(mean)


def get_inputs():
    return [torch.randn(12, 14), torch.arange(12) < 6]


# oracle
def goes_wrong(cls):
    net = cls(beta=0.0)  # leaves the adversarial term alone
    net(*get_inputs()).backward()
    return all(p.grad is None or not p.grad.any() for p in net.encoder.parameters())
