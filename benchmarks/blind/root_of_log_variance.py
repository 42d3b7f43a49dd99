"""One variance mode of a reverse diffusion step returns a logarithm, and the step takes its root like the others."""
# source: https://github.com/huggingface/diffusers/issues/14569

import torch
import torch.nn.functional as F
from torch import nn


class Reverse(nn.Module):
    def __init__(self, dim=12, steps=100):
        super().__init__()
        self.time = nn.Embedding(steps, 32)
        self.inp, self.out = nn.Linear(dim, 32), nn.Linear(32, dim)
        betas = torch.linspace(1e-3, 0.1, steps)
        self.register_buffer("betas", betas)
        self.register_buffer("noise_weight", betas / (1 - (1 - betas).cumprod(0)).sqrt())
        self.register_buffer("gain", (1 - betas).rsqrt())

    def forward(self, x, t, log_mode):
        """log_mode says, per request, whether the variance is handled as its logarithm."""
        predicted = self.out(F.silu(self.inp(x) + self.time(t)))
        mean = self.gain[t, None] * (x - self.noise_weight[t, None] * predicted)
        width = self.width(self.betas[t], log_mode)
        return mean + (width * (t > 0))[:, None] * torch.randn_like(x)


class Model(Reverse):
    def width(self, beta, log_mode):
        variance = torch.where(log_mode, beta.log(), beta)  # hazard: domain
        return variance**0.5  # hazard: domain


class Fixed(Reverse):
    def width(self, beta, log_mode):
        return torch.where(log_mode, (0.5 * beta.log()).exp(), beta**0.5)


def get_inputs():
    return [torch.randn(4, 12), torch.randint(0, 100, (4,)), torch.zeros(4, dtype=torch.bool)]


# oracle
def goes_wrong(cls):
    net, (x, t, log_mode) = cls(), get_inputs()
    out = net(x, t, ~log_mode)
    out.mean().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
