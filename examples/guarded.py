"""Train under the guard, until a batch leaves a voxel empty."""

import torch
from scatter_mean import VoxelPool, get_inputs

import fxlint

model = fxlint.guard(VoxelPool())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 101):
    points, voxel = get_inputs()
    if step == 41:
        voxel[voxel == 13] = 0
    model(points, voxel).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
