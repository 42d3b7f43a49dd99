"""Fine-tuning with a contrastive term computed on a detached copy of the features: it changes the loss and trains nothing."""
# source: https://github.com/sl-93/SUPERVISED-CONTRASTIVE-LEARNING-FOR-PRE-TRAINED-LANGUAGE-MODEL-FINE-TUNING/issues/2

import torch
import torch.nn.functional as F
from torch import nn


class FineTuner(nn.Module):
    def __init__(self, share=0.9, temperature=0.3):
        super().__init__()
        self.share, self.temperature = share, temperature
        self.embed, self.pool, self.classify = nn.Embedding(60, 24), nn.Linear(24, 24), nn.Linear(24, 3)

    def contrast(self, features, labels):
        z = F.normalize(features, dim=1)
        itself = torch.eye(z.shape[0], dtype=torch.bool)
        log_prob = (z @ z.T / self.temperature).masked_fill(itself, -1e4).log_softmax(1)
        same = ((labels[:, None] == labels[None]) & ~itself).float()
        return -((same * log_prob).sum(1) / same.sum(1).clamp(min=1)).mean()

    def forward(self, tokens, labels):
        features = self.pool(self.embed(tokens).mean(1)).tanh()
        supervised = F.cross_entropy(self.classify(features), labels)
        return self.share * self.extra(features, labels) + (1 - self.share) * supervised  # hazard: blocked-gradient


class Model(FineTuner):
    def extra(self, features, labels):
        return self.contrast(features.cpu().detach(), labels)  # hazard: blocked-gradient


class Fixed(FineTuner):
    def extra(self, features, labels):
        return self.contrast(features, labels)


def get_inputs():
    return [torch.randint(0, 60, (9, 12)), torch.arange(9) % 3]


# oracle
def goes_wrong(cls):
    net = cls(share=1.0)  # the contrastive term alone
    net(*get_inputs()).backward()
    return not net.pool.weight.grad.any()
