"""Soft Dice on float16 probabilities: the pixel sums of a 512 by 512 mask pass the largest float16."""
# source: https://github.com/qubvel-org/segmentation_models.pytorch/issues/463

import torch
from torch import nn


class OrganLoss(nn.Module):
    def __init__(self, smooth=1.0):
        super().__init__()
        self.smooth = smooth
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))

    def forward(self, scan, organ):
        with torch.autocast("cpu", dtype=torch.float16):
            logits = self.net(scan)
        return 1 - self.dice(logits.flatten(1), organ.flatten(1)).mean()


class Model(OrganLoss):
    def dice(self, logits, organ):
        p = logits.sigmoid()
        truth = organ.type_as(p)
        shared = (p * truth).sum(1)  # hazard: half-overflow
        total = (p + truth).sum(1)  # hazard: half-overflow
        return (2 * shared + self.smooth) / (total + self.smooth)  # hazard: half-overflow, inf-arithmetic


class Fixed(OrganLoss):
    def dice(self, logits, organ):
        p = logits.float().sigmoid()
        truth = organ.type_as(p)
        shared = (p * truth).sum(1)
        total = (p + truth).sum(1)
        return (2 * shared + self.smooth) / (total + self.smooth)


def get_inputs():
    return [torch.randn(2, 1, 64, 64), torch.rand(2, 1, 64, 64) < 0.4]


# oracle
def goes_wrong(cls):
    net = cls()
    loss = net(torch.randn(1, 1, 512, 512), torch.rand(1, 1, 512, 512) < 0.6)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters())])
