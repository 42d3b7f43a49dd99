"""A forecaster's min-max scaler hides missing steps behind infinities, which survive when the whole window is missing."""
# source: https://github.com/Nixtla/neuralforecast/issues/679

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self, window=24, horizon=6):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(window, 48), nn.ReLU(), nn.Linear(48, horizon))


class Model(Forecaster):
    def forward(self, history, available):
        low = history.masked_fill(~available, torch.inf).amin(1, keepdim=True)  # hazard: inf-arithmetic
        high = history.masked_fill(~available, -torch.inf).amax(1, keepdim=True)  # hazard: inf-arithmetic
        span = (high - low).clamp(min=1e-3)
        scaled = torch.where(available, (history - low) / span, 0.0)
        return self.mlp(scaled) * span + low  # hazard: inf-arithmetic, non-finite-result


class Fixed(Forecaster):
    def forward(self, history, available):
        has_data = available.any(1, keepdim=True)
        low = history.masked_fill(~available, torch.inf).amin(1, keepdim=True)
        high = history.masked_fill(~available, -torch.inf).amax(1, keepdim=True)
        low, high = torch.where(has_data, low, 0.0), torch.where(has_data, high, 1.0)
        span = (high - low).clamp(min=1e-3)
        scaled = torch.where(available, (history - low) / span, 0.0)
        return self.mlp(scaled) * span + low


def get_inputs():
    return [20 + 5 * torch.randn(6, 24), torch.rand(6, 24) > 0.2]


# oracle
def goes_wrong(cls):
    net, (history, available) = cls(), get_inputs()
    available[4] = False  # the sensor was off all day
    out = net(history, available)
    out.sum().backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
