"""Train a classifier briefly with linear warm-up and cosine decay.

The warm-up is as long as the run, so the last step divides by a decay length of zero.
https://github.com/mosaicml/composer/issues/1077
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
EPOCHS, WARMUP_STEPS, PEAK = 5, 40, 1e-2


def rate_table(total, warmup):
    steps = torch.arange(1, total + 1)
    decay_length = total - warmup  # hazard: div-by-zero
    if FIXED:
        decay_length = max(decay_length, 1)
    progress = (steps - warmup) / decay_length  # hazard: div-by-zero
    cosine = 0.5 * (1 + torch.cos(math.pi * progress))
    return (PEAK * torch.where(steps < warmup, steps / warmup, cosine)).tolist()  # hazard: div-by-zero


features = torch.randn(128, 10)
dataset = torch.utils.data.TensorDataset(features, features[:, :4].argmax(1))
loader = torch.utils.data.DataLoader(dataset, batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(10, 24), nn.GELU(), nn.Linear(24, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK)
rates = iter(rate_table(EPOCHS * len(loader), WARMUP_STEPS))  # hazard: div-by-zero

for epoch in range(EPOCHS):
    for x, labels in loader:
        optimizer.param_groups[0]["lr"] = next(rates)  # hazard: div-by-zero
        loss = F.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # hazard: div-by-zero
    print(f"epoch {epoch}: loss {loss.item():.4f}")

# oracle
finite = all(p.isfinite().all() for p in model.parameters())
print("finite weights:", finite)
sys.exit(0 if finite else 1)
