"""Train with warm-up and keep an average of the weights, weighted by the squared learning rate.

Warm-up starts at a rate of zero, so the first averaging weight is zero divided by zero.
https://github.com/facebookresearch/schedule_free/issues/5
"""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
WARMUP = 10


class RateWeightedAverage(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.register_buffer("total", torch.zeros(()))

    @torch.no_grad()
    def update(self, model, rate):
        weight = rate**2
        if FIXED and weight == 0:
            return
        self.total += weight
        share = weight / self.total  # hazard: div-by-zero
        for averaged, current in zip(self.model.parameters(), model.parameters()):
            averaged.lerp_(current, share)  # hazard: div-by-zero


def warm_up(step):
    return min(step / WARMUP, 1.0)  # hazard: div-by-zero


model = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 3))
average = RateWeightedAverage(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)

for step in range(50):
    x = torch.randn(32, 10)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update(model, scheduler.get_last_lr()[0])  # hazard: div-by-zero
    scheduler.step()

# oracle
finite = all(p.isfinite().all() for p in average.parameters())
print("finite averaged weights:", finite)
sys.exit(0 if finite else 1)
