"""A potential gathers its bond pairs with gradients off, so the angular energy adds nothing to the forces."""
# source: https://github.com/materialyzeai/matgl/issues/834

import torch
import torch.nn.functional as F
from torch import nn


class AnglePotential(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, dim), nn.SiLU(), nn.Linear(dim, 1))
        self.triple = nn.Sequential(nn.Linear(3, dim), nn.SiLU(), nn.Linear(dim, 1, bias=False))

    def forward(self, positions, bonds, bond_pairs):
        positions = positions.detach().requires_grad_()
        vector = positions[bonds[1]] - positions[bonds[0]]
        length = (vector.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        arms, arm_lengths = self.line_graph(vector, length, bond_pairs)
        cosine = (arms[0] / arm_lengths[0] * arms[1] / arm_lengths[1]).sum(-1, keepdim=True)
        energy = self.pair(length).sum() + self.triple(torch.cat([cosine, arm_lengths[0], arm_lengths[1]], -1)).sum()
        (slope,) = torch.autograd.grad(energy, positions, create_graph=True)
        return energy, -slope


class Model(AnglePotential):
    def line_graph(self, vector, length, bond_pairs):
        with torch.no_grad():  # hazard: blocked-gradient
            return vector[bond_pairs], length[bond_pairs]  # hazard: blocked-gradient


class Fixed(AnglePotential):
    def line_graph(self, vector, length, bond_pairs):
        return vector[bond_pairs], length[bond_pairs]


def get_inputs():
    bonds = torch.tensor([[0, 0, 0, 1, 1], [1, 2, 3, 4, 5]])
    return [1.2 * torch.randn(6, 3), bonds, torch.tensor([[0, 0, 1, 3], [1, 2, 2, 4]])]


# oracle
def goes_wrong(cls):
    net = cls()
    _, forces = net(*get_inputs())
    F.mse_loss(forces, torch.randn(6, 3)).backward()
    return all(p.grad is None or not p.grad.any() for p in net.triple.parameters())
