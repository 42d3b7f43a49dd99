"""A VAE caps its log-variance only from above, so the scale handed to Normal can underflow to 0."""
# source: https://github.com/luigibonati/mlcolvar/pull/192

import torch
import torch.nn.functional as F
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self, features=10, latent=2):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, 24), nn.ReLU())
        self.mean, self.log_var = nn.Linear(24, latent), nn.Linear(24, latent)
        self.decoder = nn.Sequential(nn.Linear(latent, 24), nn.ReLU(), nn.Linear(24, features))

    def forward(self, descriptors):
        h = self.encoder(descriptors)
        mean, log_var = self.mean(h), self.log_var(h)
        log_var = 10 - F.softplus(10 - log_var)
        z = self.sample(mean, log_var)
        kl = 0.5 * (mean.square() + log_var.exp() - log_var - 1).sum(-1)
        return F.mse_loss(self.decoder(z), descriptors) + 0.01 * kl.mean()


class Model(Autoencoder):
    def sample(self, mean, log_var):
        std = torch.exp(log_var / 2)  # hazard: domain
        return torch.distributions.Normal(mean, std).rsample()  # hazard: domain


class Fixed(Autoencoder):
    def sample(self, mean, log_var):
        std = torch.exp(log_var / 2) + 1e-6
        return torch.distributions.Normal(mean, std).rsample()


def get_inputs():
    return [torch.randn(16, 10)]


# oracle
def goes_wrong(cls):
    net, (descriptors,) = cls(), get_inputs()
    with torch.no_grad():
        net.log_var.weight.fill_(-0.5)  # a weak KL term lets the posterior narrow
    descriptors[0] *= 100  # one frame far from the rest
    try:
        out = net(descriptors)
    except ValueError:
        return True
    out.backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
