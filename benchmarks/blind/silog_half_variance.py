"""Scale-invariant depth loss in float16: with a large common offset, mean square minus squared mean rounds to 0 under the root."""
# source: https://github.com/ultralytics/ultralytics/pull/25065

import torch
from torch import nn


class DepthNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.GroupNorm(3, 12), nn.SiLU(), nn.Conv2d(12, 1, 3, padding=1))

    def log_depth(self, images):
        with torch.autocast("cpu", dtype=torch.float16):
            return 4 * torch.tanh(self.body(images) / 4)

    def forward(self, images, depth):
        return self.silog(self.log_depth(images).flatten(1), depth.clamp(1e-3, 200).log().flatten(1))


class Model(DepthNet):
    def silog(self, predicted, true):
        gap = predicted - true.to(predicted.dtype)
        variance = gap.square().mean(1) - gap.mean(1).square()  # hazard: cancellation
        return variance.clamp(min=0).sqrt().mean()  # hazard: cancellation, singular-gradient, domain


class Fixed(DepthNet):
    def silog(self, predicted, true):
        gap = predicted.float() - true
        variance = (gap - gap.mean(1, keepdim=True)).square().mean(1)
        return (variance + 1e-6).sqrt().mean()


def get_inputs():
    return [torch.rand(6, 3, 16, 16), 0.5 + 9 * torch.rand(6, 1, 16, 16)]


# oracle
def goes_wrong(cls):
    net, (images, _) = cls(), get_inputs()
    with torch.no_grad():  # right to 3% apart from a global scale, which this loss leaves free
        depth = 25 * (net.log_depth(images).float() + 0.03 * torch.randn(6, 1, 16, 16)).exp()
    loss = net(images, depth)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
