"""An MRI refiner standardises each coil image before its convolutions, and a blank coil has no deviation."""
# source: https://github.com/facebookresearch/fastMRI/issues/139

import torch
import torch.nn.functional as F
from torch import nn


class CoilRefiner(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, width, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(width, 2, 3, padding=1))

    def forward(self, coils, reference):
        x = coils.flatten(0, 1)  # real and imaginary parts are the two channels
        mean = x.mean((2, 3), keepdim=True)
        unit, deviation = self.standardise(x, mean)
        refined = (unit + self.net(unit)) * deviation + mean
        return F.l1_loss(refined.view_as(coils), reference)


class Model(CoilRefiner):
    def standardise(self, x, mean):
        deviation = x.std((2, 3), keepdim=True)  # hazard: div-by-zero, singular-gradient
        return (x - mean) / deviation, deviation  # hazard: div-by-zero


class Fixed(CoilRefiner):
    def standardise(self, x, mean):
        deviation = ((x - mean).square().mean((2, 3), keepdim=True) + 1e-10).sqrt()
        return (x - mean) / deviation, deviation


def get_inputs():
    reference = torch.randn(2, 4, 2, 16, 16)
    return [reference + 0.3 * torch.randn_like(reference), reference]


# oracle
def goes_wrong(cls):
    net, (coils, reference) = cls(), get_inputs()
    coils[1, 3] = reference[1, 3] = 0  # this scan had one coil fewer
    loss = net(coils, reference)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
