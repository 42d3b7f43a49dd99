"""A multistep solver also takes its second-order correction on the step that lands on noise level 0."""
# source: https://github.com/huggingface/diffusers/issues/9007

import torch
from torch import nn


class Sampler(nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(channels + 1, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, channels, 3, padding=1))
        self.register_buffer("sigmas", torch.tensor([14.6, 6.3, 3.1, 1.6, 0.9, 0.53, 0.32, 0.0]))

    def forward(self, x, earlier_estimate, step):
        """One update from level `step` to the next; step runs from 1 to 6."""
        before, now, after = (self.sigmas[step + i].view(-1, 1, 1, 1) for i in (-1, 0, 1))
        scaled = x * (now.square() + 1).rsqrt()
        estimate = self.net(torch.cat([scaled, now.expand_as(x[:, :1])], dim=1))
        return self.update(x, estimate, earlier_estimate, before, now, after)


class Model(Sampler):
    def update(self, x, estimate, earlier, before, now, after):
        h = now.log() - after.log()  # hazard: domain, inf-arithmetic
        r = (before.log() - now.log()) / h  # hazard: div-by-zero, inf-arithmetic
        slope = (estimate - earlier) / r  # hazard: div-by-zero, inf-arithmetic
        return (after / now) * x - torch.expm1(-h) * (estimate + 0.5 * slope)


class Fixed(Sampler):
    def update(self, x, estimate, earlier, before, now, after):
        before, now = before.clamp(min=1e-4), now.clamp(min=1e-4)
        h = now.log() - after.clamp(min=1e-4).log()
        reach = h / (before.log() - now.log()).clamp(min=1e-4)
        slope = (estimate - earlier) * reach * (after > 0)
        keep = after / now
        return keep * x + (1 - keep) * (estimate + 0.5 * slope)


def get_inputs():
    return [2 * torch.randn(3, 4, 8, 8), torch.randn(3, 4, 8, 8), torch.tensor([1, 3, 4])]


# oracle
def goes_wrong(cls):
    net, (x, earlier, _) = cls(), get_inputs()
    out = net(x, earlier, torch.tensor([6, 6, 6]))
    out.mean().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
