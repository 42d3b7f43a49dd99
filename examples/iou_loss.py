"""Two ways for a soft IoU loss to turn NaN, and one repair for both.

    fxlint check examples/iou_loss.py:present_classes    # nonzero-in-grad-path, empty-reduction
    fxlint check examples/iou_loss.py:all_classes        # div-by-zero
    fxlint check examples/iou_loss.py:fixed              # nothing

`present_classes` picks classes with nonzero(), and picks none when no pixel is annotated.
`all_classes` relies on softmax being positive, but in float32 it is exactly 0 once a logit
trails the largest by 104.
"""

import torch
import torch.nn.functional as F

CLASSES = 4


def areas(logits, labels, weight=1.0):
    predicted = logits.softmax(dim=-1) * weight
    actual = F.one_hot(labels, CLASSES) * weight
    intersection = (predicted * actual).sum(dim=0)
    return intersection, (predicted + actual).sum(dim=0) - intersection


def present_classes(logits, labels, annotated):
    intersection, union = areas(logits, labels, annotated[:, None].float())
    present = union.nonzero()
    return 1 - (intersection[present] / union[present]).mean()


def all_classes(logits, labels, annotated):
    intersection, union = areas(logits, labels)
    return 1 - (intersection / union).mean()


def fixed(logits, labels, annotated):
    intersection, union = areas(logits, labels, annotated[:, None].float())
    return 1 - (intersection / union.clamp(min=1e-6)).mean()


def get_inputs():
    pixels = 200
    logits = torch.randn(pixels, CLASSES, requires_grad=True)
    return logits, torch.randint(CLASSES, (pixels,)), torch.rand(pixels) < 0.9
