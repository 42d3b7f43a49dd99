"""A vocoder flow takes logdet of its channel-mixing matrix, which is NaN once the determinant is negative."""
# source: https://github.com/NVIDIA/waveglow/issues/35

import torch
import torch.nn.functional as F
from torch import nn


class FlowStep(nn.Module):
    def __init__(self, group=8, mels=10):
        super().__init__()
        self.group = group
        rotation = torch.linalg.qr(torch.randn(group, group)).Q
        rotation[:, 0] *= rotation.det().sign()
        self.mix = nn.Parameter(rotation.contiguous())
        self.coupling = nn.Sequential(nn.Conv1d(group // 2 + mels, 16, 3, padding=1), nn.Tanh(), nn.Conv1d(16, group, 1))

    def forward(self, audio, mel):
        x = audio.unflatten(1, (-1, self.group)).transpose(1, 2)
        kept, moved = F.conv1d(x, self.mix.unsqueeze(-1)).chunk(2, 1)
        log_scale, shift = self.coupling(torch.cat([kept, mel], 1)).chunk(2, 1)
        log_scale = 2 * log_scale.tanh()
        z = torch.cat([kept, moved * log_scale.exp() + shift], 1)
        volume = log_scale.sum() + x.size(0) * x.size(2) * self.log_volume()
        return (0.5 * z.square().sum() - volume) / z.numel()


class Model(FlowStep):
    def log_volume(self):
        return torch.logdet(self.mix)  # hazard: domain, non-finite-result


class Fixed(FlowStep):
    def log_volume(self):
        return torch.linalg.slogdet(self.mix).logabsdet


def get_inputs():
    return [0.2 * torch.randn(2, 160), torch.randn(2, 10, 20)]


# oracle
def goes_wrong(cls):
    net = cls()
    with torch.no_grad():
        net.mix[:, 0] *= -1  # a checkpoint whose matrix is a reflection, and as invertible as before
    out = net(*get_inputs())
    out.sum().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
