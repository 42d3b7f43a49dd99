"""A Gaussian policy reads its log-deviation straight off the network, and a large observation sends it out of range."""
# source: https://github.com/ray-project/ray/issues/7853

import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self, observed=9, actions=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(observed, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.head = nn.Linear(32, 2 * actions)
        self.critic = nn.Linear(32, 1)

    def forward(self, observation):
        h = self.body(observation)
        mean, log_std = self.head(h).chunk(2, dim=-1)
        noise = torch.randn_like(mean)
        action, log_std = self.draw(mean, log_std, noise)
        log_prob = (-0.5 * noise.square() - log_std - 0.9189385).sum(-1)
        return action, log_prob, self.critic(h).squeeze(-1)


class Model(Policy):
    def draw(self, mean, log_std, noise):
        std = torch.exp(log_std)  # hazard: exp-overflow
        return mean + std * noise, log_std  # hazard: exp-overflow


class Fixed(Policy):
    def draw(self, mean, log_std, noise):
        log_std = -5 + 3.5 * (torch.tanh(log_std) + 1)
        return mean + torch.exp(log_std) * noise, log_std


def get_inputs():
    return [torch.randn(12, 9)]


# oracle
def goes_wrong(cls):
    net, (observation,) = cls(), get_inputs()
    observation[:, :3] *= 3000  # positions in millimetres, not normalised
    out = torch.cat([t.flatten() for t in net(observation)])
    out.mean().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
