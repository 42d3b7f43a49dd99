"""Train a bfloat16 model with float32 master weights and many micro-batches to a step.

The micro-batch gradients are added up in bfloat16, where the later ones are too small to register.
https://github.com/deepspeedai/DeepSpeed/issues/2768
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
MICRO_BATCHES, MICRO_SIZE = 1024, 4

model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
model.to(torch.bfloat16)  # hazard: lossy-accumulation
optimizer = torch.optim.SGD(masters, lr=0.02)

for step in range(3):
    inputs = torch.randn(MICRO_BATCHES * MICRO_SIZE, 8).bfloat16()
    targets = 0.3 * inputs[:, :2].float() + 3
    for master in masters:
        master.grad = torch.zeros_like(master)
    for index, (x, y) in enumerate(zip(inputs.split(MICRO_SIZE), targets.split(MICRO_SIZE))):
        loss = F.mse_loss(model(x).float(), y) / MICRO_BATCHES  # hazard: lossy-accumulation
        loss.backward()  # hazard: lossy-accumulation
        if FIXED or index == MICRO_BATCHES - 1:  # hazard: lossy-accumulation
            for master, p in zip(masters, model.parameters()):
                master.grad += p.grad.float()  # hazard: lossy-accumulation
            model.zero_grad()
    used = [p.detach().clone() for p in model.parameters()]
    optimizer.step()
    with torch.no_grad():
        for p, master in zip(model.parameters(), masters):
            p.copy_(master)

# oracle
exact = [p.float().requires_grad_() for p in used]
output = F.linear(F.linear(inputs.float(), *exact[:2]).tanh(), *exact[2:])
wanted = torch.cat([g.flatten() for g in torch.autograd.grad(F.mse_loss(output, targets), exact)])
got = torch.cat([master.grad.flatten() for master in masters])
error = ((got - wanted).norm() / wanted.norm()).item()
print(f"the accumulated gradient is off by {error:.1%}")
sys.exit(0 if error < 0.05 else 1)
