"""Work grows linearly with the length of a program. These count steps, not seconds."""

import pytest
import torch

from fxlint.analysis.context import Context
from fxlint.analysis.engine.paths import explore
from fxlint.capture.core.program import Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.ops.table import has_model


def analysed(function, rounds):
    program = Program(function, (torch.rand(4, 16) - 0.1, rounds))
    return explore(Tracer(program, Options(), has_model), Options()).paths[0]


def faulty_loop(x, rounds):
    h = x
    for _ in range(rounds):
        h = h / h.relu().sum(-1, keepdim=True) + x
    return h


def test_the_taint_of_a_faulty_loop_does_not_grow_and_each_round_is_followed():
    short, long = analysed(faulty_loop, 40), analysed(faulty_loop, 120)
    largest = [max(len(each.fact.taint) for each in path.values) for path in (short, long)]
    assert largest[1] == largest[0]
    faults = [each for each in long.alarms if each.has_cause]
    assert len(faults) > 100
    assert all(each.reaches_output for each in faults)


def checks_of_one_value(x, rounds):
    total = 0
    for step in range(rounds):
        assert x.max() > step * 0.001 - 3
        total = total + x.sum() * step
    return total


def checks_of_many_masks(x, rounds):
    total = 0
    for step in range(rounds):
        keep = x > step * 0.001
        assert keep.any()
        total = total + (x * keep).sum() / keep.sum()
    return total


@pytest.mark.parametrize("function", [checks_of_one_value, checks_of_many_masks])
def test_three_times_the_branches_take_three_times_the_evaluations(function, monkeypatch):
    runs, run = [], Context.run
    monkeypatch.setattr(Context, "run", lambda *args, **kwargs: runs.append(1) or run(*args, **kwargs))
    analysed(function, 50)
    few = len(runs)
    analysed(function, 150)
    assert len(runs) - few < 3.5 * few
