"""Reverse KL to a teacher whose scores are padded with -inf: nan_to_num mends the loss and not the gradient."""
# source: https://github.com/huggingface/trl/pull/5594

import torch
from torch import nn


class SparseDistiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 24)
        self.body = nn.Sequential(nn.Linear(24, 24), nn.GELU(), nn.LayerNorm(24))
        self.head = nn.Linear(24, 40)

    def forward(self, ids, teacher_ids, teacher_logits, lengths):
        log_probs = self.head(self.body(self.embed(ids))).log_softmax(-1)
        student = log_probs.gather(-1, teacher_ids)
        real = (torch.arange(ids.size(1)) < lengths[:, None])[..., None]
        terms = self.divergence(student.log_softmax(-1), teacher_logits.log_softmax(-1), real)
        return (terms * real).sum() / real.sum().clamp(min=1)


class Model(SparseDistiller):
    def divergence(self, student, teacher, real):
        teacher = teacher.masked_fill(~real, float("-inf"))  # hazard: inf-arithmetic, masked-nan-gradient
        terms = student.exp() * (student - teacher)  # hazard: inf-arithmetic, masked-nan-gradient
        return torch.nan_to_num(terms, nan=0.0, posinf=0.0, neginf=0.0)  # hazard: masked-nan-gradient


class Fixed(SparseDistiller):
    def divergence(self, student, teacher, real):
        teacher = teacher.masked_fill(~real, 0.0)
        return student.exp() * (student - teacher)


def get_inputs():
    teacher_logits, teacher_ids = torch.randn(3, 10, 40).topk(4, dim=-1)
    return [torch.randint(0, 40, (3, 10)), teacher_ids, teacher_logits, torch.tensor([10, 10, 10])]


# oracle
def goes_wrong(cls):
    net, inputs = cls(), get_inputs()
    inputs[3][1] = 6  # one completion is shorter than the rest
    loss = net(*inputs)
    loss.backward()
    return not all(t.isfinite().all() for t in [loss, *(p.grad for p in net.parameters() if p.grad is not None)])
