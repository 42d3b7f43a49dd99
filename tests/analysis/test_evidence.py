"""What counts as evidence for a warning: one fault and one harmless look-alike of each kind."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from tests.checking import only_warning, warnings_in

torch.manual_seed(0)
X = torch.randn(6, 4)
LABELS = torch.arange(6) % 3
MASK = torch.ones(6, 4, dtype=torch.bool)
LINEAR = nn.Linear(4, 4)
PAST = torch.ones(4, 4, dtype=torch.bool).tril()


def confusion(labels):
    return torch.bincount(labels.clamp(0, 2) * 3 + labels.flip(0).clamp(0, 2), minlength=9).view(3, 3)


def union_by_class(a, b):
    a, b = F.one_hot(a, 3), F.one_hot(b, 3)
    return a.sum(0) + b.sum(0) - (a & b).sum(0)


def extreme(x, labels, start, how):
    return x.new_full((3, 4), start).scatter_reduce(0, labels[:, None].expand_as(x), x, how)


def decay(x, mask_first):
    times = x.abs().cumsum(1)
    lag = times[:, None, :] - times[:, :, None]
    return lag.masked_fill(~PAST, -math.inf).exp() if mask_first else lag.exp() * PAST


def shuffled_mask(x):
    kept = torch.tensor([1.0, 0, 0, 0]).expand(6, 4).gather(1, x.argsort(1))
    return (x * kept).sum() / kept.sum()


def adjacency(labels):
    linked = torch.zeros(3, 3)
    linked[labels, labels.flip(0)] = 1.0
    return linked


CASES = {
    "a row of a confusion matrix": (lambda x, y, m: 1 / confusion(y).sum(1), ["div-by-zero"]),
    "all of a confusion matrix": (lambda x, y, m: 1 / (confusion(y).sum(1) > 0).sum(), []),
    "a row of an adjacency matrix": (lambda x, y, m: 1 / adjacency(y).sum(1), ["div-by-zero"]),
    "the ends of an empty slot": (
        lambda x, y, m: extreme(x, y, math.inf, "amin") + extreme(x, y, -math.inf, "amax"),
        ["inf-arithmetic"],
    ),
    "a count less one": (lambda x, y, m: x / (m.sum().clamp(min=1) - 1), ["div-by-zero"]),
    "a shuffled mask": (lambda x, y, m: shuffled_mask(x), []),
    "the probability of the label": (
        lambda x, y, m: (x.softmax(1) * F.one_hot(y, 4)).sum(1).log(),
        ["domain"],
    ),
    "equal rows": (lambda x, y, m: x / LINEAR(x).std(0, correction=0), ["div-by-zero"]),
    "a perfect fit": (lambda x, y, m: F.mse_loss(LINEAR(x), x).sqrt(), ["singular-gradient"]),
    "a marker used as an index": (
        lambda x, y, m: x.gather(1, y.masked_fill(~m[:, 0], -100)[:, None]),
        ["index-out-of-bounds"],
    ),
    "a marker replaced first": (
        lambda x, y, m: x.gather(1, y.masked_fill(~m[:, 0], -100).clamp(min=0)[:, None]),
        [],
    ),
    "positions counted under their mask": (
        lambda x, y, m: F.embedding((m.cumsum(1) - 1).masked_fill(~m, 0), x),
        [],
    ),
    "a decay masked afterwards": (lambda x, y, m: decay(x, mask_first=False), ["exp-overflow"]),
    "a decay masked first": (lambda x, y, m: decay(x, mask_first=True), []),
    "a quadratic form": (lambda x, y, m: (torch.einsum("ik,ik->i", x, x) + 1e-6).sqrt(), []),
    "a masked mean cast to half": (
        lambda x, y, m: ((x.repeat(50, 1) * (w := m.repeat(50, 1))).sum() / w.sum().clamp(min=1)).half(),
        [],
    ),
    "a divisor that is only near 0": (lambda x, y, m: 1 / torch.where(x.abs() > 1e-8, x, 1.0), []),
    "half of the squared mean": (lambda x, y, m: (x.pow(2).mean() - x.mean().pow(2) / 2 + 1e-8).sqrt(), []),
    "roots of stacked relus": (lambda x, y, m: torch.stack([x.relu(), (x + 1).relu()]) ** 0.4, []),
    "a square added in one step": (lambda x, y, m: torch.ones(4).addcmul(x, x, value=0.1).sqrt(), []),
    "a singular covariance": (lambda x, y, m: torch.linalg.inv(x.T @ x), ["domain"]),
    "a covariance with a ridge": (lambda x, y, m: torch.logdet(x.T @ x + torch.eye(4)), []),
    "a matrix that is passed in": (lambda x, y, m: torch.linalg.inv(x[:4]), []),
    "singular vectors": (lambda x, y, m: torch.linalg.svd(x[:4]).U, ["singular-gradient"]),
    "singular values": (lambda x, y, m: torch.linalg.svd(x[:4]).S, []),
    "the classes that are present": (lambda x, y, m: 1 / (union_by_class(y, y.flip(0)) > 0).sum(), []),
    "a hash": (lambda x, y, m: (y * 2654435761**2) ^ y.flip(0), []),
    "the bins of a ranking": (lambda x, y, m: torch.bincount(y.unique(return_inverse=True)[1]).sum(), []),
    "a scale that a distribution rejects": (
        lambda x, y, m: torch.distributions.Normal(x, F.softplus(LINEAR(x))).entropy(),
        ["domain"],
    ),
    "a term added as a number": (
        lambda x, y, m: LINEAR(x).sum() + LINEAR(x).square().mean().item(),
        ["blocked-gradient"],
    ),
    "a scale read as a number": (lambda x, y, m: (LINEAR(x) * LINEAR(x).sigmoid().max().item()).sum(), []),
    "an estimator without its detach": (
        lambda x, y, m: (lambda h: h + (h.round() - h))(LINEAR(x)),
        ["blocked-gradient"],
    ),
    "a straight-through estimator": (lambda x, y, m: (lambda h: h + (h.round() - h).detach())(LINEAR(x)), []),
    "a metric beside the loss": (
        lambda x, y, m: (LINEAR(x).sum(), (LINEAR(x).argmax(1) == y).float().mean()),
        [],
    ),
    "an index that is partly written": (
        lambda x, y, m: x[torch.empty(6, dtype=torch.long).index_fill(0, y[:2], 1).clamp(0, 5)],
        ["uninitialized-read"],
    ),
    "an inverse permutation": (
        lambda x, y, m: x[torch.empty(6, dtype=torch.long).scatter(0, x[:, 0].argsort(), torch.arange(6))],
        [],
    ),
    "a long running sum": (
        lambda x, y, m: x.sigmoid().repeat(99, 1).bfloat16().cumsum(0),
        ["lossy-accumulation"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_evidence(name):
    function, expected = CASES[name]
    assert warnings_in(function, X, LABELS, MASK) == expected


def test_an_example_past_a_limit_is_evidence_where_an_unknown_integer_is_not():
    assert warnings_in(lambda seconds: seconds / 60, LABELS) == []
    assert warnings_in(lambda seconds: seconds / 60, LABELS + 1_700_000_000) == ["inexact-integer"]


def test_a_declared_range_that_passes_a_table_is_reported():
    table = nn.Embedding(3, 4)
    assert "can reach 3" in only_warning(table, LABELS, inputs=["input=int64[6] in 0..3"]).message
    assert fxlint.check(table, (LABELS,), inputs=["input=int64[6] in 0.."], strict=True).passed


def test_the_report_gives_the_sizes_that_the_model_accepts():
    def short(x):
        assert len(x) <= 32
        return x

    report = fxlint.check(short, (X,), inputs=["x=float32[N,4]"], dims={"N": (1, 1024)})
    assert "N from 1 to 32" in report.assumptions[1]


def test_a_size_past_the_exact_floats_is_solved():
    finding = only_warning(lambda n: torch.arange(n).float(), 5, inputs=["n=N"], dims={"N": (1, 10**8)})
    assert "N = 16,777,218" in finding.message


def test_a_loss_that_is_kept_on_the_module_is_checked():
    class Keeper(nn.Linear):
        def forward(self, x):
            self.penalty = (super().forward(x).sigmoid().log()).mean()
            return x

    assert warnings_in(Keeper(4, 4), X) == ["domain"]


@pytest.mark.parametrize(
    ("function", "rule"),
    [(lambda x: x.var(0), "empty-reduction"), (lambda x: x / (len(x) - 1), "div-by-zero")],
)
def test_a_whole_batch_of_one_row_is_only_a_note(function, rule):
    (finding,) = fxlint.check(function, (X,)).findings
    assert (finding.rule, finding.severity) == (rule, "note")
    assert "can be" in finding.message


def test_a_mask_whose_example_is_all_zero_can_be_set():
    def weights(x, padding):
        return x.masked_fill(padding.bool(), -math.inf).softmax(1)

    assert warnings_in(weights, X, torch.zeros(6, 4, dtype=torch.long)) == ["masked-softmax"]


def test_an_empty_axis_can_be_unbound():
    assert fxlint.check(lambda x: x[:0].unbind(0) or x, (X,)).status == "complete"


def test_the_target_of_kl_div_has_a_singular_slope_only_if_it_is_trained():
    def loss(scores, target):
        return torch.nn.functional.kl_div(scores.log_softmax(-1), target, reduction="batchmean")

    scores, target = torch.randn(4, 8), torch.rand(4, 8).softmax(-1)
    assert warnings_in(loss, scores, target) == []
    assert warnings_in(loss, scores, target.requires_grad_()) == ["singular-gradient"]
