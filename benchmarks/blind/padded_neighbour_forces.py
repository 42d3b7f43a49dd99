"""Neighbour lists are padded with atom 0, which is at distance 0 from itself, and masking the filters does not save the force loss."""
# source: https://github.com/atomistic-machine-learning/schnetpack/pull/6

import torch
import torch.nn.functional as F
from torch import nn


class FilterPotential(nn.Module):
    def __init__(self, dim=12, basis=8):
        super().__init__()
        self.element = nn.Embedding(10, dim)
        self.register_buffer("centres", torch.linspace(0, 5, basis))
        self.filter = nn.Sequential(nn.Linear(basis, dim), nn.Softplus(), nn.Linear(dim, dim))
        self.energy = nn.Sequential(nn.Linear(dim, dim), nn.Softplus(), nn.Linear(dim, 1))

    def forward(self, numbers, positions, neighbours, is_neighbour, forces):
        positions = positions.detach().requires_grad_()
        molecule = torch.arange(len(numbers))[:, None, None]
        offsets = positions[molecule, neighbours] - positions[:, :, None]
        basis = torch.exp(-2 * (self.distance(offsets)[..., None] - self.centres).square())
        h = self.element(numbers)
        h = h + (h[molecule, neighbours] * self.filter(basis) * is_neighbour[..., None]).sum(2)  # hazard: masked-nan-gradient
        (slope,) = torch.autograd.grad(self.energy(h).sum(), positions, create_graph=True)  # hazard: singular-gradient, masked-nan-gradient
        return F.mse_loss(-slope, forces)


class Model(FilterPotential):
    def distance(self, offsets):
        return offsets.square().sum(-1).sqrt()  # hazard: singular-gradient, masked-nan-gradient, domain


class Fixed(FilterPotential):
    def distance(self, offsets):
        return (offsets.square().sum(-1) + 1e-8).sqrt()


def get_inputs():
    neighbours = ((torch.arange(5)[:, None] + torch.arange(1, 5)) % 5).repeat(2, 1, 1)
    return [torch.randint(1, 10, (2, 5)), 1.5 * torch.randn(2, 5, 3), neighbours, torch.ones(2, 5, 4, dtype=torch.bool), torch.randn(2, 5, 3)]


# oracle
def goes_wrong(cls):
    net, (numbers, positions, neighbours, is_neighbour, forces) = cls(), get_inputs()
    is_neighbour[1] = neighbours[1] != 4  # the second molecule has four atoms
    is_neighbour[1, 4], numbers[1, 4], forces[1, 4] = False, 0, 0
    loss = net(numbers, positions, neighbours * is_neighbour, is_neighbour, forces)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
