"""The parts of the HTML page that need no browser: the layers' ranges, their folding, and the axis."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from fxlint.capture.core.program import Program
from fxlint.config import Options
from fxlint.finding import Bounds, LayerRange
from fxlint.linter import lint
from fxlint.report.formats import render
from fxlint.report.html.axis import Axis
from fxlint.report.html.blocks import folded, hull
from fxlint.report.result import Report
from tests.report.reporting import deep_layers, every_kind


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.act = nn.ReLU6(inplace=True)
        self.pool = nn.MaxPool1d(1)

    def forward(self, x):
        wide = 1000 * self.pool(self.act(self.norm(x)))
        return wide.tanh() - 2


def layers_of(model, x):
    """The likely ranges follow the signs in the example, so give one that has both."""
    return lint(Program(model, (x,), {}), Options(), layers=True).layers


def layers_named(*names):
    return [LayerRange(name, None, "float32", Bounds(), Bounds()) for name in names]


def test_each_layers_proven_range_holds_its_real_output():
    model = nn.Sequential(Block(), nn.Sequential(Block(), nn.Sigmoid()))
    layers = layers_of(model, torch.randn(8, 4, 3))
    results = {layer.module: layer.proven for layer in layers if not layer.inner}
    parts = [".norm", ".act", ".pool", ""]
    assert list(results) == [*(block + part for block in ("0", "1.0") for part in parts), "1.1", ""]
    assert (results["0.act"].min, results["0.act"].max) == (0, 6)
    assert (results["0"].min, results["0"].max) == pytest.approx((-2, -1), abs=1e-4)

    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.clone()}))
    model(1000 * torch.randn(64, 4, 3))
    for name, bounds in results.items():
        assert bounds.min is None or bounds.min <= seen[name].min()
        assert bounds.max is None or seen[name].max() <= bounds.max


def test_a_step_that_is_far_wider_than_the_result_gets_a_row():
    (step,) = (each for each in layers_of(Block(), torch.randn(8, 4, 3)) if each.inner)
    assert (step.module, step.proven.max) == ("", 6000)


def test_a_layer_that_is_called_twice_covers_both_calls():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU()

        def forward(self, x):
            return self.act(x.clamp(max=9)) * self.act(x.clamp(max=1))

    assert layers_of(Twice(), torch.tensor([-1.5, 0.3, 2.1]))[0].proven.max == 9


def test_a_function_is_charted_line_by_line():
    def function(x):
        unit = x.clamp(0, 1)
        scaled = unit * 8 - 7
        return scaled.abs()

    layers = layers_of(function, torch.tensor([-1.5, 0.3, 2.1]))
    assert [(each.inner, each.proven.max) for each in layers] == [(True, 1), (True, 8), (False, 7)]


def test_repeated_blocks_are_folded_and_no_layer_is_lost():
    rows = folded(deep_layers())
    assert [(row.block, row.name, len(row.layers)) for row in rows] == [
        ("", "embed", 1),
        ("layers.0–31", "norm", 32),
        ("layers.0–31", "gate", 32),
        ("layers.0–31", "", 32),
        ("", "", 1),
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0", "1", "2"], [("", "0"), ("", "1"), ("", "2")]),
        (["s.0.a", "s.0.b", "s.1.a", "s.2.a"], [("", "s.0.a"), ("", "s.0.b"), ("s.1–2", "a")]),
        (["0.a", "1.b", "2.a", "3.b"], [("{0,2}", "a"), ("{1,3}", "b")]),
        ([f"l.{n}.e.{m}.w" for n in range(2) for m in range(3)], [("l.0–1", "e.0–2.w")]),
        ([str(n) for n in range(100)], [("0–99", "")]),
    ],
)
def test_only_like_blocks_are_folded(names, expected):
    assert [(row.block, row.name) for row in folded(layers_named(*names))] == expected


def test_a_folded_row_is_as_wide_as_its_widest_block():
    assert hull([Bounds(0, 1), Bounds(-2, None, nan=True)]) == Bounds(-2, None, nan=True)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("size", [0, 1e-9, 200, 1e11])
def test_the_axis_rises_and_its_ticks_keep_apart(dtype, size):
    axis = Axis.fitting([LayerRange("", None, dtype, Bounds(), Bounds(0, size))])
    positions = [axis.percent(value) for value in (-1e308, -1e5, -1, 0, 1, 1e3, 1e20, 1e308)]
    assert positions == sorted(positions)
    assert 0 <= positions[0] < positions[3] == 50 < positions[-1] <= 100
    assert min(b - a for a, b in pairwise(sorted(at for at, _ in axis.ticks()))) > 4


def test_the_page_is_reproducible_and_names_no_directory_of_the_machine(tmp_path):
    first, second = (render("html", every_kind(root), root) for root in (tmp_path / "a", tmp_path / "b"))
    assert first == second
    assert first.isascii()


def test_only_a_whole_result_reads_as_clean(tmp_path):
    assert '<h1 class="clean">No warnings' in render("html", [Report("a")], tmp_path)
    for reports in ([], *([Report("a"), each] for each in every_kind(tmp_path))):
        assert '<h1 class="clean">' not in render("html", reports, tmp_path)
