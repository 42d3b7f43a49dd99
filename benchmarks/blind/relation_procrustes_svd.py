"""Knowledge-graph relations are fitted as rotations by an SVD, whose slope is NaN when singular values coincide."""
# source: https://github.com/Pzoom522/ProcrustEs-KGE/issues/2

import torch
import torch.nn.functional as F
from torch import nn


class RotationKG(nn.Module):
    def __init__(self, entities=200, relations=3, dim=4):
        super().__init__()
        self.relations, self.dim = relations, dim
        self.entity = nn.Embedding(entities, dim)

    def forward(self, head, relation, tail):
        h, t = F.normalize(self.entity(head), dim=-1), F.normalize(self.entity(tail), dim=-1)
        cross = h.new_zeros(self.relations, self.dim, self.dim).index_add(0, relation, h[:, :, None] * t[:, None, :])
        moved = torch.einsum("nd,nde->ne", h, self.rotation(cross)[relation])
        return (moved - t).square().sum(-1).mean()


class Model(RotationKG):
    def rotation(self, cross):
        u, _, vh = torch.linalg.svd(cross)  # hazard: singular-gradient
        return u @ vh


class Fixed(RotationKG):
    def rotation(self, cross):
        # The rotation minimises this very loss, so holding it constant leaves the gradient as it is.
        u, _, vh = torch.linalg.svd(cross.detach())
        return u @ vh


def get_inputs():
    return [torch.randint(0, 200, (60,)), torch.arange(60) % 3, torch.randint(0, 200, (60,))]


# oracle
def goes_wrong(cls):
    net, (head, relation, tail) = cls(), get_inputs()
    with torch.no_grad():
        net.entity.weight[[7, 8], 2:] = 0  # two entities that use half of the dimensions
    relation = relation % 2
    head[0], relation[0], tail[0] = 7, 2, 8  # a rare relation with a single triple
    loss = net(head, relation, tail)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
