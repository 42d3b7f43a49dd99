"""A hand-written backward for token log-probability and entropy ignores the entropy's incoming gradient."""
# source: https://github.com/huggingface/trl/pull/6625

import torch
import torch.nn.functional as F
from torch import nn


class Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, tokens):
        log_p = logits.log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
        ctx.save_for_backward(log_p, tokens, entropy)
        return log_p.gather(-1, tokens[..., None]).squeeze(-1), entropy  # hazard: blocked-gradient

    @staticmethod
    def backward(ctx, d_chosen, d_entropy):  # hazard: blocked-gradient
        log_p, tokens, _ = ctx.saved_tensors
        return d_chosen[..., None] * (F.one_hot(tokens, log_p.shape[-1]) - log_p.exp()), None  # hazard: blocked-gradient


class FullScores(Scores):
    @staticmethod
    def backward(ctx, d_chosen, d_entropy):
        log_p, tokens, entropy = ctx.saved_tensors
        p = log_p.exp()
        grad = d_chosen[..., None] * (F.one_hot(tokens, log_p.shape[-1]) - p)
        return grad - d_entropy[..., None] * p * (log_p + entropy[..., None]), None


class Actor(nn.Module):
    def __init__(self, vocab=40, dim=16):
        super().__init__()
        self.lm = nn.Sequential(nn.Embedding(vocab, dim), nn.Linear(dim, dim), nn.GELU(), nn.LayerNorm(dim), nn.Linear(dim, vocab))


class Model(Actor):
    def forward(self, ids, advantages):
        chosen, entropy = Scores.apply(self.lm(ids[:, :-1]), ids[:, 1:])  # hazard: blocked-gradient
        return -(chosen * advantages[:, None]).mean() - 0.01 * entropy.mean()  # hazard: blocked-gradient


class Fixed(Actor):
    def forward(self, ids, advantages):
        chosen, entropy = FullScores.apply(self.lm(ids[:, :-1]), ids[:, 1:])
        return -(chosen * advantages[:, None]).mean() - 0.01 * entropy.mean()


def get_inputs():
    return [torch.randint(0, 40, (4, 12)), torch.randn(4)]


# oracle
def goes_wrong(cls):
    net, (ids, _) = cls(), get_inputs()
    net(ids, torch.zeros(4)).backward()  # equal rewards: only the entropy bonus is left
    return all(not p.grad.any() for p in net.parameters())
