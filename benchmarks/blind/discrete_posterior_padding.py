"""The posterior of a categorical diffusion is divided by the chance of the noisy state, which is 0 on padded nodes."""
# source: https://github.com/cvignac/DiGress/issues/98

import torch
import torch.nn.functional as F
from torch import nn


class Denoiser(nn.Module):
    def __init__(self, kinds=5, steps=50):
        super().__init__()
        self.kinds = kinds
        self.net = nn.Sequential(nn.Linear(kinds + 1, 24), nn.ReLU(), nn.Linear(24, kinds))
        self.register_buffer("stay", torch.linspace(0.98, 0.85, steps))
        self.register_buffer("survive", self.stay.cumprod(0))

    def transition(self, keep):
        keep = keep[:, None, None]
        return keep * torch.eye(self.kinds) + (1 - keep) / self.kinds

    def forward(self, noisy_kinds, present, t):
        """The distribution of each node one step earlier; t runs from 1 to 49."""
        noisy = F.one_hot(noisy_kinds, self.kinds).float() * present[..., None]
        clock = (t / 50)[:, None, None].expand(-1, noisy.shape[1], 1)
        clean = self.net(torch.cat([noisy, clock], dim=-1)).softmax(-1)
        joint = (noisy @ self.transition(self.stay[t]).mT) * (clean @ self.transition(self.survive[t - 1]))
        evidence = ((clean @ self.transition(self.survive[t])) * noisy).sum(-1, keepdim=True)
        return self.posterior(joint, evidence, present[..., None])


class Model(Denoiser):
    def posterior(self, joint, evidence, present):
        return joint / evidence * present  # hazard: div-by-zero, masked-nan-gradient


class Fixed(Denoiser):
    def posterior(self, joint, evidence, present):
        return joint / evidence.clamp(min=1e-6) * present


def get_inputs():
    return [torch.randint(0, 5, (3, 7)), torch.ones(3, 7, dtype=torch.bool), torch.randint(1, 50, (3,))]


# oracle
def goes_wrong(cls):
    net, (kinds, present, t) = cls(), get_inputs()
    present[1, 5:] = False  # a smaller molecule
    out = net(kinds, present, t)
    out.square().mean().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
