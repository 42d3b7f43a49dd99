"""Train until the loss is NaN, then ask fxlint about the batch that did it."""

import torch
import torch.nn.functional as F
from torch import nn

import fxlint


class Rater(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, tokens, mask):
        vectors = self.embed(tokens) * mask[..., None]
        pooled = vectors.sum(1) / mask.sum(1, keepdim=True)
        return self.head(pooled).squeeze(-1)


def loss_of(tokens, mask, rating):
    return F.mse_loss(model(tokens, mask), rating)


torch.manual_seed(0)
model = Rater()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, 1001):
    lengths = torch.poisson(torch.full((8, 1), 6.0))
    batch = torch.randint(100, (8, 12)), torch.arange(12) < lengths, torch.rand(8)
    loss = loss_of(*batch)
    if not loss.isfinite():
        print(f"step {step}: the loss is {loss.item()}")
        print(fxlint.check(loss_of, batch))
        break
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
