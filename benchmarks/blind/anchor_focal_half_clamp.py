"""A detector's focal loss caps its probabilities at 1 - 1e-4, which in float16 is 1."""
# source: https://github.com/zylo117/Yet-Another-EfficientDet-Pytorch/issues/502

import torch
import torch.nn.functional as F
from torch import nn


class ClassBranch(nn.Module):
    def __init__(self, classes=5, alpha=0.25):
        super().__init__()
        self.alpha = alpha
        self.tower = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.SiLU())
        self.score = nn.Conv2d(16, classes, 3, padding=1)
        nn.init.constant_(self.score.bias, -4.6)

    def forward(self, images, is_object):
        with torch.autocast("cpu", dtype=torch.float16):
            logits = self.score(self.tower(images))
        target = is_object.float()
        p, entropy = self.terms(logits, target)
        miss = torch.where(is_object, 1 - p, p).float()
        balance = torch.where(is_object, self.alpha, 1 - self.alpha)
        return (balance * miss.square() * entropy).sum() / target.sum().clamp(min=1)


class Model(ClassBranch):
    def terms(self, logits, target):
        p = logits.sigmoid().clamp(1e-4, 1 - 1e-4)  # hazard: vanishing-epsilon, domain
        return p, -(target * p.log() + (1 - target) * (1 - p).log())  # hazard: vanishing-epsilon, domain, inf-arithmetic


class Fixed(ClassBranch):
    def terms(self, logits, target):
        logits = logits.float()
        return logits.sigmoid(), F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def get_inputs():
    return [torch.rand(2, 3, 24, 24), torch.rand(2, 5, 6, 6) < 0.05]


# oracle
def goes_wrong(cls):
    net = cls()
    with torch.no_grad():
        net.score.bias[2] = 9.5  # a class the head has become sure of
    loss = net(*get_inputs())
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
