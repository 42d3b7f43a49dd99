"""Top-1 dispatch numbers each expert's tokens but never drops those past its capacity, so a popular expert runs out of slots."""
# source: https://github.com/deepspeedai/DeepSpeed/issues/1658

import torch
import torch.nn.functional as F
from torch import nn


class Switch(nn.Module):
    def __init__(self, dim=16, experts=4, slack=2):
        super().__init__()
        self.n, self.slack = experts, slack
        self.norm = nn.LayerNorm(dim)
        self.router = nn.Linear(dim, experts)
        self.experts = nn.Parameter(0.1 * torch.randn(experts, dim, dim))

    def forward(self, x):
        h = self.norm(x).flatten(0, 1)
        capacity = max(4, self.slack * h.shape[0] // self.n)
        gate, choice = self.router(h).softmax(-1).max(-1)
        assigned = F.one_hot(choice, self.n)
        dispatch = self.seat(assigned, capacity).to(h.dtype)
        inbox = torch.einsum("tec,td->ecd", dispatch, h)
        outbox = F.gelu(inbox @ self.experts)
        return x + (gate[:, None] * torch.einsum("tec,ecd->td", dispatch, outbox)).view_as(x)


class Model(Switch):
    def seat(self, assigned, capacity):
        slot = ((assigned.cumsum(0) - 1) * assigned).sum(1)  # hazard: index-out-of-bounds
        return assigned[:, :, None] * F.one_hot(slot, capacity)[:, None]  # hazard: index-out-of-bounds


class Fixed(Switch):
    def seat(self, assigned, capacity):
        queue = assigned.cumsum(0) - 1
        admitted = assigned * (queue < capacity)
        slot = (queue * admitted).sum(1)
        return admitted[:, :, None] * F.one_hot(slot, capacity)[:, None]


def get_inputs():
    return [torch.randn(4, 16, 16)]


# oracle
def goes_wrong(cls):
    x = torch.randn(16) + 0.05 * torch.randn(4, 16, 16)  # repetitive text picks one expert
    try:
        return not cls()(x).isfinite().all()
    except RuntimeError as error:
        return "num_classes" in str(error)
