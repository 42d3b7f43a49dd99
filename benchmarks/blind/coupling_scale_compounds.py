"""Affine couplings exponentiate a raw log-scale, and each layer's stretch feeds the next layer's exponent."""
# source: https://github.com/VincentStimper/normalizing-flows/issues/47

import torch
from torch import nn


class Flow(nn.Module):
    def __init__(self, dim=6, depth=4):
        super().__init__()
        self.maps = nn.ModuleList(nn.Sequential(nn.Linear(dim // 2, 24), nn.LeakyReLU(), nn.Linear(24, dim)) for _ in range(depth))

    def forward(self, x):
        kept, moved = x.chunk(2, dim=1)
        log_det = x.new_zeros(x.shape[0])
        for conditioner in self.maps:
            params = conditioner(kept)
            moved, log_scale = self.couple(moved, params[:, 0::2], params[:, 1::2])
            log_det = log_det + log_scale.sum(1)
            kept, moved = moved, kept
        z = torch.cat([kept, moved], dim=1)
        return (0.5 * z.square().sum(1) - log_det).mean()


class Model(Flow):
    def couple(self, half, shift, log_scale):
        return half * log_scale.exp() + shift, log_scale  # hazard: exp-overflow


class Fixed(Flow):
    def couple(self, half, shift, log_scale):
        log_scale = 2 * torch.tanh(log_scale / 2)
        return half * log_scale.exp() + shift, log_scale


def get_inputs():
    return [torch.randn(16, 6)]


# oracle
def goes_wrong(cls):
    net, (x,) = cls(), get_inputs()
    with torch.no_grad():
        for conditioner in net.maps:
            conditioner[2].weight.mul_(3)  # trained weights, a few times their first size
    out = net(8 * x)  # a batch from the tails
    out.backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
