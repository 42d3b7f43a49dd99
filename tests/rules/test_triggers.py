"""Each warning says what it takes, as a trigger and in words."""

import re

import pytest
import torch
from torch import nn

import fxlint
from fxlint.report.text import format_finding
from tests.checking import only_warning


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread = nn.Linear(4, 4)

    def forward(self, x, mask):
        logvar = self.spread(x)
        std = torch.exp(0.5 * logvar)
        return std, (x * mask).sum(1) / mask.sum(1)


def batch():
    torch.manual_seed(0)
    return torch.randn(3, 4), torch.ones(3, 4, dtype=torch.bool)


def test_what_needs_other_weights_comes_last_and_says_how_far_they_must_go():
    inputs, model = batch(), Sampler()
    empty, growing = fxlint.check(model, inputs).shown
    assert (empty.trigger, empty.condition) == ("input", "when a row of `mask` is all false")
    assert growing.line < empty.line
    assert growing.trigger == "weights"
    times = re.fullmatch(r"if `logvar` passes 177, about (\d+) times its size now", growing.condition)
    assert int(times[1]) == pytest.approx(177 / model.spread(inputs[0]).abs().max().item(), rel=0.35)
    assert f"= happens: {growing.condition}" in format_finding(growing)
    assert "in training" in format_finding(growing)


@pytest.mark.parametrize(("trainable", "options"), [(False, {}), (True, {"eval": True})])
def test_a_model_that_is_not_training_is_not_said_to_be(trainable, options):
    report = fxlint.check(Sampler().requires_grad_(trainable), batch(), **options)
    (growing,) = (each for each in report.shown if each.rule == "exp-overflow")
    assert "training" not in format_finding(growing)
    assert growing.trigger == ("weights" if trainable else "input")


def test_a_failing_example_is_its_own_trigger():
    finding = only_warning(lambda x: x.sqrt(), torch.tensor([-1.0, 1.0]))
    assert (finding.trigger, finding.condition) == ("example", "on this batch")


def edge_order(x, edges):
    order = (edges[0] * x.size(0) + edges[1]).argsort()
    return x[edges[0][order]] - x[edges[1][order]]


def test_a_key_of_ids_wraps_from_a_size_that_nobody_asked_about():
    x, edges = torch.randn(10, 3), torch.randint(0, 10, (2, 30))
    finding = only_warning(edge_order, x, edges.int())
    assert (finding.rule, finding.trigger) == ("int-overflow", "size")
    assert finding.condition == "from x.size(0) = 46,341"
    last = torch.tensor(46_340, dtype=torch.int32)
    assert last * 46_341 + last < 0 < (last - 1) * 46_340 + (last - 1)


def test_a_key_that_wraps_only_at_an_absurd_size_is_a_note():
    (finding,) = fxlint.check(edge_order, (torch.randn(10, 3), torch.randint(0, 10, (2, 30)))).findings
    assert (finding.severity, finding.condition) == ("note", "from x.size(0) = 3,037,000,500")


def test_a_nested_input_beside_the_ids_has_no_length_to_widen():
    ragged = torch.nested.nested_tensor([torch.randn(2), torch.randn(3)])
    inputs = torch.randn(10, 3), torch.randint(0, 10, (2, 30)).int(), ragged
    report = fxlint.check(lambda x, edges, _: edge_order(x, edges), inputs)
    assert [each.rule for each in report.shown] == ["int-overflow"]
