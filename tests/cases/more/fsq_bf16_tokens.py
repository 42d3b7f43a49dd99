"""A scalar quantiser adds up its token id in bfloat16, which merges most of its 1000 codes."""
# source: https://github.com/lucidrains/vector-quantize-pytorch/issues/114

import torch
from torch import nn


class Tokenizer(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.register_buffer("top", torch.tensor([7, 4, 4, 4]))
        self.register_buffer("place", torch.tensor([1, 8, 40, 200]))
        self.encode = nn.Sequential(nn.Linear(dim, 32), nn.GELU(), nn.Linear(32, 4))
        self.decode = nn.Linear(4, dim)

    def forward(self, frames):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            level = self.encode(frames).sigmoid() * self.top
            digits = level.detach().round()
            rebuilt = self.decode((level + (digits - level).detach()) / self.top * 2 - 1)
            return rebuilt.float(), self.token(digits), digits


class Model(Tokenizer):
    def token(self, digits):
        weighted = digits * self.place  # hazard: inexact-integer
        return weighted.sum(-1).to(torch.int32)  # hazard: inexact-integer


class Fixed(Tokenizer):
    def token(self, digits):
        weighted = digits.to(torch.int32) * self.place
        return weighted.sum(-1).to(torch.int32)


def get_inputs():
    return [torch.randn(4, 30, 16)]


# oracle
def goes_wrong(cls):
    net = cls()
    _, tokens, digits = net(*get_inputs())
    return bool((tokens != (digits.long() * net.place).sum(-1)).any())
