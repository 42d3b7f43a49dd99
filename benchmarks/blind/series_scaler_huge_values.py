"""A forecaster standardises each window by its observed steps, and squaring values near 1e20 leaves float32."""
# source: https://github.com/awslabs/gluonts/pull/3312

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self, context=24, horizon=6):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2 * context, 32), nn.GELU(), nn.Linear(32, horizon))

    def forward(self, past, is_observed):
        seen = is_observed.float()
        count = seen.sum(1, keepdim=True).clamp(min=1)
        level, scale = self.statistics(past, seen, count)
        scaled = (past - level) / scale * seen
        return level + scale * self.net(torch.cat([scaled, seen], 1))  # hazard: exp-overflow, non-finite-result


class Model(Forecaster):
    def statistics(self, past, seen, count):
        level = (past * seen).sum(1, keepdim=True) / count
        variance = ((past - level) * seen).square().sum(1, keepdim=True) / count  # hazard: exp-overflow, non-finite-result
        return level, (variance + 1e-5).sqrt()


class Fixed(Forecaster):
    def statistics(self, past, seen, count):
        wide = past.double()
        level = (wide * seen).sum(1, keepdim=True) / count
        variance = ((wide - level) * seen).square().sum(1, keepdim=True) / count
        return level.float(), (variance + 1e-5).sqrt().float()


def get_inputs():
    return [200 + 30 * torch.randn(5, 24), torch.rand(5, 24) > 0.1]


# oracle
def goes_wrong(cls):
    past, is_observed = get_inputs()
    past[0] = 6e20 + 1e20 * torch.randn(24)  # a network's hashes per second
    return not cls()(past, is_observed).isfinite().all()
