"""Loops that would take too long are cut off, and long recurrent layers are one node."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fxlint
from fxlint.analysis.engine import paths
from fxlint.capture.core import budget
from fxlint.capture.core.graph import info_of
from fxlint.capture.core.program import Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.ops.table import has_model
from tests.checking import line_of, warnings_in

SIGNED = torch.tensor([-1.0, 0.5, 2.0, 3.0])


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "LOOP_OPS", 200)


def test_an_endless_search_is_partial_with_the_findings_inside_and_after_it():
    def search(cost, is_open):
        start = cost
        while True:
            score = cost.sigmoid() * is_open
            is_open = is_open * (score / score.sum() < 2)
            cost = cost + score / score.sum()
            if is_open.sum() < 1:
                return cost + start.exp()

    report = fxlint.check(search, (torch.randn(30, 30), torch.ones(30, 30)))
    (gap,) = report.unchecked
    assert (report.status, gap.kind, gap.line) == ("partial", "branch", line_of(search, "if is_open"))
    assert {each.rule for each in report.shown} == {"div-by-zero", "exp-overflow"}
    assert [(each.min, each.max, each.nan) for each in report.outputs] == [(None, None, True)]


def test_a_fault_that_has_not_reached_an_output_at_the_cut_is_kept():
    def model(x):
        kept, dropped = x.exp(), x.abs().rsqrt().nan_to_num(posinf=0)
        while x.sum().tolist():
            x = x.flip(0)
        return kept + dropped

    assert warnings_in(model, SIGNED) == ["exp-overflow"]


def test_a_loop_on_one_unchanging_tensor_ends():
    def model(x):
        go = x.abs().sum() > 0
        while go:
            pass
        return x

    assert fxlint.check(model, (SIGNED,)).status == "partial"


def test_checks_in_a_loop_and_one_branch_in_many_layers_are_no_loop_to_cut():
    class Layer(nn.Module):
        def forward(self, x):
            return x.tanh() if x.abs().max() < 10 else x

    def checking(x):
        for _ in range(100):
            assert x.max() < 10
            x = x.tanh()
        return x

    for model in (nn.Sequential(*(Layer() for _ in range(80))), checking):
        assert not Tracer(Program(model, (torch.rand(4),)), Options(), has_model).record_example().is_cut_off


def test_sides_past_the_budget_for_all_paths_are_unchecked(monkeypatch):
    monkeypatch.setattr(paths, "_MAX_NODES_IN_ALL", 2)
    (gap,) = fxlint.check(lambda x: x if x.sum() > 0 else -x, (torch.rand(4),)).unchecked
    assert gap.detail.endswith("past the budget of 2 operations")


def test_a_range_that_only_explodes_round_by_round_is_no_evidence():
    def power(x):
        result = x
        for _ in range(60):
            result = result * x
        return result

    def search(g):
        for _ in range(24):
            chosen = torch.zeros_like(g).scatter(0, g.argmin()[None], 1.0)
            g = g * (1 - chosen.view(2, 100).sum(1, keepdim=True).expand(2, 100).flatten())
        return g

    assert warnings_in(power, torch.tensor([-1.0, 2.0])) == ["exp-overflow"]
    assert warnings_in(search, torch.randn(200)) == []


RECURRENT = {
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True, dropout=0.5),
    "tanh": lambda: nn.RNN(3, 4, batch_first=True, bias=False),
    "projected lstm": lambda: nn.LSTM(3, 4, proj_size=2),
    "double lstm": lambda: nn.LSTM(3, 4, dtype=torch.float64),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_long_recurrent_layer_is_one_node_with_sound_bounds(name, is_packed):
    layer = RECURRENT[name]()

    def model(x):
        given = pack_padded_sequence(x, [80] * 80) if is_packed else x
        output = layer(given)[0]
        return output.data if is_packed else output

    x = torch.randn(80, 80, 3, dtype=layer.weight_ih_l0.dtype) * 100
    graph = Tracer(Program(model, (x,)), Options(), has_model).record_example().graph
    nodes = [info_of(node) for node in graph.nodes if node.op != "output"]
    # Torch's derivative of the packing itself copies step by step.
    assert sum(not (each.forward and "pack" in info_of(each.forward).name) for each in nodes) < 100
    report = fxlint.check(model, (x,))
    assert not report.shown
    assert {gap.kind for gap in report.unchecked} <= ({"scalar"} if is_packed else set())
    (bounds,), real = report.outputs, model(x)
    if name != "projected lstm" and report.status == "complete":
        assert -1.001 < bounds.min <= real.min() <= real.max() <= bounds.max < 1.001


def test_gradient_flows_through_a_long_recurrent_layer():
    before, layer = nn.Linear(3, 3), nn.GRU(3, 4)
    x = torch.randn(600, 2, 3)
    assert warnings_in(lambda x: layer(before(x))[0], x) == []
    assert warnings_in(lambda x: layer(before(x).round())[0], x) == ["blocked-gradient"]
