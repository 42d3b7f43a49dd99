"""Point features are averaged per cloud in float16, where the running count stops at 2048."""
# source: https://github.com/rusty1s/pytorch_scatter/issues/269

import torch
from torch import nn


class CloudEncoder(nn.Module):
    def __init__(self, dim=16, clouds=4):
        super().__init__()
        self.clouds = clouds
        self.pointwise = nn.Sequential(nn.Linear(3, dim), nn.ReLU(), nn.Linear(dim, dim), nn.Tanh())
        self.classify = nn.Linear(dim, 5)

    def forward(self, points, cloud):
        features = self.pointwise(points).half()
        return self.classify(self.average(features, cloud).float())


class Model(CloudEncoder):
    def average(self, features, cloud):
        total = features.new_zeros(self.clouds, features.shape[1])
        total = total.index_add(0, cloud, features)  # hazard: lossy-accumulation, half-overflow
        ones = features.new_ones(len(cloud))
        count = features.new_zeros(self.clouds).index_add(0, cloud, ones)  # hazard: lossy-accumulation, inexact-integer
        return total / count.clamp(min=1)[:, None]  # hazard: lossy-accumulation


class Fixed(CloudEncoder):
    def average(self, features, cloud):
        total = torch.zeros(self.clouds, features.shape[1]).index_add(0, cloud, features.float())
        count = cloud.new_zeros(self.clouds).index_add(0, cloud, torch.ones_like(cloud))
        return total / count.clamp(min=1)[:, None]


def get_inputs():
    return [torch.randn(256, 3), torch.arange(256) // 64]


# oracle
def goes_wrong(cls):
    net, points = cls(), torch.randn(10000, 3)
    with torch.no_grad():
        got = net(points, torch.zeros(10000, dtype=torch.long))[0]
        wanted = net.classify(net.pointwise(points).mean(0))
    return bool((got - wanted).abs().max() > 0.02)
