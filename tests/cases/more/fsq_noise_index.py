"""A quantiser jitters its codes for training before it turns them into ids, so the ids leave the codebook."""
# source: https://github.com/lucidrains/vector-quantize-pytorch/issues/240

import torch
from torch import nn


class NoisyQuantiser(nn.Module):
    def __init__(self, dim=16, levels=8, noise_rate=0.5):
        super().__init__()
        self.levels, self.noise_rate = levels, noise_rate
        self.register_buffer("place", levels ** torch.arange(3))
        self.down, self.up = nn.Linear(dim, 3), nn.Linear(3, dim)
        self.token_embedding = nn.Embedding(levels**3, dim)

    def quantise(self, frames):
        half = (self.levels - 1) / 2
        level = (self.down(frames).tanh() + 1) * half
        return (level + (level.round() - level).detach()) / half - 1

    def jitter(self, codes):
        chosen = torch.rand_like(codes) < self.noise_rate
        return torch.where(chosen, codes + torch.rand_like(codes) - 0.5, codes) if self.training else codes


class Model(NoisyQuantiser):
    def forward(self, frames):
        codes = self.jitter(self.quantise(frames))
        digits = ((codes + 1) * (self.levels - 1) / 2).round().long()  # hazard: index-out-of-bounds
        return self.up(codes), self.token_embedding((digits * self.place).sum(-1))  # hazard: index-out-of-bounds


class Fixed(NoisyQuantiser):
    def forward(self, frames):
        codes = self.quantise(frames)
        digits = ((codes + 1) * (self.levels - 1) / 2).round().long()
        return self.up(self.jitter(codes)), self.token_embedding((digits * self.place).sum(-1))


def get_inputs():
    return [0.3 * torch.randn(2, 12, 16)]


# oracle
def goes_wrong(cls):
    try:
        cls()(3 * torch.randn(4, 50, 16))  # loud frames use the outermost levels
    except IndexError:
        return True
    return False
