"""A block that is safe in float32, and overflows under float16 autocast.

    fxlint check examples/mixed_precision.py:Block                         # nothing
    fxlint check examples/mixed_precision.py:Block --autocast fp16         # half-overflow
    fxlint check examples/mixed_precision.py:FixedBlock --autocast fp16    # no warning

The square of anything past 256 is too large for float16.
"""

import torch
from torch import nn

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)

    def normalize(self, h):
        return h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6)

    def forward(self, x):
        return x + self.normalize(self.project(x))


class FixedBlock(Block):
    def normalize(self, h):
        return super().normalize(h.float()).to(h.dtype)


def get_inputs():
    return (torch.randn(4, WIDTH),)
