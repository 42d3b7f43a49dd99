"""The guard and the model's state: buffers, copies and replicas."""

import copy

import pytest
import torch
from torch import nn

import fxlint
from fxlint.runtime import buffers
from tests.runtime.guarding import BAD, DIVISION, GOOD, Pooled, error_of, guarded, rows, step, told

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore::fxlint.HazardWarning")]
SOME, NONE = torch.ones(8, 1), torch.zeros(8, 1)


class Centre(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.layer, self.write = nn.Linear(3, 3), write
        self.register_buffer("seen", torch.zeros(2, 2))
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, x, mask):
        hidden = self.layer(x)
        self.seen += 1
        if self.training:
            self.write(self, (hidden.detach() * mask).sum(0) / mask.sum())
        return hidden


def in_place(module, mean):
    module.centre.lerp_(mean, 0.1)


def through_data(module, mean):
    module.centre.data.mul_(0.9).add_(mean)


def by_assignment(module, mean):
    module.centre = 0.9 * module.centre + 0.1 * mean


def state_of(model):
    return {name: each.clone() for name, each in model.named_buffers()}


@pytest.mark.parametrize("write", [in_place, through_data, by_assignment])
@pytest.mark.parametrize("earlier", ["none", "training", "evaluation"])
def test_a_nan_written_only_to_a_buffer_is_raised_and_undone(write, earlier):
    model = guarded(Centre(write))
    for _ in range(2 * (earlier != "none")):
        step(model.train(earlier == "training"), rows(), SOME)
    before = state_of(model)
    error = error_of(model.train(), rows(), NONE)
    assert error.finding.rule == "div-by-zero"
    assert "reached the buffer `centre`" in str(error)
    torch.testing.assert_close(state_of(model), before)
    step(model, rows(), SOME)
    assert not torch.equal(model.centre, before["centre"])


def test_infinities_that_a_buffer_is_meant_to_hold_raise_nothing():
    class Extremes(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("least", torch.full((2, 3), torch.inf))
            self.register_buffer("last", torch.zeros(8, 3))

        def forward(self, x):
            self.least[0] = torch.minimum(self.least[0], x.amin(0))
            self.last.copy_(x.masked_fill(x > 0, torch.inf))
            return x + 1

    model = guarded(Extremes())
    for _ in range(3):
        model(rows())
    assert model.last.isinf().any()


class Normed(Pooled):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(1), nn.Parameter(torch.ones(3))

    def forward(self, x, slot):
        return self.norm(super().forward(x, slot)).sum() + (x * self.gain).square().sum(-1).sqrt().sum()


@pytest.mark.parametrize("batch", [(rows(), BAD), (torch.zeros(8, 3), GOOD)], ids=["forward", "backward"])
def test_a_step_that_raises_leaves_and_saves_the_statistics_as_they_were(batch, tmp_path):
    model = guarded(Normed(), save_to=tmp_path)
    for _ in range(2):
        step(model, rows(), GOOD)
    before = state_of(model)
    saved = torch.load(error_of(model, *batch).saved)["state_dict"]
    torch.testing.assert_close(state_of(model), before)
    torch.testing.assert_close({name: saved[name] for name in before}, before)


def test_both_calls_of_a_step_are_undone():
    model = guarded(Normed())
    step(model, rows(), GOOD)
    before = state_of(model)
    with pytest.raises(fxlint.NumericalError):
        (model(rows(), GOOD) + model(torch.zeros(8, 3), GOOD)).backward()
    torch.testing.assert_close(state_of(model), before)


def test_a_later_read_takes_the_statistics_back_to_the_last_one():
    model = guarded(Normed(), every=3)
    for _ in range(3):
        step(model, rows(), GOOD)
    before = state_of(model)
    step(model, rows(), GOOD)
    step(model, rows(), BAD)
    error = error_of(model, rows(), GOOD)
    assert (told(error), error.step) == (DIVISION, 5)
    torch.testing.assert_close(state_of(model), before)


def test_a_step_that_does_not_raise_is_not_undone():
    errors = []
    model = guarded(Normed(), on_fault=errors.append)
    step(model, rows(), BAD)
    assert (len(errors), model.norm.num_batches_tracked) == (1, 1)


def test_a_large_cache_is_not_copied_without_gradient(monkeypatch, caplog):
    monkeypatch.setattr(buffers, "_MAX_ELEMENTS", 2)
    model = guarded(Centre(in_place))
    with torch.no_grad():
        model(rows(), SOME)
    assert "unguarded: buffers past 2 elements" in caplog.text
    before = state_of(model)
    error_of(model, rows(), NONE)
    torch.testing.assert_close(state_of(model), before)


def test_a_shallow_copy_stays_guarded():
    model = guarded(Pooled())
    other = copy.copy(model)
    assert other.head is model.head
    assert told(error_of(other, rows(), BAD)) == DIVISION


def test_a_replica_computes_with_its_own_weights_and_is_said_to_be_unguarded(caplog):
    replica = guarded(nn.Linear(1, 1, bias=False))._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.full((1, 1), 5.0), None
    assert replica(torch.ones(1, 1)) == 5
    assert "unguarded: the replicas of `nn.DataParallel`" in caplog.text


class Cached(nn.Module):
    """A table that grows with the input, one that is a broadcast constant, and a mean that starts as None."""

    def __init__(self):
        super().__init__()
        self.layer, self.length = nn.Linear(3, 3), 0
        self.register_buffer("table", torch.zeros(0, 1))
        self.register_buffer("fixed", torch.ones(3).expand(2, 3))
        self.register_buffer("mean", None)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.ones(len(x), 1)
        self.mean = x.mean(0) if self.mean is None else self.mean.lerp(x.mean(0), 0.1)
        return self.layer(x - self.mean) + self.table[: len(x)] + self.fixed[0]


def test_a_cache_that_a_failing_step_has_grown_stays_and_training_goes_on():
    model = guarded(Cached())
    for count in (4, 8):
        error_of(model, rows(count) * torch.nan)
        assert step(model, rows(count)).isfinite().all()


def test_a_buffer_that_uncompiled_code_writes_only_in_training_is_learnt():
    class Early(nn.Linear):
        @torch.compiler.disable
        def update(self, x):
            self.centre.lerp_(x.mean(0), 0.1)

        def forward(self, x):
            if self.training:
                self.update(x)
            return super().forward(x - self.centre)

    (model := Early(3, 3)).register_buffer("centre", torch.zeros(3))
    model = guarded(model)
    model.eval()(rows())
    step(model.train(), rows())
    error_of(model, rows() * torch.nan)
    assert model.centre.isfinite().all()


def test_a_parameter_that_is_returned_as_it_is_has_its_gradient_checked():
    class Policy(nn.Linear):
        def forward(self, x):
            return x @ self.weight, self.bias

    model = guarded(Policy(3, 3))
    nn.init.zeros_(model.bias)
    mean, variance = model(rows())
    with pytest.raises(fxlint.NumericalError, match="the gradient of `bias`"):
        (mean + variance.sqrt()).sum().backward()
