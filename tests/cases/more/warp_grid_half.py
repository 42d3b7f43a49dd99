"""Backward warping with a float16 pixel grid: past column 2048 neighbouring pixels share one coordinate."""
# source: https://github.com/pytorch/pytorch/issues/94816

import torch
import torch.nn.functional as F
from torch import nn


class FlowWarp(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(6, 8, 3, padding=1), nn.PReLU(8))
        self.to_flow = nn.Conv2d(8, 2, 3, padding=1)

    def forward(self, previous, current):
        with torch.autocast("cpu", dtype=torch.float16):
            flow = self.to_flow(self.encode(torch.cat([previous, current], dim=1)))
        height, width = flow.shape[2:]
        x, y = self.positions(flow, height, width)
        grid = torch.stack([(2 * x.float() + 1) / width - 1, (2 * y.float() + 1) / height - 1], dim=-1)
        return F.grid_sample(previous, grid, padding_mode="border", align_corners=False)


class Model(FlowWarp):
    def positions(self, flow, height, width):
        columns = torch.arange(width, dtype=flow.dtype)  # hazard: inexact-integer
        rows = torch.arange(height, dtype=flow.dtype)  # hazard: inexact-integer
        return columns + flow[:, 0], rows[:, None] + flow[:, 1]  # hazard: inexact-integer


class Fixed(FlowWarp):
    def positions(self, flow, height, width):
        columns = torch.arange(width, dtype=torch.float32)
        rows = torch.arange(height, dtype=torch.float32)
        return columns + flow[:, 0].float(), rows[:, None] + flow[:, 1].float()


def get_inputs():
    return [torch.rand(1, 3, 24, 40), torch.rand(1, 3, 24, 40)]


# oracle
def goes_wrong(cls):
    net, strip = cls(), torch.rand(1, 3, 4, 3840)
    with torch.no_grad():  # a still scene: zero flow must give the frame back
        net.to_flow.weight.zero_()
        net.to_flow.bias.zero_()
        return (net(strip, strip) - strip).abs().max() > 0.05
