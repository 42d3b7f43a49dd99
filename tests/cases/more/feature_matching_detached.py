"""A vocoder's feature-matching loss detaches the whole difference instead of the real side, and teaches nothing."""
# source: https://github.com/yuval-reshef/StreamVC/issues/3

import torch
import torch.nn.functional as F
from torch import nn


class GeneratorLoss(nn.Module):
    def __init__(self, units=12, feature_weight=10.0):
        super().__init__()
        self.feature_weight = feature_weight
        self.generator = nn.Sequential(nn.ConvTranspose1d(units, 16, 8, stride=8), nn.ELU(), nn.Conv1d(16, 1, 7, padding=3), nn.Tanh())
        self.critic = nn.ModuleList([nn.Conv1d(1, 8, 15, stride=2), nn.Conv1d(8, 16, 9, stride=2)])
        self.verdict = nn.Conv1d(16, 1, 3)

    def features(self, wave):
        maps = []
        for layer in self.critic:
            wave = F.leaky_relu(layer(wave), 0.2)
            maps.append(wave)
        return maps

    def forward(self, units, wave):
        fake, real = self.features(self.generator(units)), self.features(wave)
        adversarial = (self.verdict(fake[-1]) - 1).square().mean()
        matching = sum(self.distance(f, r) for f, r in zip(fake, real))
        return adversarial + self.feature_weight * matching  # hazard: blocked-gradient


class Model(GeneratorLoss):
    def distance(self, fake, real):
        return (fake - real).abs().detach().mean()  # hazard: blocked-gradient


class Fixed(GeneratorLoss):
    def distance(self, fake, real):
        return (fake - real.detach()).abs().mean()


def get_inputs():
    return [torch.randn(2, 12, 20), 0.2 * torch.randn(2, 1, 160)]


# oracle
def goes_wrong(cls):
    net, inputs, grads = cls(), get_inputs(), []
    for net.feature_weight in (0.0, 10.0):
        grads.append(torch.autograd.grad(net(*inputs), net.generator[0].weight)[0])
    return torch.equal(*grads)
