"""The search for an input on which a finding really happens."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from fxlint.capture.core.program import Program
from fxlint.config import Options
from fxlint.witness import edge_inputs
from tests.runtime.guarding import GOOD, Pooled, rows

PATIENCE = 60  # The search is bounded by its candidates too, so no test waits this long.


def confirmed(function, *args, **options):
    report = fxlint.check(function, args, **{"confirm": True, "confirm_seconds": PATIENCE} | options)
    return [each for each in report.findings if each.confirmed]


def failure(function, *args, **options):
    (finding,) = confirmed(function, *args, **options)
    assert finding.severity == "error"
    return finding.failure


def test_the_cause_guides_the_search_and_nothing_is_left_changed():
    model = Pooled()
    model.head = nn.BatchNorm1d(3)
    x, before, random_state = rows(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert failure(model, x, GOOD) == "fails when no element of `slot` is 3: the output holds NaN"
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(x, rows())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(each.grad is None for each in model.parameters())


def masked_softmax(scores, keep):
    return scores.masked_fill(~keep, -torch.inf).softmax(-1)


def distance(a, b):
    return (a - b).square().sum(-1).sqrt()


def key(high, low):
    return high * 2**40 + low


def through_float(ids):
    return ids.float().long()


def cell(table, position):
    return table[(position * 4).long()]


def half_rms(x):
    return x * x.pow(2).mean(-1, keepdim=True).add(1e-3).rsqrt()


@pytest.mark.parametrize(
    ("function", "args", "sentence"),
    [
        (masked_softmax, (rows(), rows() > -9), "when `keep[0]` is all false: the output holds NaN"),
        (distance, (rows(), rows() + 1), "when `a[0]` equals `b[0]`: the gradient of `a` holds NaN"),
        (key, (GOOD + 2, GOOD + 2), "when `high` reaches 16,777,220: the output is finite but wrong"),
        (through_float, (GOOD + 2,), "when `ids` reaches 16,777,220: the output is finite but wrong"),
        (cell, (rows(4), torch.tensor([0.1, 0.6])), "it raises IndexError: index 4 is out of bounds"),
        (half_rms, (rows().half(),), "the output is finite but wrong"),
    ],
)
def test_each_kind_of_failure_is_told_in_a_sentence(function, args, sentence):
    assert sentence in failure(function, *args)


def test_gradients_lead_where_no_edit_does():
    def margin(x):
        return ((x - torch.tensor([37.0, -112.0, 5.0])).norm() - 1).relu().log()

    assert "`x` takes certain values" in failure(margin, torch.tensor([0.5, -1.5, 2.0]))


class Confident(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 1)

    def forward(self, ids):
        return (1 - self.head(self.embed(ids)).sigmoid()).log()


def test_weights_change_only_if_inputs_are_not_enough_and_that_is_said():
    torch.manual_seed(0)
    model = Confident()
    before = copy.deepcopy(model.state_dict())
    assert "(weights had to change)" in failure(model, GOOD)
    torch.testing.assert_close(model.state_dict(), before)
    model.embed = nn.Identity()
    assert "weights" not in failure(model, torch.randn(8, 4))


def test_a_layer_is_not_taken_past_its_likely_scale():
    torch.manual_seed(0)
    assert not confirmed(Confident(), GOOD, scale=8, confirm_seconds=2)


def test_a_note_that_is_reproduced_becomes_an_error():
    def inverse(x):
        return 1 / (x - 23.1)

    assert [each.severity for each in fxlint.check(inverse, (rows(),), confirm=False).findings] == ["note"]
    assert failure(inverse, rows()).endswith("the output holds inf")


def test_a_search_that_finds_nothing_leaves_the_finding_as_it_was():
    def never_blank(x):
        return x / (x + x.sign().abs() * 0 + (x == 0)).abs().sum()

    def checked(x):
        return x / x.relu().sum() if x.relu().sum().numpy() else x

    for function in (never_blank, checked):
        plain = fxlint.check(function, (rows().abs(),))
        assert (
            fxlint.check(function, (rows().abs(),), confirm=True, confirm_seconds=1).findings
            == plain.findings
        )


def test_a_nan_that_reaches_nothing_confirms_nothing():
    def hidden(total, mask):
        means = total / mask.sum(-1)
        return torch.from_numpy(means.detach().numpy().copy()).nan_to_num() + means.isnan().sum() * 0

    assert not confirmed(hidden, rows()[:, 0], rows() > -9, confirm_seconds=1)


def test_only_the_fault_that_reaches_the_output_is_confirmed():
    def two(x, mask, keep):
        harmless = torch.where(keep | ~keep, 0, x.detach() / mask.sum())
        return harmless + x / mask.sum(0)

    args = rows(), rows() > -9, rows() > 0
    lines = [each.line - two.__code__.co_firstlineno for each in confirmed(two, *args, confirm_seconds=1)]
    assert lines == [2]


def test_two_faults_on_one_input_are_both_confirmed():
    def two(x, mask):
        first = x.sum() / mask.sum()
        return first + (x * mask).sum() / mask.float().sum()

    assert len(confirmed(two, rows(), rows() > -9)) == 2


def test_the_search_stays_inside_declared_ranges():
    def entropy(p):
        return (1 / p.sin()).sum()

    def assuming(p):
        return entropy(fxlint.assume(p * 2, min=0.5, max=8) / 2)

    p = torch.tensor([0.4, 0.9])
    assert confirmed(entropy, p)
    assert not confirmed(entropy, p, inputs="p=float32[2] in 0.25..4", confirm_seconds=1)
    assert not confirmed(assuming, p, confirm_seconds=1)


def test_indices_stay_valid_and_probabilities_sum_to_one():
    table = rows(5)

    def loss(ids, p):
        return F.embedding(ids, table).sum() / p.sum(-1)

    program = Program(loss, (torch.tensor([1, 4, 2]), rows().softmax(-1)))
    edges = list(edge_inputs(program, Options()))
    assert len(edges) > 10
    for phrase, edge in edges:
        assert phrase.startswith("when ")
        assert loss(*edge.args).isfinite().all()


def test_a_size_from_dim_is_reached():
    def flat(row, col, n):
        return row * n + col

    specs = ["row=int32[8] in 0..N-1", "col=int32[8] in 0..N-1", "n=N"]
    assert "when N is 100,000 and `row" in failure(flat, inputs=specs, dims={"N": (1, 100_000)})


def test_tensors_inside_containers_and_objects_are_changed():
    class Batch:
        def __init__(self):
            self.x, self.extras = rows(), {"mask": rows() > -9}

    def mean(batch):
        return batch.x.sum() / batch.extras["mask"].sum()

    batch = Batch()
    assert failure(mean, batch).startswith("fails when `batch.extras['mask']` is all false")
    assert batch.extras["mask"].all()


def test_the_result_is_the_same_on_every_run():
    def noisy(x):
        return x / F.dropout(x, 0.5).relu().sum(-1, keepdim=True)

    assert failure(noisy, rows()) == failure(noisy, rows())
