"""Train a regressor under float16 autocast and keep the weights that validate best.

The error of the whole validation split is added up in float16, so it overflows and no epoch is kept.
https://github.com/datamol-io/graphium/issues/406
"""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
TARGET_MEAN, TARGET_STD = 120.0, 60.0
mixing = torch.randn(12, 6) / 12**0.5


def make_split(rows):
    x = torch.randn(rows, 12)
    return x, x @ mixing + 0.4 * torch.randn(rows, 6)


@torch.no_grad()
def validate(model, inputs, targets):
    with torch.autocast("cpu", dtype=torch.float16):
        predictions = torch.cat([model(x) for x in inputs.split(256)])
    if FIXED:
        predictions = predictions.float()
    predicted = predictions * TARGET_STD + TARGET_MEAN
    measured = (targets * TARGET_STD + TARGET_MEAN).to(predicted.dtype)  # hazard: overflow
    total = (predicted - measured).abs().sum()  # hazard: overflow
    return total.item() / measured.numel()  # hazard: overflow


model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 6))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
held_out = make_split(2048)
best_error, best_weights = float("inf"), None

for epoch in range(4):
    for step in range(12):
        x, y = make_split(32)
        with torch.autocast("cpu", dtype=torch.float16):
            output = model(x)
        optimizer.zero_grad()
        scaler.scale(F.l1_loss(output.float(), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    error = validate(model, *held_out)  # hazard: overflow
    if error < best_error:
        best_error, best_weights = error, copy.deepcopy(model.state_dict())
    print(f"epoch {epoch}: validation error {error:.2f}")

# oracle
print("best validation error:", best_error)
sys.exit(0 if best_weights is not None and best_error < 40 else 1)
