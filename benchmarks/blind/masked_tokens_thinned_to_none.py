"""A masked token model hides at least one position, but then releases some at random and may be left with none to score."""
# source: https://github.com/lucidrains/soundstorm-pytorch/issues/36

import torch
import torch.nn.functional as F
from torch import nn


class Infill(nn.Module):
    def __init__(self, codes=32, dim=16):
        super().__init__()
        self.codes = codes
        self.embed = nn.Embedding(codes + 1, dim)
        self.context = nn.Conv1d(dim, dim, 5, padding=2)
        self.head = nn.Linear(dim, codes)

    def forward(self, ids, progress):
        length = ids.shape[1]
        quota = (torch.cos(progress * torch.pi / 2) * length).clamp(min=1)
        rank = torch.rand(ids.shape).argsort(-1)
        hidden = rank < quota[:, None].floor()
        swapped = hidden & (torch.rand(ids.shape) < 0.1)
        ids_in = torch.where(swapped, torch.randint_like(ids, self.codes), ids)
        hidden = hidden & ~swapped
        h = self.embed(ids_in.masked_fill(hidden, self.codes))
        logits = self.head(F.gelu(self.context(h.transpose(1, 2))).transpose(1, 2))
        return self.score(logits, ids, hidden)


class Model(Infill):
    def score(self, logits, ids, hidden):
        return F.cross_entropy(logits[hidden], ids[hidden])  # hazard: empty-reduction, div-by-zero


class Fixed(Infill):
    def score(self, logits, ids, hidden):
        losses = F.cross_entropy(logits.transpose(1, 2), ids, reduction="none")
        return (losses * hidden).sum() / hidden.sum().clamp(min=1)


def get_inputs():
    return [torch.randint(0, 32, (2, 24)), torch.tensor([0.3, 0.6])]


# oracle
def goes_wrong(cls):
    net, (ids, _) = cls(), get_inputs()
    late = torch.tensor([0.97])  # one clip, near the end of the schedule
    return any(not net(ids[:1], late).isfinite() for _ in range(100))
