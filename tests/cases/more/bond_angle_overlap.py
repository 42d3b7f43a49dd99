"""Angular symmetry functions with a hand-written cosine: two atoms at one position give a bond of length 0."""
# source: https://github.com/aiqm/torchani/pull/561

import torch
from torch import nn


class AngularPotential(nn.Module):
    def __init__(self, cutoff=3.5, sections=8):
        super().__init__()
        self.cutoff = cutoff
        self.register_buffer("shifts", (torch.arange(sections) + 0.5) * torch.pi / sections)
        self.element = nn.Embedding(4, sections)
        self.energy = nn.Sequential(nn.Linear(2 * sections, 24), nn.CELU(0.1), nn.Linear(24, 1))

    def forward(self, species, positions, triples):
        centre, left, right = triples
        u, v = positions[left] - positions[centre], positions[right] - positions[centre]
        ru, rv = u.norm(dim=-1), v.norm(dim=-1)
        angle = torch.acos(0.95 * self.cosine((u * v).sum(-1), ru, rv))  # hazard: div-by-zero
        envelope = self.envelope(ru) * self.envelope(rv)
        terms = ((1 + torch.cos(angle[:, None] - self.shifts)) / 2) ** 8 * envelope[:, None]
        descriptor = terms.new_zeros(len(positions), terms.shape[1]).index_add(0, centre, terms)
        return self.energy(torch.cat([descriptor, self.element(species)], -1)).sum()

    def envelope(self, r):
        return 0.5 + 0.5 * torch.cos(r.clamp(max=self.cutoff) * torch.pi / self.cutoff)


class Model(AngularPotential):
    def cosine(self, dot, ru, rv):
        return dot / (ru * rv)  # hazard: div-by-zero


class Fixed(AngularPotential):
    def cosine(self, dot, ru, rv):
        return dot / (ru * rv).clamp(min=1e-10)


def get_inputs():
    return [torch.randint(0, 4, (6,)), 1.2 * torch.randn(6, 3), torch.combinations(torch.arange(6), 3).T]


# oracle
def goes_wrong(cls):
    net, (species, positions, triples) = cls(), get_inputs()
    positions[1] = positions[0]
    out = net(species, positions, triples)
    out.sum().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
