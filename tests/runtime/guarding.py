"""Running programs under the guard, with the rewritten graphs run op by op in Inductor's place."""

import linecache

import pytest
import torch
from torch import nn

import fxlint

GOOD, BAD = torch.arange(8) % 4, torch.arange(8) % 3


def guarded(model, **options):
    return fxlint.guard(model, **{"inductor": False} | options)


def error_of(function, *args, **kwargs):
    """What a step raises, in its forward or its backward pass."""
    with pytest.raises(fxlint.NumericalError) as caught:
        step(function, *args, **kwargs)
    return caught.value


def step(function, *args, **kwargs):
    result = function(*args, **kwargs)
    if getattr(result, "requires_grad", False):
        result.sum().backward()
    return result


def line_of(error):
    return linecache.getline(error.finding.file, error.finding.line).strip()


def told(error):
    return error.finding.rule, line_of(error), error.finding.phase


class SlotMean(nn.Module):
    def forward(self, x, slot):
        total = x.new_zeros(4, x.shape[1]).index_add(0, slot, x)
        count = x.new_zeros(4).index_add(0, slot, torch.ones_like(x[:, 0]))
        return total / count[:, None]


class Pooled(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.encoder, self.pool, self.head = nn.Linear(3, width), SlotMean(), nn.Linear(width, 1)

    def forward(self, x, slot):
        return self.head(self.pool(self.encoder(x), slot))


DIVISION = ("div-by-zero", "return total / count[:, None]", "forward")


def rows(count=8):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
