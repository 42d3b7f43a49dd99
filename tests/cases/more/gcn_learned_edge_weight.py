"""Graph convolution with learned edge weights: a negative weighted degree gives NaN, and the guard only looks for inf."""
# source: https://github.com/pyg-team/pytorch_geometric/issues/2033

import torch
import torch.nn.functional as F
from torch import nn


class WeightedGCN(nn.Module):
    def __init__(self, edges=40):
        super().__init__()
        self.edge_weight = nn.Parameter(torch.ones(edges))
        self.project, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, x, edges):
        source, target = edges
        weight = self.weights()
        degree = x.new_ones(x.shape[0]).index_add(0, target, weight)  # starts at 1 for the self loop
        scale = self.inverse_root(degree)[:, None]
        h = self.project(x) * scale
        h = h.index_add(0, target, h[source] * weight[:, None]) * scale
        return self.head(F.relu(h))


class Model(WeightedGCN):
    def weights(self):
        return self.edge_weight

    def inverse_root(self, degree):
        scale = degree.pow(-0.5)  # hazard: domain, div-by-zero, masked-nan-gradient
        return scale.masked_fill(scale == float("inf"), 0.0)  # hazard: masked-nan-gradient


class Fixed(WeightedGCN):
    def weights(self):
        return self.edge_weight.sigmoid()

    def inverse_root(self, degree):
        return degree.pow(-0.5)


def get_inputs():
    return [torch.randn(14, 8), torch.randint(0, 14, (2, 40))]


# oracle
def goes_wrong(cls):
    net, (x, edges) = cls(), get_inputs()
    with torch.no_grad():
        net.edge_weight[edges[1] == edges[1, 0]] = -1.2  # training has turned against one node's neighbours
    out = net(x, edges)
    out.sum().backward()
    grads = [p.grad for p in net.parameters() if p.grad is not None]
    return not all(t.isfinite().all() for t in [out, *grads])
