"""Ordinal depth labels come from the log of a sparse depth map, whose holes are 0 and turn into a wild bin index."""
# source: https://github.com/dontLoveBugs/DORN_pytorch/issues/23

import math

import torch
import torch.nn.functional as F
from torch import nn


class OrdinalDepth(nn.Module):
    def __init__(self, bins=12, near=1.0, far=80.0):
        super().__init__()
        self.bins, self.near, self.far = bins, near, far
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, bins, 3, padding=2, dilation=2))

    def forward(self, images, depth):
        logits = self.net(images)
        # Entry k scores "beyond the first k thresholds and short of the rest".
        table = F.pad(logits.cumsum(1), (0, 0, 0, 0, 1, 0)) + F.logsigmoid(-logits).sum(1, keepdim=True)
        likelihood = table.gather(1, self.label(depth))  # hazard: index-out-of-bounds
        measured = depth > 0
        return -(likelihood * measured).sum() / measured.sum().clamp(min=1)


class Model(OrdinalDepth):
    def label(self, depth):
        position = torch.log(depth.clamp(max=self.far) / self.near) / math.log(self.far / self.near)  # hazard: domain
        return (self.bins * position).long()  # hazard: float-to-int, index-out-of-bounds


class Fixed(OrdinalDepth):
    def label(self, depth):
        position = torch.log(depth.clamp(self.near, self.far) / self.near) / math.log(self.far / self.near)
        return (self.bins * position).long().clamp(0, self.bins)


def get_inputs():
    return [torch.rand(2, 3, 10, 14), 2 + 60 * torch.rand(2, 1, 10, 14)]


# oracle
def goes_wrong(cls):
    images, depth = get_inputs()
    depth[:, :, :3] = 0  # the sky gives no lidar return
    try:
        return not cls()(images, depth).isfinite()
    except RuntimeError as error:
        return "out of bounds" in str(error)
