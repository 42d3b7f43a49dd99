"""A reference-free preference loss feeds summed log-probabilities to a forward-KL score that exponentiates their negative."""
# source: https://github.com/huggingface/trl/pull/5837

import torch
import torch.nn.functional as F
from torch import nn


class Preference(nn.Module):
    def __init__(self, vocab=50, dim=16, beta=0.1):
        super().__init__()
        self.beta = beta
        self.embed = nn.Embedding(vocab, dim)
        self.rnn = nn.GRU(dim, dim, batch_first=True)
        self.head = nn.Linear(dim, vocab)

    def log_likelihood(self, ids, is_reply):
        log_p = self.head(self.rnn(self.embed(ids[:, :-1]))[0]).log_softmax(-1)
        return (log_p.gather(-1, ids[:, 1:, None]).squeeze(-1) * is_reply[:, 1:]).sum(-1)

    def forward(self, ids, is_reply):
        """The first half of the batch is preferred to the second."""
        totals = self.log_likelihood(ids, is_reply)
        return self.contrast(totals).mean() - 0.01 * totals.chunk(2)[0].mean()


class Model(Preference):
    def contrast(self, totals):
        chosen, rejected = (-torch.exp(-totals)).chunk(2)  # hazard: exp-overflow
        return -F.logsigmoid(self.beta * (chosen - rejected))  # hazard: exp-overflow, inf-arithmetic


class Fixed(Preference):
    def contrast(self, totals):
        chosen, rejected = (-torch.exp(20 * torch.tanh(-totals / 200))).chunk(2)
        return -F.logsigmoid(self.beta * (chosen - rejected))


def get_inputs():
    return [torch.randint(0, 50, (4, 32)), torch.arange(32) >= torch.tensor([[29], [28], [29], [28]])]


# oracle
def goes_wrong(cls):
    net, (ids, _) = cls(), get_inputs()
    out = net(ids, (torch.arange(32) >= 4).expand(4, -1))  # replies of 28 tokens
    out.backward()
    return not all(t.isfinite().all() for t in [out, *(p.grad for p in net.parameters() if p.grad is not None)])
