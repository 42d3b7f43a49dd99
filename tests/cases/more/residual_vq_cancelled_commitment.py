"""A codec's residual quantiser subtracts the straight-through output, so later commitment terms have no slope to the encoder."""
# source: https://github.com/facebookresearch/encodec/issues/25

import torch
import torch.nn.functional as F
from torch import nn


class Codec(nn.Module):
    def __init__(self, dim=8, codes=32, stages=3):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(1, 16, 8, stride=4, padding=2), nn.ELU(), nn.Conv1d(16, dim, 3, padding=1))
        self.decoder = nn.ConvTranspose1d(dim, 1, 8, stride=4, padding=2)
        self.register_buffer("codebooks", 0.2 * torch.randn(stages, codes, dim))  # kept up by moving averages elsewhere

    def nearest(self, x, book):
        return book[(x.detach()[..., None, :] - book).square().sum(-1).argmin(-1)]

    def forward(self, wave):
        quantised, commitments = self.quantise(self.encoder(wave).transpose(1, 2))
        return F.l1_loss(self.decoder(quantised.transpose(1, 2)), wave), *commitments


class Model(Codec):
    def quantise(self, z):
        residual, total, commitments = z, 0, []
        for book in self.codebooks:
            code = self.nearest(residual, book)
            commitments.append(F.mse_loss(residual, code))  # hazard: blocked-gradient
            code = residual + (code - residual).detach()  # hazard: blocked-gradient
            residual = residual - code  # hazard: blocked-gradient
            total = total + code
        return total, commitments


class Fixed(Codec):
    def quantise(self, z):
        residual, total, commitments = z, 0, []
        for book in self.codebooks:
            code = self.nearest(residual, book)
            commitments.append(F.mse_loss(residual, code))
            residual = residual - code
            total = total + code
        return z + (total - z).detach(), commitments


def get_inputs():
    return [0.3 * torch.randn(2, 1, 128)]


# oracle
def goes_wrong(cls):
    net = cls()
    net(*get_inputs())[-1].backward()
    return all(p.grad is None or not p.grad.any() for p in net.encoder.parameters())
