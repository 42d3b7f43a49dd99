"""Cross-entropy skips the void label 255, but the Dice term beside it scatters that label into 21 channels."""
# source: https://github.com/kornia/kornia/issues/839

import torch
import torch.nn.functional as F
from torch import nn


class SceneLoss(nn.Module):
    def __init__(self, classes=21, void=255):
        super().__init__()
        self.void = void
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, classes, 1))

    def forward(self, image, labels):
        logits = self.net(image)
        known = (labels != self.void)[:, None]
        entropy = F.cross_entropy(logits, labels, ignore_index=self.void, reduction="sum") / known.sum().clamp(min=1)
        p, truth = logits.softmax(1) * known, self.encode(labels[:, None], known, logits) * known
        dice = (2 * (p * truth).sum((0, 2, 3)) + 1) / ((p + truth).sum((0, 2, 3)) + 1)
        return entropy + 1 - dice.mean()


class Model(SceneLoss):
    def encode(self, labels, known, logits):
        return torch.zeros_like(logits).scatter(1, labels, 1.0)  # hazard: index-out-of-bounds


class Fixed(SceneLoss):
    def encode(self, labels, known, logits):
        return torch.zeros_like(logits).scatter(1, labels.masked_fill(~known, 0), 1.0)


def get_inputs():
    return [torch.randn(2, 3, 12, 12), torch.randint(0, 21, (2, 12, 12))]


# oracle
def goes_wrong(cls):
    image, labels = get_inputs()
    labels[:, 5] = 255  # an object outline
    try:
        return not cls()(image, labels).isfinite()
    except (RuntimeError, IndexError) as error:
        return "out of bounds" in str(error)
