"""A training script whose loss divides by the number of foreground pixels.

fxlint run examples/train.py --epochs 3
fxlint run examples/train.py --repaired
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--repaired", action="store_true")
arguments = parser.parse_args()

data = TensorDataset(torch.rand(32, 3, 16, 16), torch.randint(4, (32, 16, 16)))
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 1))
optimizer = torch.optim.AdamW(model.parameters())

for epoch in range(arguments.epochs):
    for images, labels in DataLoader(data, batch_size=4, shuffle=True):
        errors = F.cross_entropy(model(images), labels, reduction="none")
        foreground = labels > 0
        pixels = foreground.sum().clamp(min=1) if arguments.repaired else foreground.sum()
        loss = (errors * foreground).sum() / pixels
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
