"""Train a small Wasserstein GAN with a gradient penalty on every fourth step.

The penalty takes a bare square root, whose derivative is infinite where the critic is flat.
https://github.com/keras-team/keras-io/issues/910
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = sys.argv[1:] == ["fixed"]
torch.manual_seed(0)
PENALTY_EVERY, PENALTY_WEIGHT = 4, 10.0

generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.9))


def gradient_penalty(real, fake):
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    squared = slope.square().sum(1)
    if FIXED:
        squared = squared + 1e-12
    steepness = squared.sqrt()  # hazard: infinite-gradient
    return F.mse_loss(steepness, torch.ones_like(steepness))


for step in range(60):
    real = 2 * torch.randn(64, 2) + 1
    fake = generator(torch.randn(64, 4))
    critic_loss = critic(fake.detach()).mean() - critic(real).mean()
    if step % PENALTY_EVERY == PENALTY_EVERY - 1:
        penalty = gradient_penalty(real, fake.detach())  # hazard: infinite-gradient
        critic_loss = critic_loss + PENALTY_EVERY * PENALTY_WEIGHT * penalty
    critic_optimizer.zero_grad()
    critic_loss.backward()  # hazard: infinite-gradient
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    (-critic(fake).mean()).backward()
    generator_optimizer.step()

# oracle
finite = all(p.isfinite().all() for p in [*critic.parameters(), *generator.parameters()])
print("finite weights:", finite)
sys.exit(0 if finite else 1)
