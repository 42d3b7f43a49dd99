"""A softmax per graph subtracts the maximum of the whole batch, so one loud graph starves the others of weight and gradient."""
# source: https://github.com/pyg-team/pytorch_geometric/issues/2274

import torch
import torch.nn.functional as F
from torch import nn


class GatedReadout(nn.Module):
    def __init__(self, features=8, dim=16, graphs=3):
        super().__init__()
        self.graphs = graphs
        self.own, self.neighbour = nn.Linear(features, dim), nn.Linear(features, dim, bias=False)
        self.gate, self.out = nn.Linear(dim, 1), nn.Linear(dim, 2)

    def forward(self, x, edges, graph):
        h = F.relu(self.own(x).index_add(0, edges[1], self.neighbour(x)[edges[0]]))
        weight = self.normalise(self.gate(h).squeeze(1), graph)
        pooled = h.new_zeros(self.graphs, h.shape[1]).index_add(0, graph, weight[:, None] * h)
        return self.out(pooled), weight


class Model(GatedReadout):
    def normalise(self, score, graph):
        mass = (score - score.max()).exp()  # hazard: blocked-gradient
        total = mass.new_zeros(self.graphs).index_add(0, graph, mass)
        return mass / (total[graph] + 1e-16)  # hazard: blocked-gradient


class Fixed(GatedReadout):
    def normalise(self, score, graph):
        peak = score.new_zeros(self.graphs).scatter_reduce(0, graph, score.detach(), "amax", include_self=False)
        mass = (score - peak[graph]).exp()
        total = mass.new_zeros(self.graphs).index_add(0, graph, mass)
        return mass / (total[graph] + 1e-16)


def get_inputs():
    node = torch.arange(15)
    return [torch.randn(15, 8), torch.stack([node, node // 5 * 5 + (node + 1) % 5]), node // 5]


# oracle
def goes_wrong(cls):
    net, (x, edges, graph) = cls(), get_inputs()
    with torch.no_grad():
        net.gate.weight.fill_(0.5)
    x[0] *= 80  # a hub with large raw counts, in the first graph
    x.requires_grad_()
    logits, _ = net(x, edges, graph)
    logits[1:].sum().backward()
    return x.grad[5:].abs().max() < 1e-12
