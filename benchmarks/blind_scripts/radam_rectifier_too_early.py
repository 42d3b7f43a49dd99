"""Train a classifier with a hand-written rectified Adam.

The rectifier is used in the first few steps too, when the number under its square root is negative.
https://github.com/LiyuanLucasLiu/RAdam/issues/30
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)


class RectifiedAdam(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99), eps=1e-8):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            limit = 2 / (1 - beta2) - 1
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(t=torch.zeros(()), m=torch.zeros_like(p), v=torch.zeros_like(p))
                t = state["t"].add_(1)
                mean = state["m"].lerp_(p.grad, 1 - beta1) / (1 - beta1**t)
                square = state["v"].lerp_(p.grad.square(), 1 - beta2) / (1 - beta2**t)
                window = limit - 2 * t * beta2**t / (1 - beta2**t)
                if FIXED and window <= 5:
                    p.sub_(mean, alpha=group["lr"])
                    continue
                ratio = (window - 4) * (window - 2) / ((limit - 4) * (limit - 2))  # hazard: domain
                rectifier = torch.sqrt(ratio * limit / window)  # hazard: domain
                p.sub_(group["lr"] * rectifier * mean / (square.sqrt() + group["eps"]))  # hazard: domain


model = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 3))
optimizer = RectifiedAdam(model.parameters(), lr=1e-2)

for step in range(40):
    x = torch.randn(32, 10)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # hazard: domain

# oracle
finite = all(p.isfinite().all() for p in model.parameters())
print("finite weights:", finite)
sys.exit(0 if finite else 1)
