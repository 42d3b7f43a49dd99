"""Train a classifier with a supervised contrastive term as a second loss.

In the short last batch a row has no partner of its class, so its term is divided by a count of zero.
https://github.com/HobbitLong/SupContrast/issues/141
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
ROWS, BATCH, TEMPERATURE = 197, 64, 0.2


def contrastive(embeddings, labels):
    unit = F.normalize(embeddings, dim=1)
    itself = torch.eye(len(unit), dtype=torch.bool)
    log_prob = (unit @ unit.T / TEMPERATURE).masked_fill(itself, -1e4).log_softmax(1)
    partners = ((labels[:, None] == labels[None, :]) & ~itself).float()
    count = partners.sum(1)  # hazard: div-by-zero
    if FIXED:
        count = count.clamp(min=1)
    return -((partners * log_prob).sum(1) / count).mean()  # hazard: div-by-zero


features = torch.randn(ROWS, 10)
dataset = torch.utils.data.TensorDataset(features, features[:, :4].argmax(1))
loader = torch.utils.data.DataLoader(dataset, batch_size=BATCH, shuffle=True)  # hazard: div-by-zero
encoder = nn.Sequential(nn.Linear(10, 24), nn.GELU(), nn.Linear(24, 12))
head = nn.Linear(12, 4)
model = nn.ModuleList([encoder, head])
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for epoch in range(5):
    for x, labels in loader:
        embeddings = encoder(x)
        pull = contrastive(embeddings, labels)  # hazard: div-by-zero
        loss = F.cross_entropy(head(embeddings), labels) + 0.5 * pull
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}")

# oracle
finite = all(p.isfinite().all() for p in model.parameters())
print("finite weights:", finite)
sys.exit(0 if finite else 1)
