"""A detection decoder adds its feed-forward output to the queries in float16, and the sum passes 65,504 ahead of the norm."""
# source: https://github.com/lyuwenyu/RT-DETR/pull/464

import torch
import torch.nn.functional as F
from torch import nn


class QueryDecoder(nn.Module):
    def __init__(self, dim=32, queries=6):
        super().__init__()
        self.patches = nn.Conv2d(3, dim, 8, 8)
        self.queries = nn.Parameter(torch.randn(1, queries, dim))
        self.cross = nn.MultiheadAttention(dim, 4, batch_first=True)
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.box = nn.Linear(dim, 4)

    def forward(self, images):
        memory = self.patches(images).flatten(2).transpose(1, 2)
        q = self.queries.expand(len(images), -1, -1)
        q = self.norm1(q + self.cross(q, memory, memory, need_weights=False)[0])
        return self.box(self.feed_forward(q)).sigmoid()


class Model(QueryDecoder):
    def feed_forward(self, q):
        with torch.autocast("cpu", dtype=torch.float16):
            q = q.half() + self.down(F.relu(self.up(q)))  # hazard: half-overflow
        return self.norm2(q.float())  # hazard: half-overflow


class Fixed(QueryDecoder):
    def feed_forward(self, q):
        return self.norm2(q + self.down(F.relu(self.up(q))))


def get_inputs():
    return [torch.rand(2, 3, 32, 32)]


# oracle
def goes_wrong(cls):
    net = cls()
    with torch.no_grad():  # a long run has grown the block and one outlier channel, which the norm hides
        net.norm1.weight.mul_(8)
        net.up.weight.mul_(30)
        net.down.weight[3] = 12.0
    loss = net(*get_inputs()).mean()
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
