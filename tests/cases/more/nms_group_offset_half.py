"""Class-wise suppression moves each class to its own region in float16, where the moved corners blur and overflow."""
# source: https://github.com/MultimediaTechLab/YOLO/pull/234

import torch
from torch import nn


def pairwise_iou(boxes):
    sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1)  # hazard: inf-arithmetic
    low = torch.maximum(boxes[:, None, :2], boxes[None, :, :2])
    high = torch.minimum(boxes[:, None, 2:], boxes[None, :, 2:])
    shared = (high - low).clamp(min=0).prod(2)  # hazard: inf-arithmetic
    return shared / (sizes[:, None] + sizes[None] - shared).clamp(min=1e-6)


class Detections(nn.Module):
    def __init__(self, classes=80):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(16, 32), nn.SiLU())
        self.classify, self.shift = nn.Linear(32, classes), nn.Linear(32, 4)

    def forward(self, cells, anchors):
        with torch.autocast("cpu", dtype=torch.float16):
            hidden = self.tower(cells)
            scores, labels = self.classify(hidden).sigmoid().max(1)
            boxes = anchors.half() + 4 * self.shift(hidden).tanh()
        order = scores.argsort(descending=True)
        scores, labels, boxes = scores[order], labels[order], boxes[order]
        duplicate = (self.rivalry(boxes.detach(), labels).triu(1) > 0.5).any(0)
        return boxes, scores, labels, ~duplicate


class Model(Detections):
    def rivalry(self, boxes, labels):
        offsets = labels.to(boxes.dtype) * (boxes.max() + 1)  # hazard: half-overflow, inexact-integer
        apart = boxes + offsets[:, None]  # hazard: half-overflow, inexact-integer
        return pairwise_iou(apart.float())


class Fixed(Detections):
    def rivalry(self, boxes, labels):
        return pairwise_iou(boxes.float()) * (labels[:, None] == labels[None])


def get_inputs():
    corner = 8 + 200 * torch.rand(20, 2)
    return [torch.randn(20, 16), torch.cat([corner, corner + 30 + 60 * torch.rand(20, 2)], dim=1)]


# oracle
def goes_wrong(cls):
    net = cls()
    with torch.no_grad():
        net.classify.bias[70] = 5.0
    anchors = torch.tensor([[1000.0, 500.0, 1200.0, 700.0]]) + torch.arange(4.0)[:, None]
    return net(torch.randn(4, 16), anchors)[3].sum() != 1  # four boxes on one object
