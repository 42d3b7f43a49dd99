"""Averaging point features into voxels divides by 0 for a voxel that holds no point.

    fxlint check examples/scatter_mean.py:VoxelPool         # div-by-zero, caused by the scatter
    fxlint check examples/scatter_mean.py:FixedVoxelPool    # nothing

The example batch fills every voxel, so a test on it passes.
"""

import torch
from torch import nn

VOXELS, WIDTH = 27, 16


class VoxelPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(3, WIDTH)

    def forward(self, points, voxel):
        features = self.encode(points)
        index = voxel[:, None].expand_as(features)
        total = torch.zeros(VOXELS, WIDTH).scatter_add(0, index, features)
        count = torch.zeros(VOXELS).scatter_add(0, voxel, torch.ones(voxel.shape))
        return total / count[:, None]


class FixedVoxelPool(VoxelPool):
    def forward(self, points, voxel):
        features = self.encode(points)
        index = voxel[:, None].expand_as(features)
        total = torch.zeros(VOXELS, WIDTH).scatter_add(0, index, features)
        count = torch.zeros(VOXELS).scatter_add(0, voxel, torch.ones(voxel.shape))
        return total / count[:, None].clamp(min=1)


def get_inputs():
    return torch.randn(108, 3), torch.arange(108) % VOXELS
