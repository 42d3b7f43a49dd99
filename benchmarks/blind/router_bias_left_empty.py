"""An expert layer is built on the meta device and then filled in by hand, but the router's bias is forgotten."""
# source: https://github.com/pytorch/torchtitan/pull/2450

import torch
import torch.nn.functional as F
from torch import nn


class Experts(nn.Module):
    def __init__(self, dim=16, experts=4):
        super().__init__()
        with torch.device("meta"):
            self.norm = nn.RMSNorm(dim, eps=1e-5)
            self.gate = nn.Linear(dim, experts)
            self.up = nn.Parameter(torch.empty(experts, dim, 24))
            self.down = nn.Parameter(torch.empty(experts, 24, dim))

    def fill(self):
        nn.init.ones_(self.norm.weight)
        for weight in (self.gate.weight, self.up, self.down):
            nn.init.trunc_normal_(weight, std=0.02)

    def mix(self, h, logits):
        best, chosen = logits.topk(2, dim=-1)
        gates = torch.zeros_like(logits).scatter(-1, chosen, best.softmax(-1))
        inner = F.silu(torch.einsum("td,edf->tef", h, self.up))
        return torch.einsum("tef,efd->td", inner * gates[..., None], self.down)


class Model(Experts):
    def __init__(self):
        super().__init__()
        self.to_empty(device="cpu")  # hazard: uninitialized-read, non-finite-weight
        self.fill()

    def forward(self, tokens):
        h = self.norm(tokens)
        return tokens + self.mix(h, self.gate(h))  # hazard: uninitialized-read, non-finite-weight


class Fixed(Experts):
    def __init__(self):
        super().__init__()
        self.to_empty(device="cpu")
        self.fill()
        nn.init.zeros_(self.gate.bias)

    def forward(self, tokens):
        h = self.norm(tokens)
        return tokens + self.mix(h, self.gate(h))


def get_inputs():
    return [torch.randn(12, 16)]


# oracle
def goes_wrong(cls):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # fresh memory now holds NaN
    try:
        net = cls()
    finally:
        torch.use_deterministic_algorithms(before)
    return not net(*get_inputs()).isfinite().all()
