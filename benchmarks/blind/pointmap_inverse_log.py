"""A point-map head decodes signed coordinates with expm1 of an unbounded output, which one runaway pixel makes infinite."""
# source: https://github.com/facebookresearch/vggt/issues/151

import torch
import torch.nn.functional as F
from torch import nn


class PointHead(nn.Module):
    def __init__(self, dim=32):
        super().__init__()
        self.project = nn.Conv2d(dim, 24, 1)
        self.refine = nn.Sequential(nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1))
        self.out = nn.Conv2d(24, 3, 1)

    def forward(self, tokens, points, is_valid):
        h = self.project(tokens)
        h = F.interpolate(h + self.refine(h), scale_factor=2, mode="bilinear")
        error = (self.decode(self.out(h)) - points).abs().sum(1)
        return (error * is_valid).sum() / is_valid.sum().clamp(min=1)


class Model(PointHead):
    def decode(self, raw):
        return raw.sign() * torch.expm1(raw.abs())  # hazard: exp-overflow


class Fixed(PointHead):
    def decode(self, raw):
        raw = 12 * torch.tanh(raw / 12)
        return raw.sign() * torch.expm1(raw.abs())


def get_inputs():
    return [torch.randn(2, 32, 6, 6), 3 * torch.randn(2, 3, 12, 12), torch.rand(2, 12, 12) > 0.2]


# oracle
def goes_wrong(cls):
    net, (tokens, points, is_valid) = cls(), get_inputs()
    tokens[0, :, 2, 3] *= 600  # one of the high-norm tokens that large vision transformers produce
    loss = net(tokens, points, is_valid)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
