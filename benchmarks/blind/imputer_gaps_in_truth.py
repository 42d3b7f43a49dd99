"""An imputer is scored against a record with gaps of its own, and multiplying by the mask leaves their NaN in the error."""
# source: https://github.com/WenjieDu/PyPOTS/pull/821

import torch
from torch import nn


class Imputer(nn.Module):
    def __init__(self, sensors=5, dim=16):
        super().__init__()
        self.rnn = nn.GRU(2 * sensors, dim, batch_first=True, bidirectional=True)
        self.out = nn.Linear(2 * dim, sensors)

    def forward(self, record, is_held_out):
        present = ~record.isnan()
        shown, scored = present & ~is_held_out, present & is_held_out
        h, _ = self.rnn(torch.cat([torch.where(shown, record, 0.0), shown.float()], -1))
        return self.error(self.out(h), record, scored) / scored.sum().clamp(min=1)


class Model(Imputer):
    def error(self, filled, record, scored):
        return ((filled - record).abs() * scored).sum()  # hazard: non-finite-input, masked-nan-gradient


class Fixed(Imputer):
    def error(self, filled, record, scored):
        return ((filled - torch.where(scored, record, 0.0)).abs() * scored).sum()


def get_inputs():
    return [torch.randn(3, 12, 5), torch.rand(3, 12, 5) < 0.25]


# oracle
def goes_wrong(cls):
    net, (record, is_held_out) = cls(), get_inputs()
    record[1, 4:7, 2] = float("nan")  # a sensor that was offline
    loss = net(record, is_held_out)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
