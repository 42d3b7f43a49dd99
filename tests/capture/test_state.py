"""What one call leaves for the next, wherever it is kept, and draws from Python's generators."""

import collections
import dataclasses
import itertools
import random
import types
from random import uniform

import numpy as np
import pytest
import torch
from torch import nn

import fxlint
from tests.checking import is_silent

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


class Plain:
    def __init__(self, value):
        self.value = value


# How a tensor is wrapped, read back, and replaced. The last gives what the attribute holds next.
PLACES = {
    "attribute": (lambda t: t, lambda s: s, lambda s, t: t),
    "tuple": (lambda t: (t, 1), lambda s: s[0], lambda s, t: (t, s[1])),
    "named tuple": (lambda t: Pair(t, t.clone()), lambda s: s.first, lambda s, t: s._replace(first=t)),
    "delay line": (lambda t: (t, t.clone()), lambda s: s[0], lambda s, t: (s[1], t)),
    "list": (lambda t: [t], lambda s: s[0], lambda s, t: s.__setitem__(0, t) or s),
    "deque": (lambda t: collections.deque([t], 1), lambda s: s[0], lambda s, t: s.append(t) or s),
    "dict": (lambda t: {"a": [t]}, lambda s: s["a"][0], lambda s, t: s.update(a=[t]) or s),
    "object": (Plain, lambda s: s.value, lambda s, t: setattr(s, "value", t) or s),
    "new object": (Plain, lambda s: s.value, lambda s, t: Plain(t)),
    "slots": (Slotted, lambda s: s.value, lambda s, t: setattr(s, "value", t) or s),
    "namespace": (
        lambda t: types.SimpleNamespace(value=t),
        lambda s: s.value,
        lambda s, t: setattr(s, "value", t) or s,
    ),
    "written in a list": (lambda t: [t], lambda s: s[0], lambda s, t: (s[0].copy_(t), s)[1]),
}


class Remembers(nn.Module):
    def __init__(self, place, floor):
        super().__init__()
        wrap, self.read, self.replace = PLACES[place]
        self.state, self.floor = wrap(torch.ones(4)), floor

    def forward(self, x):
        y = x.tanh() / self.read(self.state).clone()
        self.state = self.replace(self.state, x.detach().clamp(min=self.floor))
        return y


def fails_in_time(model, x, steps=3):
    return not all(model(x).isfinite().all() for _ in range(steps))


@pytest.mark.parametrize("place", PLACES)
def test_a_zero_that_an_earlier_step_leaves_is_found(place):
    model = Remembers(place, floor=0)
    state, held = model.state, model.read(model.state)
    report = fxlint.check(model, (torch.randn(4),))
    assert [each.rule for each in report.findings] == ["div-by-zero"]
    assert model.state is state
    assert model.read(state) is held
    assert held.tolist() == [1] * 4
    assert fails_in_time(model, torch.zeros(4))


@pytest.mark.parametrize("place", PLACES)
def test_state_that_stays_positive_is_proven_safe(place):
    assert is_silent(fxlint.check(Remembers(place, floor=0.5), (torch.randn(4),)))


class StartsAsNone(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", None)

    def forward(self, x):
        y = x.tanh() if self.last is None else x.tanh() / self.last
        self.last = x.detach().relu()
        return y


class StartsAbsent(nn.Module):
    def forward(self, x):
        y = x.tanh() / getattr(self, "last", 1)
        self.last = x.detach().relu()
        return y


class ShiftsBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("old", torch.ones(4))
        self.register_buffer("new", torch.ones(4))

    def forward(self, x):
        y = x.tanh() / self.old
        self.old, self.new = self.new, x.detach().relu()
        return y


class CountsDown(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = 20

    def forward(self, x):
        self.left -= 1
        return x.tanh() / self.left


class WarmsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x.tanh() if self.steps < 25 else x.relu().log()


class ReadsItsHistory(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        y = x.tanh() / self.history[-1] if self.history else x.tanh()
        self.history.append(x.detach().relu())
        return y


class LearnsInAHook(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(4)

    def forward(self, x):
        y = x * 2
        y.register_hook(lambda gradient: setattr(self, "scale", gradient.abs()))
        return y.relu() / self.scale


class SwitchesFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = torch.tanh

    def forward(self, x):
        y, self.activation = self.activation(x), torch.log
        return y


def in_a_closure():
    last = torch.ones(4)

    def step(x):
        nonlocal last
        y, last = x.tanh() / last, x.detach().relu()
        return y

    return step


LAST = {}


def in_a_global():
    LAST["value"] = torch.ones(4)

    def step(x):
        y, LAST["value"] = x.tanh() / LAST["value"], x.detach().relu()
        return y

    return step


@pytest.mark.parametrize(
    "build",
    [
        StartsAsNone,
        StartsAbsent,
        ShiftsBuffers,
        CountsDown,
        WarmsUp,
        ReadsItsHistory,
        SwitchesFunction,
        in_a_closure,
        in_a_global,
    ],
)
def test_a_fault_on_a_later_step_has_a_finding(build):
    assert fails_in_time(build(), torch.zeros(4), steps=30)
    model = build()
    assert fxlint.check(model, (torch.randn(4),)).findings
    assert model(torch.zeros(4)).isfinite().all(), "the check left its own steps in the state"


def test_the_backward_pass_may_write_the_state():
    model, x = LearnsInAHook(), torch.zeros(4, requires_grad=True)
    assert [each.rule for each in fxlint.check(model, (torch.randn(4),)).shown] == ["div-by-zero"]
    model(x).sum().backward()
    assert model(x).isnan().all()


def test_a_whole_training_step_is_put_back():
    layer = nn.Linear(4, 4)
    optimizer, before = torch.optim.Adam(layer.parameters()), layer.weight.clone()

    def step(x):
        loss = layer(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    assert not fxlint.check(step, (torch.randn(4),)).shown
    assert torch.equal(layer.weight, before)
    assert (layer.weight.grad, optimizer.state) == (None, {})


@pytest.mark.parametrize("schedule", [lambda: itertools.count(5, -1), lambda: (n for n in range(50, -1, -1))])
def test_an_iterator_is_listed_once_it_is_read(schedule):
    used, unused = schedule(), schedule()
    (gap,) = fxlint.check(lambda x: x.tanh() / next(used), (torch.randn(4),)).unchecked
    assert gap.detail == "what `used` yields on later steps"
    assert is_silent(fxlint.check(lambda x: x.tanh() if unused else x, (torch.randn(4),)))


def test_a_finding_says_that_it_needs_a_later_call():
    (finding,) = fxlint.check(StartsAsNone(), (torch.randn(4),)).shown
    assert "this happens on a later call, with the state that 1 call can leave" in finding.notes


def test_a_log_and_a_counter_leave_the_report_complete():
    class Logs(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.losses, self.last_map = 0, [], None

        def forward(self, x):
            self.calls += 1
            self.last_map = x.softmax(-1)
            self.losses.append(self.last_map.detach().mean())
            return self.last_map / self.calls

    model = Logs()
    assert is_silent(fxlint.check(model, (torch.randn(4),)))
    assert (model.calls, model.losses, model.last_map) == (0, [], None)


def test_state_that_never_settles_is_listed():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = torch.zeros(0)

        def forward(self, x):
            self.keys = torch.cat([self.keys, x.detach()])
            return self.keys.tanh()

    (gap,) = fxlint.check(Cache(), (torch.randn(4),)).unchecked
    assert "`keys` keeps changing" in gap.detail


@pytest.mark.parametrize("start", [np.array, np.float32])
def test_state_in_numpy_is_listed(start):
    class Averages(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = start(1.0)

        def forward(self, x):
            self.scale *= 0.5
            return x.tanh() / float(self.scale)

    model = Averages()
    assert any("`scale`" in gap.detail for gap in fxlint.check(model, (torch.randn(4),)).unchecked)
    assert model.scale == 1


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: uniform(0, 1),
        lambda: random.randint(0, 10),
        lambda: np.random.rand(),
        lambda: np.random.beta(1, 1),
    ],
)
def test_both_sides_of_a_draw_are_analysed(draw):
    def layer_drop(x):
        return x.relu().log() if draw() < 0.05 else x.tanh()

    report = fxlint.check(layer_drop, (torch.randn(4),))
    assert (report.status, [each.rule for each in report.shown]) == ("complete", ["domain"])


def test_a_draw_has_the_range_of_its_distribution():
    def mixup(a, b):
        share = np.random.beta(0.4, 0.4)
        return share * a.tanh() + (1 - share) * b.tanh(), a.tanh() / random.uniform(0.5, 2)

    report = fxlint.check(mixup, (torch.randn(4), torch.randn(4)))
    assert is_silent(report)
    assert report.outputs[1].max == pytest.approx(2)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.choice([1, 1, 1, 0]),
        lambda: np.random.poisson(5),
        lambda: torch.from_numpy(np.random.rand(4)),
        lambda: np.random.default_rng().random(),
        lambda: np.random.RandomState().rand(),
        lambda: random.Random().random(),
        lambda: GENERATOR.random(),
    ],
)
def test_any_other_draw_is_not_taken_for_a_constant(draw):
    assert fxlint.check(lambda x: x.tanh() / draw(), (torch.randn(4),)).status == "partial"


def test_inputs_of_any_container_type_are_left_as_they_were():
    class Batch(dict):
        pass

    def cached(batch, extra, record):
        batch["table"] = torch.arange(6)
        extra.append(batch.pop("offset"))
        record.value = record.value.add_(1) * 2
        return record.value + 1 if extra[-1][0] > 1 else record.value

    batch, extra = Batch(offset=torch.tensor([2, 6])), collections.UserList()
    record = Plain(held := torch.zeros(2))
    fxlint.check(cached, (batch, extra, record))
    assert (set(batch), extra) == ({"offset"}, [])
    assert record.value is held
    assert not held.any()


def test_an_integer_output_that_turns_float_on_a_later_step_keeps_no_bound():
    model = nn.Module()
    model.register_buffer("level", torch.ones(3, dtype=torch.uint8))

    def scaled(x):
        result = x * model.level
        model.level = model.level * 2.0
        return result

    x = torch.full((3,), 200, dtype=torch.uint8)
    assert fxlint.check(scaled, (x,)).outputs[0].max is None
    assert [scaled(x) for _ in range(2)][-1].max() == 400


class Annealed(nn.Module):
    weight = 1.0

    def forward(self, x):
        self.weight *= 1.5
        return self.weight * x.tanh()


class Hebbian(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("trace", torch.eye(4))

    def forward(self, x):
        y = x.tanh() @ self.trace
        self.trace += 0.1 * x.tanh().T @ y
        return y


@pytest.mark.parametrize("build", [Annealed, Hebbian])
def test_geometric_growth_is_not_assumed_away(build):
    model, x = build(), torch.ones(3, 4)
    assert not [model(x) for _ in range(300)][-1].isfinite().all()
    assert not is_silent(fxlint.check(build(), (torch.randn(3, 4),)))


def test_a_softmax_over_a_cache_of_one_key_is_not_called_constant():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.length = nn.Linear(4, 4), 0
            self.register_buffer("keys", torch.zeros(8, 4))

        def forward(self, x):
            assert self.length < 8
            self.keys[self.length] = x[0]
            self.length += 1
            return (self.query(x) @ self.keys[: self.length].clone().T).softmax(-1)

    assert not fxlint.check(Decoder(), (torch.randn(1, 4),)).shown


def test_a_freeze_on_a_later_step_is_put_back():
    class Scheduled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.step = nn.Linear(4, 4), nn.Linear(4, 4), 0

        def forward(self, x):
            self.step += 1
            if self.step > 1000:
                self.body.requires_grad_(False)
            return self.head(self.body(x))

    fxlint.check(model := Scheduled(), (torch.randn(3, 4),))
    assert model.body.weight.requires_grad


CONTAINERS = {
    "deque": collections.deque,
    "values": lambda rows: dict(enumerate(rows)).values(),
    "array": lambda rows: torch.stack(rows).numpy(),
    "proxy": lambda rows: types.MappingProxyType(dict(enumerate(rows))),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_values_in_any_container_are_inputs(name):
    def logs(batch):
        rows = batch.values() if isinstance(batch, types.MappingProxyType) else batch
        return torch.stack([torch.as_tensor(each) for each in rows]).log()

    report = fxlint.check(
        logs, (CONTAINERS[name]([torch.randn(4).exp(), torch.randn(4).exp()]),), confirm=True
    )
    assert [each.rule for each in report.shown] == ["domain"]


def test_an_iterator_as_an_argument_is_listed_and_not_used_up():
    batches = iter([torch.ones(4), torch.ones(4)])
    assert fxlint.check(lambda batches: next(batches) * 2, (batches,)).status == "partial"
    assert len(list(batches)) == 2
