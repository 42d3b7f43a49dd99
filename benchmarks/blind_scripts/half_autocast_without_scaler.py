"""Train a depth head and a lightly weighted direction head under float16 autocast.

Nothing scales the loss, so the small gradients of the second head round to zero and it never learns.
https://github.com/engichang1467/Open-Rig3R/issues/35
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
DIRECTION_WEIGHT = 1e-5

trunk = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
depth_head, direction_head = nn.Linear(16, 1), nn.Linear(16, 3)
model = nn.ModuleList([trunk, depth_head, direction_head])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=4096.0) if FIXED else None  # hazard: loss-scaling
history = []

for step in range(50):
    pixels = torch.randn(4, 1024, 6)
    depth, direction = 2 + pixels[..., 3:].mean(-1), F.normalize(pixels[..., :3], dim=-1)
    with torch.autocast("cpu", dtype=torch.float16):  # hazard: loss-scaling
        features = trunk(pixels)
        predicted_depth = depth_head(features).squeeze(-1)
        predicted_direction = direction_head(features)  # hazard: loss-scaling
    direction_loss = F.mse_loss(predicted_direction.float(), direction)  # hazard: loss-scaling
    depth_loss = F.mse_loss(predicted_depth.float(), depth)
    loss = depth_loss + DIRECTION_WEIGHT * direction_loss  # hazard: loss-scaling
    optimizer.zero_grad()
    if scaler is None:
        loss.backward()  # hazard: loss-scaling
        optimizer.step()  # hazard: loss-scaling
    else:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    history.append(direction_loss.item())

# oracle
reached = bool(direction_head.weight.grad.abs().sum() > 0)
print(f"direction loss went from {history[0]:.4f} to {history[-1]:.4f}; gradient reached it: {reached}")
sys.exit(0 if reached and history[-1] < 0.5 * history[0] else 1)
