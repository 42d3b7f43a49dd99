"""Attention over metapaths averages its keys over the nodes of a type, and a sampled subgraph may hold none of that type."""
# source: https://github.com/pyg-team/pytorch_geometric/issues/4826

import torch
import torch.nn.functional as F
from torch import nn


class MetapathNet(nn.Module):
    def __init__(self, features=10, dim=16, paths=2):
        super().__init__()
        self.paper = nn.Linear(features, dim)
        self.author = nn.ModuleList(nn.Linear(features, dim) for _ in range(paths))
        self.key = nn.Linear(dim, dim)
        self.query = nn.Parameter(0.2 * torch.randn(dim))
        self.classify = nn.Linear(dim, 4)

    def forward(self, papers, authors, wrote, topic):
        views = torch.stack([F.elu(layer(authors)) for layer in self.author])
        score = (self.query * self.summary(torch.tanh(self.key(views)))).sum(-1)
        mixed = (score.softmax(0)[:, None, None] * views).sum(0)
        h = F.elu(self.paper(papers) + wrote @ mixed / wrote.sum(1, keepdim=True).clamp(min=1))
        return F.cross_entropy(self.classify(h), topic)


class Model(MetapathNet):
    def summary(self, keys):
        return keys.mean(1)  # hazard: empty-reduction


class Fixed(MetapathNet):
    def summary(self, keys):
        return keys.sum(1) / max(keys.shape[1], 1)


def get_inputs():
    return [torch.randn(6, 10), torch.randn(5, 10), (torch.rand(6, 5) < 0.4).float(), torch.randint(0, 4, (6,))]


# oracle
def goes_wrong(cls):
    net, (papers, authors, wrote, topic) = cls(), get_inputs()
    loss = net(papers, authors[:0], wrote[:, :0], topic)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
