"""A generator's adaptive instance norm takes the root of each channel's variance, which is 0 on a blank landmark sketch."""
# source: https://github.com/grey-eye/talking-heads/issues/26

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, channels=8, identity=12):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1, bias=False)
        self.style = nn.Linear(identity, 2 * channels)
        self.to_rgb = nn.Conv2d(channels, 3, 3, padding=1)

    def forward(self, landmarks, embedding):
        h = F.leaky_relu(self.stem(landmarks), 0.2)
        gain, offset = self.style(embedding)[..., None].chunk(2, dim=1)
        h = self.restyle(h.flatten(2), gain, offset).view_as(h)
        h = self.restyle(F.relu(h).flatten(2), gain, offset).view_as(h)
        return torch.tanh(self.to_rgb(h))


class Model(Block):
    def restyle(self, h, gain, offset):
        centred = h - h.mean(2, keepdim=True)
        spread = centred.square().mean(2, keepdim=True).sqrt() + 1e-5  # hazard: singular-gradient
        return (1 + gain) * centred / spread + offset


class Fixed(Block):
    def restyle(self, h, gain, offset):
        centred = h - h.mean(2, keepdim=True)
        spread = (centred.square().mean(2, keepdim=True) + 1e-5).sqrt()
        return (1 + gain) * centred / spread + offset


def get_inputs():
    return [torch.rand(2, 3, 16, 16), 0.3 * torch.randn(2, 12)]


# oracle
def goes_wrong(cls):
    net, (landmarks, embedding) = cls(), get_inputs()
    landmarks[0] = 0  # no face was found in this frame, so its sketch is blank
    out = net(landmarks, embedding)
    out.mean().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
