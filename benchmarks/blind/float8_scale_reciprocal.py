"""Float16 activations are mapped onto the e5m2 range by a reciprocal scale, which overflows for a quiet token."""
# source: https://github.com/pytorch/ao/issues/1766

import torch
import torch.nn.functional as F
from torch import nn


TOP = torch.finfo(torch.float8_e5m2).max


class Served(nn.Module):
    def __init__(self, dim=32):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.up, self.down = nn.Linear(dim, 64), nn.Linear(64, dim)
        self.requires_grad_(False)

    def forward(self, tokens):
        hidden = F.relu(self.up(self.norm(tokens))).half()
        codes, scale = self.quantise(hidden)
        return tokens + self.down(codes.float() * scale.float())


class Model(Served):
    def quantise(self, hidden):
        scale = (hidden.abs().amax(-1, keepdim=True) / TOP).clamp(min=1e-7)  # hazard: vanishing-epsilon, half-overflow
        inverse = scale.reciprocal()  # hazard: half-overflow, div-by-zero, vanishing-epsilon
        scaled = hidden * inverse  # hazard: half-overflow, inf-arithmetic
        return scaled.clamp(-TOP, TOP).to(torch.float8_e5m2), scale


class Fixed(Served):
    def quantise(self, hidden):
        hidden = hidden.float()
        scale = (hidden.abs().amax(-1, keepdim=True) / TOP).clamp(min=1e-12)
        scaled = hidden * scale.reciprocal()
        return scaled.clamp(-TOP, TOP).to(torch.float8_e5m2), scale


def get_inputs():
    return [torch.randn(2, 4, 32)]


# oracle
def goes_wrong(cls):
    net, (tokens,) = cls(), get_inputs()
    tokens[1, -1] = 0  # a padding row: its activations are the biases, about 0.17 at most
    return not net(tokens).isfinite().all()
