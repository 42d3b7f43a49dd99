"""An adversarial noise generator rescales what survives clipping to a fixed size, and on a white crop nothing survives."""
# source: https://github.com/bethgelab/game-of-noise/issues/4

import torch
import torch.nn.functional as F
from torch import nn


class Game(nn.Module):
    def __init__(self, budget=2.0):
        super().__init__()
        self.budget = budget
        self.generator = nn.Sequential(nn.Conv2d(3, 12, 1), nn.ReLU(), nn.Conv2d(12, 3, 1))
        self.classifier = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, images, labels):
        noise = self.generator(torch.randn_like(images))
        blocked = ((images >= 1) & (noise > 0)) | ((images <= 0) & (noise < 0))
        effective = noise * ~blocked
        factor = self.stretch(effective.square().sum((1, 2, 3), keepdim=True))
        attacked = (images + factor * effective).clamp(0, 1)
        return -F.cross_entropy(self.classifier(attacked), labels)


class Model(Game):
    def stretch(self, energy):
        size = energy.sqrt()  # hazard: singular-gradient, masked-nan-gradient
        return self.budget / size.clamp(min=1e-3)  # hazard: masked-nan-gradient


class Fixed(Game):
    def stretch(self, energy):
        return self.budget / energy.clamp(min=1e-6).sqrt()


def get_inputs():
    return [torch.rand(4, 3, 12, 12), torch.randint(0, 5, (4,))]


# oracle
def goes_wrong(cls):
    net, (images, labels) = cls(), get_inputs()
    with torch.no_grad():
        net.generator[2].weight.abs_()  # the generator has settled on brightening noise
        net.generator[2].bias.abs_()
    images[0] = 1.0
    out = net(images, labels)
    out.backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
