"""A mesh smoothness term takes the length of each vertex's Laplacian by hand, and on a flat patch that length is 0."""
# source: https://github.com/akanazawa/cmr/issues/11

import torch
import torch.nn.functional as F
from torch import nn


class SheetFromImage(nn.Module):
    def __init__(self, side=6):
        super().__init__()
        ticks = torch.arange(side).float()
        grid = torch.cartesian_prod(ticks, ticks)
        linked = ((grid[:, None] - grid[None]).abs().sum(-1) == 1).float()
        self.register_buffer("laplacian", linked - linked.sum(1).diag())
        self.register_buffer("template", F.pad(grid / 4, (0, 1)))
        self.encoder = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GELU(), nn.Flatten(), nn.Linear(128, 24), nn.GELU())
        self.offset = nn.Linear(24, 3 * side * side)

    def forward(self, images, scan):
        vertices = self.template + self.offset(self.encoder(images)).view(len(images), -1, 3)
        return F.smooth_l1_loss(vertices, scan) + 0.1 * self.length(self.laplacian @ vertices).mean()


class Model(SheetFromImage):
    def length(self, bend):
        return bend.square().sum(-1).sqrt()  # hazard: singular-gradient, domain


class Fixed(SheetFromImage):
    def length(self, bend):
        return (bend.square().sum(-1) + 1e-10).sqrt()


def get_inputs():
    return [torch.rand(3, 3, 16, 16), torch.rand(3, 36, 3)]


# oracle
def goes_wrong(cls):
    net = cls()
    nn.init.zeros_(net.offset.weight)  # training starts from the undeformed template
    nn.init.zeros_(net.offset.bias)
    loss = net(*get_inputs())
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
