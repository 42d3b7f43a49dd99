"""A learnable Gabor filterbank limits its centres and widths with gradients switched off, so the filters never move."""
# source: https://github.com/denfed/leaf-audio-pytorch/pull/4

import math

import torch
import torch.nn.functional as F
from torch import nn


class KeywordNet(nn.Module):
    def __init__(self, filters=12, taps=65, words=6):
        super().__init__()
        self.shape = nn.Parameter(torch.stack([torch.linspace(0.2, 2.8, filters), torch.linspace(14, 5, filters)], 1))
        self.register_buffer("time", torch.arange(taps).float() - taps // 2)
        self.head = nn.Sequential(nn.Conv1d(filters, 16, 3, padding=1), nn.GELU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, words))

    def forward(self, wave, word):
        centre, width = self.limited()
        envelope = torch.exp(-0.5 * (self.time / width) ** 2) / (math.sqrt(2 * math.pi) * width)
        phase = centre * self.time
        real = F.conv1d(wave, (envelope * phase.cos())[:, None], padding="same")
        imag = F.conv1d(wave, (envelope * phase.sin())[:, None], padding="same")
        energy = F.avg_pool1d(real.square() + imag.square(), 40)
        return F.cross_entropy(self.head(torch.log(energy + 1e-5)), word)


class Model(KeywordNet):
    def limited(self):
        with torch.no_grad():  # hazard: blocked-gradient
            centre = self.shape[:, :1].clamp(0, math.pi)  # hazard: blocked-gradient
            width = self.shape[:, 1:].clamp(1.5, 24)  # hazard: blocked-gradient
        return centre, width


class Fixed(KeywordNet):
    def limited(self):
        return self.shape[:, :1].clamp(0, math.pi), self.shape[:, 1:].clamp(1.5, 24)


def get_inputs():
    return [2 * torch.rand(3, 1, 400) - 1, torch.randint(0, 6, (3,))]


# oracle
def goes_wrong(cls):
    net = cls()
    net(*get_inputs()).backward()
    return net.shape.grad is None or not net.shape.grad.any()
