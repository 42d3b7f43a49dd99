"""The `torch.compile` backend follows a count across a graph break. It needs no `import fxlint`.

python examples/compiled.py
"""

import torch


def voxel_mean(values, voxel):
    total = torch.zeros(27).scatter_add(0, voxel, values)
    count = torch.zeros(27).scatter_add(0, voxel, torch.ones_like(values))
    print("dynamo breaks the graph here")
    return total / count


if __name__ == "__main__":
    pool = torch.compile(voxel_mean, backend="fxlint")
    pool(torch.randn(108), torch.arange(108) % 27)
