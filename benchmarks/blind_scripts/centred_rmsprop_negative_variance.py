"""Fit prices with an absolute-error loss and a hand-written centred RMSprop.

With a steady gradient the difference of the two running moments rounds below zero under the square root.
https://github.com/apache/mxnet/pull/6235
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
RATE, DECAY, EPS = 1e-4, 0.9, 1e-3

model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))
means = [torch.zeros_like(p) for p in model.parameters()]
squares = [torch.zeros_like(p) for p in model.parameters()]


@torch.no_grad()
def update():
    for p, mean, square in zip(model.parameters(), means, squares):
        mean.mul_(DECAY).add_(p.grad, alpha=1 - DECAY)
        square.mul_(DECAY).addcmul_(p.grad, p.grad, value=1 - DECAY)
        variance = square - mean * mean  # hazard: domain
        if FIXED:
            variance = variance.clamp(min=0)
        spread = variance.sqrt() + EPS  # hazard: domain
        p.addcdiv_(p.grad, spread, value=-RATE)  # hazard: domain


for step in range(250):
    x = torch.randn(32, 6)
    prices = 400 + 30 * x[:, :5]
    loss = F.l1_loss(model(x), prices)
    model.zero_grad()
    loss.backward()
    update()  # hazard: domain
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.2f}")

# oracle
finite = all(p.isfinite().all() for p in model.parameters())
print("finite weights:", finite)
sys.exit(0 if finite else 1)
