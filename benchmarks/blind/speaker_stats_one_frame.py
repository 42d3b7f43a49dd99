"""A speaker embedder pools mean and deviation over time, and a very short turn leaves one frame after the convolutions."""
# source: https://github.com/pyannote/pyannote-audio/pull/2047

import torch
import torch.nn.functional as F
from torch import nn


class SpeakerNet(nn.Module):
    def __init__(self, bands=20, width=24, speakers=10):
        super().__init__()
        self.frames = nn.Sequential(
            nn.Conv1d(bands, width, 5), nn.LeakyReLU(),
            nn.Conv1d(width, width, 3, dilation=2), nn.LeakyReLU(),
            nn.Conv1d(width, width, 3, dilation=3), nn.LeakyReLU(),
        )
        self.embed = nn.Linear(2 * width, 16)
        self.classify = nn.Linear(16, speakers)

    def forward(self, features, speaker):
        h = self.frames(features)
        stats = torch.cat([h.mean(-1), self.spread(h)], -1)
        return F.cross_entropy(self.classify(torch.tanh(self.embed(stats))), speaker)


class Model(SpeakerNet):
    def spread(self, h):
        return h.std(dim=-1, correction=1)  # hazard: empty-reduction, div-by-zero


class Fixed(SpeakerNet):
    def spread(self, h):
        return (h.var(dim=-1, correction=0) + 1e-5).sqrt()


def get_inputs():
    return [torch.randn(4, 20, 40), torch.randint(0, 10, (4,))]


# oracle
def goes_wrong(cls):
    net, (features, speaker) = cls(), get_inputs()
    loss = net(features[..., :15], speaker)  # exactly the receptive field
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
