"""Where "index -9223372036854775808 is out of bounds" comes from.

    fxlint check examples/nan_index.py:PeakReader         # from the 0/0, through the cast, to the gather
    fxlint check examples/nan_index.py:FixedPeakReader    # nothing

A clip with no voiced frame has a centre of 0/0. clamp() lets the NaN through, the cast turns it
into the smallest int64, and the error surfaces far from its cause.
"""

import torch
from torch import nn

FRAMES = 50


class PeakReader(nn.Module):
    """Reads each clip's pitch at the centre of mass of its voiced frames."""

    def centre(self, weight):
        moment = (weight * torch.arange(FRAMES)).sum(-1, keepdim=True)
        return moment / weight.sum(-1, keepdim=True)

    def forward(self, pitch, voiced):
        centre = self.centre(voiced.float())
        frame = centre.round().clamp(0, FRAMES - 1).long()
        return pitch.gather(1, frame)


class FixedPeakReader(PeakReader):
    def centre(self, weight):
        moment = (weight * torch.arange(FRAMES)).sum(-1, keepdim=True)
        return moment / weight.sum(-1, keepdim=True).clamp(min=1)


def get_inputs():
    return torch.randn(4, FRAMES), torch.rand(4, FRAMES) < 0.6
