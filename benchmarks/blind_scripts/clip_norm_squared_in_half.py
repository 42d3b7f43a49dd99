"""Train a float16 regressor with float32 master weights and hand-written clipping.

The gradient norms are squared in float16, so the total is infinite and clipping zeroes every gradient.
https://github.com/facebookresearch/fairscale/pull/263
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
MAX_NORM = 5.0


def clip_factor(gradients):
    norms = torch.stack([g.norm() for g in gradients])  # hazard: overflow
    if FIXED:
        norms = norms.float()
    total = norms.pow(2).sum().sqrt()  # hazard: overflow
    return (MAX_NORM / (total.float() + 1e-6)).clamp(max=1.0)  # hazard: overflow


model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
model.half()  # hazard: overflow
optimizer = torch.optim.SGD(masters, lr=0.02, momentum=0.5)
history = []

for step in range(60):
    x = torch.randn(64, 8)
    y = 2 * x[:, :4] + 5
    loss = F.mse_loss(model(x.half()).float(), y, reduction="sum")
    model.zero_grad()
    loss.backward()
    gradients = [p.grad for p in model.parameters()]
    factor = clip_factor(gradients)  # hazard: overflow
    for master, gradient in zip(masters, gradients):
        master.grad = gradient.float() * factor  # hazard: overflow
    optimizer.step()
    with torch.no_grad():
        for p, master in zip(model.parameters(), masters):
            p.copy_(master)
    history.append(loss.item())

# oracle
first, last = sum(history[:5]) / 5, sum(history[-5:]) / 5
print(f"loss went from {first:.1f} to {last:.1f}")
sys.exit(0 if last < 0.5 * first else 1)
